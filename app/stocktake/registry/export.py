"""Cut a tenant's events, in the order they were appended, into chained bundles."""

from typing import NamedTuple

import msgspec

from stocktake.registry.canonical import Dialect, draft
from stocktake.registry.contract import (
    SCHEMA_VERSION,
    Envelope,
    Event,
    Instant,
    bundle_id_of,
    hash_bundle,
    instant,
)
from stocktake.times import SECOND, format_time, from_datetime

MAX_EXPORT_BYTES = 8 << 20
_ENVELOPE_ROOM = 32 << 10  # Enough for the longest ids, with every character escaped.
_LATEST_SECOND = 253_402_300_799  # The end of the year 9999, which a time with an offset can pass.


class StoredEvent(NamedTuple):
    sequence: int
    position: int
    tombstone: bool
    external_id: str | None
    dialect: Dialect
    event: Event


class Cursor(NamedTuple):
    """Where an export goes on from."""

    sequence: int = 0
    event_hash: str | None = None
    bundle_hash: str | None = None


class Exported(NamedTuple):
    data: bytes
    bundle_hash: str
    first_sequence: int
    last_sequence: int
    event_count: int


def seal(
    events: list[Event], dialect: Dialect, *, tenant_id: str, producer_id: str, after: Cursor
) -> tuple[bytes, str]:
    """Return the canonical bytes and the hash of a bundle of these events, of which there must be one."""
    events = sorted(events, key=_order)
    # Dated by its latest event and not by the clock, so that the same events give the same bytes.
    latest = from_datetime(instant(events[-1].occurred_at)[0]) // SECOND
    frame = Envelope(
        bundle_hash="",
        bundle_id="",
        event_count=len(events),
        events=[],
        generated_at=format_time(min(max(latest, 0), _LATEST_SECOND) * SECOND),
        previous_bundle_hash=after.bundle_hash,
        producer_id=producer_id,
        schema_version=SCHEMA_VERSION,
        since_event_hash=after.event_hash,
        tenant_id=tenant_id,
    )
    listed = b",".join([_spell(event, dialect) for event in events])
    unsealed = dialect.respell(draft(frame)).replace(b'"events":[]', b'"events":[%b]' % listed, 1)
    bundle_hash = hash_bundle(unsealed)
    ids = draft({"bundle_hash": bundle_hash, "bundle_id": bundle_id_of(bundle_hash)})
    return unsealed.replace(b'{"bundle_hash":"","bundle_id":""', ids[:-1], 1), bundle_hash


class Cutter:
    """Each bundle holds a run of consecutive events, so the last one says where the next export starts."""

    def __init__(self, tenant_id: str, producer_id: str, after: Cursor, max_bytes: int = MAX_EXPORT_BYTES):
        self._tenant_id, self._producer_id, self._after = tenant_id, producer_id, after
        self._room = max_bytes - _ENVELOPE_ROOM
        self._run: list[StoredEvent] = []
        self._size = 0
        self._latest: dict[str, tuple[Instant, str]] = {}

    def add(self, stored: StoredEvent) -> Exported | None:
        """Take the next event, and return the bundle that it closes, if any."""
        event = stored.event
        order, size = _order(event), len(_spell(event, stored.dialect)) + 1
        fits = self._run and (
            stored.dialect is self._run[0].dialect
            and self._size + size <= self._room
            # One bundle cannot hold two events whose canonical order runs against their chain.
            and self._latest.get(event.asset_id, order) <= order
        )
        closed = None if fits else self.finish()
        self._run.append(stored)
        self._size += size
        self._latest[event.asset_id] = order
        return closed

    def finish(self) -> Exported | None:
        if not self._run:
            return None
        first, last, count = self._run[0], self._run[-1], len(self._run)
        data, bundle_hash = seal(
            [stored.event for stored in self._run],
            first.dialect,
            tenant_id=self._tenant_id,
            producer_id=self._producer_id,
            after=self._after,
        )
        self._after = Cursor(last.sequence, last.event.event_hash, bundle_hash)
        self._run, self._size, self._latest = [], 0, {}
        return Exported(data, bundle_hash, first.sequence, last.sequence, count)


def _order(event: Event) -> tuple[Instant, str]:
    return instant(event.occurred_at), event.event_hash


def _spell(event: Event, dialect: Dialect) -> bytes:
    """The payload is already in the dialect, and must not be respelled again."""
    frame = dialect.respell(draft(msgspec.structs.replace(event, payload=msgspec.Raw(b"0"))))
    return frame.replace(b',"payload":0', b',"payload":' + bytes(event.payload), 1)
