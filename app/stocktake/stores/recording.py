"""The bridge: read hosts from the inventory, and append to the registry what has changed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from stocktake.inventory.kinds import KINDS, Item
from stocktake.registry.bridge import next_event
from stocktake.registry.contract import Event
from stocktake.registry.host_node import BUNDLE_COLLECTOR, SHARED_FIELDS, HostNode, Scan
from stocktake.stores.clickhouse.reads import Asset, Inventory, Tenants
from stocktake.stores.postgres.registry import Registry

UNCHANGED = "unchanged"

_HOSTS_AT_ONCE = 50  # About 100,000 packages in memory, and a short hold on the tenant's lock.


async def record(inventory: Inventory, registry: Registry, tenants: Tenants, now: int) -> Counter[str]:
    """Return how many events of each type were appended, and how many hosts needed none."""
    tally: Counter[str] = Counter()
    own = (asset for asset in inventory.assets(tenants) if asset.collector != BUNDLE_COLLECTOR)
    for tenant_id, group in groupby(own, key=lambda asset: asset.tenant_id):
        assets = list(group)
        for start in range(0, len(assets), _HOSTS_AT_ONCE):
            hosts = list(_hosts(inventory, registry.site_id, assets[start : start + _HOSTS_AT_ONCE]))
            asset_ids = [host.asset_id for host in hosts]
            events = await registry.extend(tenant_id, asset_ids, partial(_events, hosts, now))
            tally.update(event.event_type for event in events)
            tally[UNCHANGED] += len(hosts) - len(events)
    return tally


def _events(hosts: Sequence[HostNode], now: int, heads: dict[str, Event]) -> list[Event]:
    return [event for host in hosts if (event := next_event(host, heads.get(host.asset_id), now))]


def _hosts(inventory: Inventory, site_id: str, assets: Sequence[Asset]) -> Iterator[HostNode]:
    tenant_id = assets[0].tenant_id
    items: dict[tuple[str, str], list[Item]] = {}
    # A scan can land between the two reads, and its items must not go out under the earlier scan's time.
    newest: dict[tuple[str, str], int] = {}
    for kind in SHARED_FIELDS:
        for held in inventory.items(tenant_id, [asset.agent_id for asset in assets], KINDS[kind]):
            key = held.agent_id, kind
            items.setdefault(key, []).append(held.item)
            newest[key] = max(newest.get(key, held.last_seen), held.last_seen)
    for asset in assets:
        scans = {
            kind: Scan(
                max(state.last_seen, newest.get((asset.agent_id, kind), state.last_seen)),
                items.get((asset.agent_id, kind), []),
                complete=state.scanned_at is not None,
            )
            for kind, state in asset.kinds.items()
            if kind in SHARED_FIELDS and not state.expired and not asset.retired
        }
        # What has expired is unknown, which is no reason to tell another site that the host has nothing.
        if asset.retired or not all(state.expired for state in asset.kinds.values()):
            seen = max([asset.last_seen, *(scan.scanned_at for scan in scans.values())])
            yield HostNode(tenant_id, site_id, asset.agent_id, seen, seen, scans, tombstone=asset.retired)
