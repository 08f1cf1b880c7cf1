"""The three routes, behind one gate."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any

from aiohttp import web
from cryptography import x509

from stocktake.errors import RefusedError, SetupError, UnavailableError
from stocktake.gateway import protocol
from stocktake.gateway.capacity import Capacity, Hold
from stocktake.gateway.certificates import Identity, identify
from stocktake.gateway.gate import RateLimiter, admit
from stocktake.gateway.intake import Intake, Submission, estimate_memory
from stocktake.gateway.metrics import Metrics
from stocktake.gateway.protocol import MAX_BODY_BYTES, Refusal, RejectedError, encode_answer
from stocktake.inventory.kinds import KINDS, MAX_CLOCK_SKEW, MAX_ITEMS, MAX_RECORD_BYTES
from stocktake.inventory.protos import RECORD
from stocktake.inventory.record import SCHEMA_VERSION, Encoding
from stocktake.registry.contract import MEDIA_TYPE
from stocktake.registry.verify import verify
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.roster import Admission, Roster
from stocktake.streams.topics import BUNDLES, INVENTORY, Topic
from stocktake.times import SECOND

_INVENTORY_TYPES = (Encoding.PROTOBUF.value, "application/protobuf", Encoding.JSON.value)
_BUNDLE_TYPES = (MEDIA_TYPE, Encoding.JSON.value)
_STAMP_BYTES = 285

log = logging.getLogger(__name__)


@dataclass
class Gateway:
    roster: Roster
    publisher: Publisher
    intake: Intake
    limiter: RateLimiter = field(default_factory=RateLimiter)
    capacity: Capacity = field(default_factory=Capacity)
    publish_seconds: float = 10

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.roster, self.capacity)
        self._verifying = asyncio.Lock()  # A parsed bundle is many times its size, so one at a time.

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(protocol.INVENTORY_ROUTE, self._gated(self._take_inventory)),
            web.post(protocol.BUNDLES_ROUTE, self._gated(self._take_bundle)),
            web.get(protocol.DESCRIPTOR_ROUTE, self._gated(self._describe)),
        ]

    def _gated(
        self, handle: Callable[[web.Request, Admission], Awaitable[web.Response]]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def gated(request: web.Request) -> web.Response:
            if not (connection := request.get_extra_info("ssl_object")):
                raise web.HTTPBadRequest  # The sender has already hung up.
            identity = _identity(connection.getpeercert(binary_form=True))
            try:
                sender = admit(identity, self.roster, time.time_ns())
                self.limiter.take(sender.agent_id)
                response = await handle(request, sender)
            except RejectedError as rejection:
                response = self._reject(request, identity, rejection)
            entry = self.roster.entries.get(identity.agent_id)
            if not (entry and entry.is_bound_to(identity.fingerprint)) or response.status == 403:
                response.force_close()  # So that the agent comes back with its current certificate.
            return response

        return gated

    async def _take_inventory(self, request: web.Request, sender: Admission) -> web.Response:
        async with self._reading(request, sender, _INVENTORY_TYPES) as (body, hold):
            encoding = _encoding(request)
            if (memory := estimate_memory(body, encoding)) > self.capacity.max_bytes:
                raise RejectedError(
                    Refusal.DECODES_TOO_LARGE, "the batch would take too much memory to decode"
                )
            hold.resize(memory)
            accepted = await self.intake.check(Submission(body, encoding, sender))
            await self._publish(INVENTORY, accepted.messages)
        self.metrics.batches.inc()
        self.metrics.records.inc(len(accepted.messages))
        self.metrics.items.inc(accepted.items)
        return _acknowledge(request, len(accepted.messages))

    async def _take_bundle(self, request: web.Request, sender: Admission) -> web.Response:
        if not sender.may_send_bundles:
            raise RejectedError(Refusal.NO_BUNDLE_RIGHT, "the agent was not enrolled with --bundles")
        async with self._reading(request, sender, _BUNDLE_TYPES) as (body, _):
            async with self._verifying:
                if rejection := await asyncio.to_thread(_check_bundle, body, sender.tenant_id):
                    raise rejection.copy()
            await self._publish(
                BUNDLES, [Outgoing(sender.agent_id.encode(), body, {"content-type": MEDIA_TYPE})]
            )
        self.metrics.bundles.inc()
        return _acknowledge(request, 1)

    async def _describe(self, request: web.Request, sender: Admission) -> web.Response:
        limits = _descriptor()
        tag = hashlib.sha256(encode_answer(protocol.DESCRIPTOR, _encoding(request), **limits)).hexdigest()[
            :32
        ]
        if any(known.value in (tag, "*") for known in request.if_none_match or ()):
            response = web.Response(status=304)
        else:
            now = {"seconds": time.time_ns() // SECOND}
            response = _answer(request, protocol.DESCRIPTOR, server_time=now, **limits)
        response.headers["ETag"] = f'W/"{tag}"'  # Weak, since it leaves the time out.
        return response

    @asynccontextmanager
    async def _reading(
        self, request: web.Request, sender: Admission, media_types: Sequence[str]
    ) -> AsyncIterator[tuple[bytes, Hold]]:
        if request.content_type not in media_types:
            raise RejectedError(Refusal.MEDIA_TYPE, f"Content-Type must be {' or '.join(media_types)}")
        length = MAX_BODY_BYTES if request.content_length is None else request.content_length
        await self.capacity.wait_for_room()
        with self.capacity.hold(sender.agent_id, min(length, MAX_BODY_BYTES)) as hold:
            body = await hold.read_body(request)
            # A slow body must not carry an agent past its revocation.
            if (entry := self.roster.entries.get(sender.agent_id)) and not entry.may_send:
                raise RejectedError(Refusal.NOT_ADMITTED, f"the agent is {entry.state}")
            yield body, hold

    async def _publish(self, topic: Topic, messages: Sequence[Outgoing]) -> None:
        try:
            with self.metrics.publishing.time():
                await self.publisher.publish(topic, messages, timeout=self.publish_seconds)
        except (UnavailableError, SetupError) as error:
            log.warning("cannot publish: %s", error)
            raise RejectedError(Refusal.BACKBONE_UNAVAILABLE, "the broker did not acknowledge") from None

    def _reject(self, request: web.Request, identity: Identity, rejection: RejectedError) -> web.Response:
        refusal = rejection.refusal
        self.metrics.rejections.labels(refusal.code).inc()
        response = _answer(
            request,
            protocol.REJECTION,
            refusal.status,
            code=refusal.code,
            detail=rejection.detail,
            field=rejection.field,
            event_index=rejection.index,
        )
        if refusal.retry_after:
            response.headers["Retry-After"] = str(refusal.retry_after)
        else:
            facts = {"agent": identity.agent_id, "code": refusal.code, "field": rejection.field}
            log.info("refused: %s", rejection.detail, extra=facts)
        return response


@lru_cache(maxsize=10_000)
def _identity(certificate: bytes) -> Identity:
    return identify(x509.load_der_x509_certificate(certificate))


def _check_bundle(body: bytes, tenant_id: str) -> RejectedError | None:
    try:
        if verify(body).envelope.tenant_id != tenant_id:
            return RejectedError(Refusal.OTHER_TENANT, f"is not {tenant_id}, the agent's tenant", "tenant_id")
    except RefusedError as refusal:
        return RejectedError(Refusal.INVALID_BUNDLE, f"{refusal.rule} ({refusal.reason})", refusal.where)
    return None


def _encoding(request: web.Request) -> Encoding:
    """JSON is answered in JSON. A request without a body says which it wants in Accept."""
    stated = request.headers.get("Accept", "") if request.method == "GET" else request.content_type
    return Encoding.JSON if "json" in stated else Encoding.PROTOBUF


def _answer(request: web.Request, name: str, status: int = 200, **fields: Any) -> web.Response:
    encoding = _encoding(request)
    return web.Response(
        status=status, body=encode_answer(name, encoding, **fields), content_type=encoding.value
    )


def _acknowledge(request: web.Request, count: int) -> web.Response:
    return _answer(request, protocol.BATCH_ACK, accepted=True, durable=True, received=count)


def _descriptor() -> dict[str, Any]:
    schemas = {"minimum": SCHEMA_VERSION, "maximum": SCHEMA_VERSION}
    stream = {
        "route": f"POST {protocol.INVENTORY_ROUTE}",
        "batch": protocol.BATCH,
        "record": RECORD,
        "supported_schema": schemas,
        "max_records_per_batch": protocol.MAX_BATCH_RECORDS,
        "max_record_bytes": MAX_RECORD_BYTES - _STAMP_BYTES,
        "max_age": timedelta(seconds=min(kind.retention for kind in KINDS.values()) // SECOND),
        "max_clock_skew": timedelta(seconds=MAX_CLOCK_SKEW // SECOND),
        "max_items_per_record": MAX_ITEMS,
        "max_items_per_batch": protocol.MAX_BATCH_ITEMS,
    }
    return {
        "protocol_version": protocol.PROTOCOL_VERSION,
        "supported_protocol": {"minimum": protocol.PROTOCOL_VERSION, "maximum": protocol.PROTOCOL_VERSION},
        "event_schema_version": SCHEMA_VERSION,
        "supported_event_schema": schemas,
        "streams": [stream],
        "max_body_bytes": MAX_BODY_BYTES,
    }
