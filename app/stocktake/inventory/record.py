"""A record's envelope and its rules. Items stay as bytes here; `contents` decodes them in bulk."""

import ipaddress
import re
from enum import Enum, StrEnum
from functools import lru_cache

from msgspec import Struct

from stocktake.errors import RefusedError
from stocktake.inventory.kinds import EARLIEST_TIME, KINDS, LATEST_TIME, MAX_CLOCK_SKEW, MAX_RECORD_BYTES
from stocktake.times import DAY

SCHEMA_VERSION = 1
SNAPSHOT, DELTA = MODES = ("snapshot", "delta")
RETIRE_COLLECTOR = "stocktake.retire"

ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")
AGENT_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
AGENT_ID_RULE = "must be 1 to 64 letters, digits, '.', '_' or '-', starting with a letter or digit"
MIN_RECORD_ID_LENGTH = 8
MAX_TENANT_BYTES = 64
HOST_LIMITS = {"hostname": 255, "ip": 45, "os": 128, "architecture": 32}
COLLECTION_LIMITS = {"collector": 64, "source": 512}
TIME_RANGE_RULE = "must be between the years 1900 and 2262"

_PREFIX_LENGTH = re.compile(r"0|[1-9][0-9]{0,2}")


class Reason(StrEnum):
    UNDECODABLE = "undecodable"
    CONTRACT_VIOLATION = "contract_violation"
    UNSTORABLE = "unstorable"
    FUTURE = "future"


class Encoding(Enum):
    PROTOBUF = "application/x-protobuf"
    JSON = "application/json"


class Host(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True, gc=False):
    hostname: str = ""
    ip: str = ""
    os: str = ""
    architecture: str = ""


class Origin(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True, gc=False):
    tenant_id: str = ""
    agent_id: str = ""
    host: Host = Host()


class Collection(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True, gc=False):
    collector: str = ""
    source: str = ""
    sequence: int = 0


class Reception(Struct, frozen=True, gc=False):
    ingest_time: int = 0
    gateway: str = ""
    batch_id: str = ""


class Record(Struct, frozen=True, gc=False):
    """A record as it was read. Nothing about it holds until `check_envelope` has passed."""

    record_id: str
    schema_version: int
    kind: str
    mode: str
    collected_at: int | None
    origin: Origin
    collection: Collection
    reception: Reception | None
    encoding: Encoding
    items: bytes  # A JSON array, or a protobuf Record that holds only its items.


def violation(where: str, rule: str) -> RefusedError:
    return RefusedError(Reason.CONTRACT_VIOLATION, where, rule)


def check_envelope(record: Record) -> int:
    """Apply the rules of fields 1 to 7 in wire order, and return `collected_at`."""
    if len(record.record_id) < MIN_RECORD_ID_LENGTH or not ID.fullmatch(record.record_id):
        raise violation(
            "record_id",
            "must be 8 to 64 letters, digits, '.', '_', ':' or '-', starting with a letter or digit",
        )
    if record.schema_version != SCHEMA_VERSION:
        raise violation("schema_version", f"must be {SCHEMA_VERSION}")
    if record.kind not in KINDS:
        raise violation("kind", f"must be one of {', '.join(KINDS)}")
    if record.mode not in MODES:
        raise violation("mode", "must be snapshot or delta")
    if record.collected_at is None:
        raise violation("collected_at", "is required, and must be a valid time")
    check_origin(record.origin)
    if not record.collection.collector:
        raise violation("collection.collector", "is required")
    _check_lengths("collection", record.collection, COLLECTION_LIMITS)
    if not 0 <= record.collection.sequence < 2**64:
        raise violation("collection.sequence", "must fit 64 bits without a sign")
    if not EARLIEST_TIME <= record.collected_at <= LATEST_TIME:
        raise RefusedError(Reason.UNSTORABLE, "collected_at", TIME_RANGE_RULE)
    return record.collected_at


@lru_cache(maxsize=1 << 14)  # An agent repeats its origin in every record, and addresses parse slowly.
def check_origin(origin: Origin) -> None:
    if not AGENT_ID.fullmatch(origin.agent_id):
        raise violation("origin.agent_id", AGENT_ID_RULE if origin.agent_id else "is required")
    if not origin.tenant_id:
        raise violation("origin.tenant_id", "is required")
    _check_lengths("origin", origin, {"tenant_id": MAX_TENANT_BYTES})
    _check_lengths("origin.host", origin.host, HOST_LIMITS)
    if origin.host.ip and not is_address(origin.host.ip):
        raise violation("origin.host.ip", "must be an IP address")


def check_not_future(collected_at: int, now: int) -> None:
    """One bad clock must not pin an asset's line."""
    if collected_at > now + MAX_CLOCK_SKEW:
        raise RefusedError(Reason.FUTURE, "collected_at", "is more than 5 minutes in the future")


def check_sendable(record: Record, size: int, now: int) -> None:
    """The rules that bind only a sender, so that what it reports as sent is stored and shown."""
    if size > MAX_RECORD_BYTES:
        raise violation("record", f"is {size:,} bytes, over the limit of {MAX_RECORD_BYTES:,}")
    collected_at = check_envelope(record)
    check_not_future(collected_at, now)
    retention = KINDS[record.kind].retention
    if collected_at < now - retention:
        raise violation(
            "collected_at", f"is older than the {retention // DAY} days that {record.kind} is kept"
        )


@lru_cache(maxsize=1 << 14)
def is_address(text: str, *, allow_prefix: bool = False) -> bool:
    """Follow Go's `netip`: unlike `ipaddress`, no netmask, padded length, or zone with a length."""
    address, slash, length = text.partition("/")
    try:
        bits = ipaddress.ip_address(address).max_prefixlen
    except ValueError:
        return False
    if not slash:
        return True
    return (
        allow_prefix and "%" not in address and bool(_PREFIX_LENGTH.fullmatch(length)) and int(length) <= bits
    )


def _check_lengths(path: str, part: Struct, limits: dict[str, int]) -> None:
    for name, limit in limits.items():
        if len(getattr(part, name).encode()) > limit:
            raise violation(f"{path}.{name}", f"is longer than {limit} bytes")
