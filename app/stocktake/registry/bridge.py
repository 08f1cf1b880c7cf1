"""Decide whether a host's present inventory calls for a new event."""

from dataclasses import replace

from stocktake.errors import RefusedError
from stocktake.registry.contract import Event, create_event, instant
from stocktake.registry.host_node import ASSET_TYPE, HostNode, read_node, timestamp, write_node
from stocktake.times import DAY, SECOND, from_datetime

# So that another site can tell a host that has not changed from one that has gone quiet.
REFRESH_AFTER = 25 * DAY

CREATED, UPDATED, TOMBSTONED = "asset.created", "asset.updated", "asset.tombstoned"


def next_event(host: HostNode, head: Event | None, now: int) -> Event | None:
    """Return the event to append after `head`, or None if the head already says what there is to say."""
    if head is None:
        return None if host.tombstone else _event(host, CREATED, None, now)
    recorded_at = from_datetime(instant(head.occurred_at)[0])
    if recorded := _believable(head, now):
        is_due = now - recorded_at > REFRESH_AFTER and host.last_seen > recorded.last_seen
        # Inventory older than the head comes from a rebuild in progress, or from a slower recorder.
        is_stale = host.last_seen < recorded.last_seen
        if is_stale or (_content(host) == _content(recorded) and (host.tombstone or not is_due)):
            return None
        host = replace(host, first_seen=recorded.first_seen)
    # Strictly rising times let any two events of a chain travel in one bundle.
    occurred_at = now if recorded_at > now + DAY else max(now, recorded_at + SECOND)
    return _event(host, TOMBSTONED if host.tombstone else UPDATED, head.event_hash, occurred_at)


def _believable(head: Event, now: int) -> HostNode | None:
    """Another site can extend our chains, and whatever it wrote must not stop us from recording."""
    try:
        recorded = read_node(head)
    except RefusedError:
        return None
    return recorded if recorded and recorded.last_seen <= now + DAY else None


def _content(host: HostNode) -> object:
    scans = {kind: (scan.complete, scan.items) for kind, scan in host.scans.items()}
    return host.tombstone, scans


def _event(host: HostNode, event_type: str, previous_event_hash: str | None, occurred_at: int) -> Event:
    return create_event(
        write_node(host),
        tenant_id=host.tenant_id,
        asset_id=host.asset_id,
        asset_type=ASSET_TYPE,
        event_type=event_type,
        occurred_at=timestamp(occurred_at),
        previous_event_hash=previous_event_hash,
    )
