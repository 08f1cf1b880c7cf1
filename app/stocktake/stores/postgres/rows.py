"""An event as a row of asset_registry_events."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from stocktake.registry.canonical import Dialect
from stocktake.registry.contract import EVENT_ID_PREFIX, Event
from stocktake.registry.export import StoredEvent
from stocktake.registry.host_node import external_id
from stocktake.registry.plan import Plan

EVENT_COLUMNS = (
    "sequence",
    "position",
    "tombstone",
    "dialect",
    "tenant_id",
    "asset_id",
    "asset_type",
    "event_type",
    "occurred_at",
    "event_hash",
    "previous_event_hash",
    "payload_hash",
    "merkle_leaf_hash",
    "payload",
    "external_id",
)
SELECT_EVENTS = f"SELECT {', '.join(EVENT_COLUMNS)} FROM asset_registry_events"


def to_rows(plan: Plan, dialect: Dialect, first_sequence: int) -> Iterator[tuple[object, ...]]:
    dialect_name = dialect.value
    for sequence, (event, state) in enumerate(zip(plan.appends, plan.states, strict=True), first_sequence):
        yield (
            sequence,
            state.position,
            state.tombstone,
            dialect_name,
            event.tenant_id,
            event.asset_id,
            event.asset_type,
            event.event_type,
            event.occurred_at,
            event.event_hash,
            event.previous_event_hash,
            event.payload_hash,
            event.merkle_leaf_hash,
            bytes(event.payload),
            external_id(event),
        )


def from_row(row: Any) -> StoredEvent:
    fields = dict(row)
    place = [fields.pop(name) for name in ("sequence", "position", "tombstone", "external_id")]
    dialect, payload = Dialect(fields.pop("dialect")), Raw(fields.pop("payload"))
    event = Event(**fields, event_id=EVENT_ID_PREFIX + fields["event_hash"], payload=payload)
    return StoredEvent._make([*place, dialect, event])
