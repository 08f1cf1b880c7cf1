"""Steps 1 to 6 of asset-inventory-sync.v1: everything that needs no store."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from stocktake.registry.canonical import Dialect
from stocktake.registry.contract import (
    EVENT_ID_PREFIX,
    MAX_FILE_BYTES,
    SCHEMA_VERSION,
    Envelope,
    Event,
    Instant,
    VerifiedBundle,
    bundle_id_of,
    draft_seed,
    hash_leaf,
    hash_payload,
    instant,
)
from stocktake.registry.parse import Parsed, parse
from stocktake.registry.refusals import BundleRefusedError, Reason
from stocktake.registry.shortcut import parse_canonical


def verify(data: bytes, *, max_bytes: int = MAX_FILE_BYTES) -> VerifiedBundle:
    """Run apply steps 1 to 6, or raise `BundleRefusedError`.

    Steps 7 and 8 read the local chains, so they belong to the store's transaction.
    """
    require_size(len(data), max_bytes)
    with _collector_paused():
        return verify_parsed(parse_canonical(data) or parse(data))  # Step 1


def verify_parsed(parsed: Parsed) -> VerifiedBundle:
    envelope, events = parsed.envelope, parsed.envelope.events
    instants = _require_timestamps(envelope)  # The rest of step 1
    dialect = _require_envelope_matches(envelope, parsed.dialect)  # Step 2
    _require_hashes_recompute(events, None if parsed.has_plain_seeds else dialect)  # Step 3
    _require_tenant(events, envelope.tenant_id)  # Step 4
    _require_unique_event_ids(events)  # Step 5
    _require_canonical_order(events, instants)  # Unnumbered in the contract, and reported as step 6
    _require_chains_link(events)  # Step 6
    return VerifiedBundle(envelope, dialect)


def require_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise BundleRefusedError(Reason.TOO_LARGE, "bundle", f"is over the limit of {max_bytes >> 20} MiB")


def broken_hash(event: Event, dialect: Dialect | None) -> tuple[Reason, str] | None:
    """Name the first field that does not recompute, and why. Without a dialect the seed is not respelled."""
    if event.payload_hash != hash_payload(event.payload):
        return Reason.PAYLOAD_HASH, "is not the hash of the payload"
    if event.merkle_leaf_hash != hash_leaf(event.payload_hash):
        return Reason.MERKLE_LEAF_HASH, "does not follow from payload_hash"
    seed = draft_seed(event)
    if event.event_hash != sha256(dialect.respell(seed) if dialect else seed).hexdigest():
        return Reason.EVENT_HASH, "is not the hash of the event's fields"
    if event.event_id != EVENT_ID_PREFIX + event.event_hash:
        return Reason.EVENT_ID, "does not follow from event_hash"
    return None


def _require_timestamps(envelope: Envelope) -> list[Instant]:
    instants: list[Instant] = []
    try:
        instants.append(instant(envelope.generated_at))
        for event in envelope.events:
            instants.append(instant(event.occurred_at))
    except ValueError:
        where = f"events[{len(instants) - 1}].occurred_at" if instants else "generated_at"
        rule = "must be a real time with a zone, such as 2026-04-30T09:00:00Z"
        raise BundleRefusedError(Reason.TIMESTAMP, where, rule) from None
    return instants[1:]


def _require_envelope_matches(envelope: Envelope, dialect: Dialect | None) -> Dialect:
    if envelope.schema_version != SCHEMA_VERSION:
        raise BundleRefusedError(Reason.SCHEMA_VERSION, "schema_version", f"must be {SCHEMA_VERSION}")
    if envelope.event_count != len(envelope.events):
        rule = f"is not the number of events, which is {len(envelope.events)}"
        raise BundleRefusedError(Reason.EVENT_COUNT, "event_count", rule)
    if dialect is None:
        raise BundleRefusedError(Reason.BUNDLE_HASH, "bundle_hash", "is not the hash of the bundle's content")
    if envelope.bundle_id != bundle_id_of(envelope.bundle_hash):
        raise BundleRefusedError(Reason.BUNDLE_ID, "bundle_id", "does not follow from bundle_hash")
    return dialect


def _require_hashes_recompute(events: list[Event], dialect: Dialect | None) -> None:
    for index, event in enumerate(events):
        if broken := broken_hash(event, dialect):
            field, rule = broken
            raise BundleRefusedError(field, f"events[{index}].{field}", rule)


def _require_tenant(events: list[Event], tenant_id: str) -> None:
    for index, event in enumerate(events):
        if event.tenant_id != tenant_id:
            raise BundleRefusedError(
                Reason.TENANT, f"events[{index}].tenant_id", "is not the bundle's tenant"
            )


def _require_unique_event_ids(events: list[Event]) -> None:
    first: dict[str, int] = {}
    for index, event in enumerate(events):
        if (earlier := first.setdefault(event.event_id, index)) != index:
            where = f"events[{index}].event_id"
            raise BundleRefusedError(Reason.DUPLICATE_EVENT, where, f"repeats that of events[{earlier}]")


def _require_canonical_order(events: list[Event], instants: list[Instant]) -> None:
    for index in range(1, len(events)):
        before, after = instants[index - 1], instants[index]
        if before >= after and (before > after or events[index - 1].event_hash > events[index].event_hash):
            rule = "sorts before the event above it, by occurred_at and then event_hash"
            raise BundleRefusedError(Reason.ORDER, f"events[{index}]", rule)


def _require_chains_link(events: list[Event]) -> None:
    heads: dict[str, str] = {}
    for index, event in enumerate(events):
        if heads.get(event.asset_id, event.previous_event_hash) != event.previous_event_hash:
            where = f"events[{index}].previous_event_hash"
            raise BundleRefusedError(Reason.CHAIN, where, "is not the asset's prior event in this bundle")
        heads[event.asset_id] = event.event_hash


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing makes no cycles, and each collection would walk all that it has built so far."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
