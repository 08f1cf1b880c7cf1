"""What the gateway and its clients agree on: routes, limits, refusals and answers."""

import json
from enum import Enum
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from stocktake.inventory.protos import message_class
from stocktake.inventory.record import Encoding

INVENTORY_ROUTE, BUNDLES_ROUTE, DESCRIPTOR_ROUTE = "/v1/inventory", "/v1/bundles", "/v1/descriptor"
PROTOCOL_VERSION = 1
MAX_BODY_BYTES = 8 << 20
MAX_BATCH_RECORDS = 64
MAX_BATCH_ITEMS = 20_000

BATCH = "seagull.inventory.v1.RecordBatch"
BATCH_ACK = "seagull.ingest.v1.BatchAck"
REJECTION = "seagull.ingest.v1.Rejection"
DESCRIPTOR = "seagull.platform.v1.Descriptor"


class Refusal(Enum):
    """Status, code and Retry-After, in the order of the checks.

    A Seagull agent resends for ever on a code it does not know, so inventory gets no new ones.
    """

    UNAUTHENTICATED = 403, "unauthenticated_agent"
    ROSTER_STALE = 503, "roster_stale", 5
    NOT_REGISTERED = 403, "agent_not_registered"
    NOT_ADMITTED = 403, "agent_not_admitted"
    ROSTER_BEHIND = 503, "roster_behind", 5
    CERTIFICATE_REPLACED = 403, "agent_certificate_replaced"
    RATE_LIMITED = 429, "rate_limited", 1
    MEDIA_TYPE = 415, "unsupported_media_type"
    AT_CAPACITY = 503, "gateway_at_capacity", 1
    BODY_TOO_LARGE = 413, "batch_body_too_large"
    UNREADABLE_BODY = 400, "unreadable_body"
    MALFORMED = 400, "malformed_payload"
    DECODES_TOO_LARGE = 413, "batch_too_large"
    EMPTY_BATCH = 422, "empty_batch"
    BATCH_TOO_LARGE = 422, "batch_too_large"
    WRONG_VERSION = 426, "unsupported_protocol_version"
    MALFORMED_BATCH_ID = 422, "malformed_batch_id"
    INVALID_RECORD = 422, "invalid_record"
    BACKBONE_UNAVAILABLE = 503, "backbone_unavailable", 5
    # Only on the bundle route.
    NO_BUNDLE_RIGHT = 403, "bundles_not_allowed"
    INVALID_BUNDLE = 422, "invalid_bundle"
    OTHER_TENANT = 403, "bundle_of_other_tenant"

    def __init__(self, status: int, code: str, retry_after: int = 0) -> None:
        self.status = status
        self.code = code
        self.retry_after = retry_after


class RejectedError(Exception):
    """The gateway refuses a request. `index` is the bad record's position, or -1 for the whole batch."""

    def __init__(self, refusal: Refusal, detail: str, field: str = "", index: int = -1) -> None:
        super().__init__(detail)
        self.refusal = refusal
        self.detail = detail
        self.field = field
        self.index = index

    def copy(self) -> "RejectedError":
        """Without the traceback: kept in a variable, that makes a cycle which holds on to the body."""
        return RejectedError(self.refusal, self.detail, self.field, self.index)


def encode_answer(name: str, encoding: Encoding, **fields: Any) -> bytes:
    message = message_class(name)(**fields)
    if encoding is Encoding.PROTOBUF:
        return bytes(message.SerializeToString())
    answer = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return json.dumps(answer).encode()


def decode_answer(name: str, media_type: str, body: bytes) -> Any:
    """Return the message, which is left empty if the body is something else, such as a proxy's page."""
    message = message_class(name)()
    try:
        if media_type == Encoding.JSON.value:
            json_format.Parse(body, message, ignore_unknown_fields=True)
        elif media_type == Encoding.PROTOBUF.value:
            message.ParseFromString(body)
    except (DecodeError, json_format.ParseError, UnicodeDecodeError):
        message.Clear()
    return message
