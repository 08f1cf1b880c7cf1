"""An event as one flat row of a listing."""

from typing import Any

from stocktake.registry.export import StoredEvent

EVENT_FIELDS = (
    "tenant_id",
    "external_id",
    "asset_type",
    "position",
    "event_type",
    "occurred_at",
    "tombstone",
    "asset_id",
    "event_id",
    "event_hash",
    "payload_hash",
    "previous_event_hash",
)


def event_row(stored: StoredEvent) -> dict[str, Any]:
    return {name: getattr(stored if name in stored._fields else stored.event, name) for name in EVENT_FIELDS}
