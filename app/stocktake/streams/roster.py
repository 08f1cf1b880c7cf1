"""The roster: which agents may send, and for which tenant. It lives on a compacted topic."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from aiokafka import TopicPartition
from google.protobuf.message import DecodeError

from stocktake.errors import SetupError, UnavailableError
from stocktake.inventory.protos import message_class
from stocktake.inventory.record import ID, Encoding
from stocktake.streams.broker import broker_errors, reader
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.topics import AGENTS, check_topics
from stocktake.times import SECOND

ADMISSION = "seagull.agent.v1.Admission"
PENDING, ACTIVE, DISABLED, REVOKED, DECOMMISSIONED = _STATES = (
    "pending",
    "active",
    "disabled",
    "revoked",
    "decommissioned",
)
BLOCKED = "blocked"  # Never on the topic: what an unreadable or contradicted entry becomes.

_PARTITION = TopicPartition(AGENTS.name, 0)
_TIMES = ("changed_at", "issued_at", "replaced_at", "expires_at")
_CONFIRM_SECONDS = 5
_READ_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Admission:
    """One agent's entry. An absent time is 0."""

    agent_id: str
    tenant_id: str = ""
    state: str = BLOCKED
    revision: int = 0
    changed_at: int = 0
    fingerprint: str = ""
    issued_at: int = 0  # When the certificate starts to be valid.
    replaced_fingerprint: str = ""
    replaced_at: int = 0
    may_send_bundles: bool = False
    expires_at: int = 0

    @property
    def may_send(self) -> bool:
        return self.state in (PENDING, ACTIVE)

    @property
    def grant(self) -> tuple[object, ...]:
        return self.may_send, self.tenant_id, self.fingerprint, self.may_send_bundles

    def is_bound_to(self, fingerprint: str) -> bool:
        """Entries from before Seagull bound certificates have no fingerprint, and take any."""
        return self.fingerprint in ("", fingerprint)


class Roster:
    def __init__(self, fresh_seconds: float = 30) -> None:
        self.entries: dict[str, Admission] = {}
        self._fresh_seconds = fresh_seconds
        self._fresh_until = float("-inf")

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self._fresh_until

    def confirm(self, as_of: float) -> None:
        self._fresh_until = as_of + self._fresh_seconds

    def apply(self, key: bytes | None, value: bytes | None) -> None:
        """Count one message. Whatever is in doubt blocks its agent until a later one."""
        entry = _decode(value)
        agent_id = key.decode(errors="replace") if key else entry.agent_id if entry else ""
        if not agent_id:
            raise SetupError(
                f"{AGENTS.name} holds an unreadable entry with no key, which may be a revocation"
            )
        held = self.entries.get(agent_id)
        if not entry or entry.agent_id != agent_id:
            self.entries[agent_id] = replace(held or Admission(agent_id), state=BLOCKED)
        elif not held or entry.revision > held.revision:
            self.entries[agent_id] = entry
        elif entry.revision == held.revision and entry.grant != held.grant:
            self.entries[agent_id] = replace(held, state=BLOCKED)

    async def follow(self, url: str) -> NoReturn:
        """Keep up with the topic, through any outage after the first connection."""
        # One consumer for good: it reconnects by itself, and stopping it in an outage raises CancelledError.
        async with reader(url) as consumer:
            consumer.assign([_PARTITION])
            while True:
                try:
                    with broker_errors():
                        await self._follow_from_start(consumer)
                except UnavailableError as error:
                    log.warning("cannot follow the roster: %s", error)
                    await asyncio.sleep(1)

    async def _follow_from_start(self, consumer: Any) -> NoReturn:
        # Read aside and swapped whole, or a revoked agent would be admitted again on the way.
        self.entries = (await _read_whole(consumer)).entries
        while True:
            asked_at = time.monotonic()
            await self._catch_up(consumer)
            self.confirm(asked_at)
            while time.monotonic() < asked_at + _CONFIRM_SECONDS:
                await self._poll(consumer)

    async def _catch_up(self, consumer: Any) -> None:
        async with asyncio.timeout(_READ_SECONDS):
            end = (await consumer.end_offsets([_PARTITION]))[_PARTITION]
            while await consumer.position(_PARTITION) < end:
                await self._poll(consumer)

    async def _poll(self, consumer: Any) -> None:
        for message in (await consumer.getmany(timeout_ms=500, max_records=500)).get(_PARTITION, ()):
            self.apply(message.key, message.value)


async def read_roster(url: str) -> dict[str, Admission]:
    await check_topics(url, [AGENTS])
    async with reader(url) as consumer:
        consumer.assign([_PARTITION])
        return (await _read_whole(consumer)).entries


async def publish_admissions(url: str, entries: Iterable[Admission]) -> None:
    headers = {"content-type": Encoding.PROTOBUF.value, "schema": ADMISSION}
    async with Publisher(url) as publisher:
        await publisher.publish(
            AGENTS, (Outgoing(entry.agent_id.encode(), encode(entry), headers) for entry in entries)
        )


def encode(entry: Admission) -> bytes:
    message = message_class(ADMISSION)(
        agent_id=entry.agent_id,
        tenant_id=entry.tenant_id,
        state=_STATES.index(entry.state) + 1,
        revision=entry.revision,
        fingerprint_sha256=entry.fingerprint,
        replaced_fingerprint_sha256=entry.replaced_fingerprint,
        may_send_bundles=entry.may_send_bundles,
    )
    for name in _TIMES:
        if instant := getattr(entry, name):
            getattr(message, name).FromNanoseconds(instant)
    return bytes(message.SerializeToString())


def _decode(value: bytes | None) -> Admission | None:
    try:
        message = message_class(ADMISSION).FromString(value or b"")
    except DecodeError:
        return None
    if not (1 <= message.state <= len(_STATES) and ID.fullmatch(message.tenant_id)):
        return None
    return Admission(
        message.agent_id,
        message.tenant_id,
        _STATES[message.state - 1],
        message.revision,
        fingerprint=message.fingerprint_sha256,
        replaced_fingerprint=message.replaced_fingerprint_sha256,
        may_send_bundles=message.may_send_bundles,
        **{name: (stamp := getattr(message, name)).seconds * SECOND + stamp.nanos for name in _TIMES},
    )


async def _read_whole(consumer: Any) -> Roster:
    roster = Roster()
    consumer.seek(_PARTITION, 0)
    await roster._catch_up(consumer)
    return roster
