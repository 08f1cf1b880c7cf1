"""Recompute every hash and link of stored chains."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from stocktake.registry.export import StoredEvent
from stocktake.registry.host_node import external_id
from stocktake.registry.verify import broken_hash


class Head(Struct, frozen=True):
    """One row of `registry show --format json`, kept somewhere that the registry's owner cannot reach."""

    tenant_id: str
    asset_id: str
    event_hash: str


class Finding(NamedTuple):
    tenant_id: str
    asset_id: str | None
    position: int | None
    event_hash: str | None
    reason: str
    detail: str


class Auditor:
    """Takes events by tenant, asset and position, and finds the first broken one of each asset."""

    def __init__(self, kept_heads: Iterable[Head] = ()) -> None:
        self.events = self.assets = 0
        self._findings: list[Finding] = []
        self._unseen = {(head.tenant_id, head.asset_id, head.event_hash) for head in kept_heads}
        self._previous: StoredEvent | None = None
        self._is_broken = False

    def add(self, stored: StoredEvent) -> None:
        event, parent = stored.event, self._previous
        if not parent or (parent.event.tenant_id, parent.event.asset_id) != (event.tenant_id, event.asset_id):
            parent, self._is_broken = None, False
            self.assets += 1
        self.events += 1
        self._previous = stored
        self._unseen.discard((event.tenant_id, event.asset_id, event.event_hash))
        if not self._is_broken and (fault := _fault(stored, parent)):
            self._is_broken = True
            self._findings.append(
                Finding(event.tenant_id, event.asset_id, stored.position, event.event_hash, *fault)
            )

    def findings(self) -> list[Finding]:
        detail = "the kept head is not in this chain: its tail was cut off or rewritten"
        return self._findings + [
            Finding(tenant_id, asset_id, None, event_hash, "head_missing", detail)
            for tenant_id, asset_id, event_hash in sorted(self._unseen)
        ]


def _fault(stored: StoredEvent, parent: StoredEvent | None) -> tuple[str, str] | None:
    event = stored.event
    if broken := broken_hash(event, stored.dialect):
        field, rule = broken
        return field.value, f"{field} {rule}"
    if event.previous_event_hash != (parent.event.event_hash if parent else None):
        return "chain", f"its predecessor, {event.previous_event_hash}, is not the stored event before it"
    if stored.position != (parent.position + 1 if parent else 1):
        return "position", "its position does not follow from its predecessor's"
    if parent and stored.sequence < parent.sequence:
        return "sequence", "it is numbered before its predecessor"
    if stored.tombstone != event.tombstone:
        return "tombstone", "the tombstone column disagrees with the payload"
    if stored.external_id != external_id(event):
        return "external_id", "the external_id column disagrees with the payload"
    return None
