"""An event as one flat row of a listing."""

from typing import Any

from stocktake.registry.export import StoredEvent
from stocktake.registry.host_node import external_id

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
    event = stored.event
    own = {"external_id": external_id(event), "position": stored.position, "tombstone": stored.tombstone}
    return {name: own[name] if name in own else getattr(event, name) for name in EVENT_FIELDS}
