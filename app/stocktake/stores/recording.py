"""The bridge: read hosts from the inventory, and append to the registry what has changed."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby

from stocktake.batching import batches
from stocktake.errors import InputError
from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import KINDS
from stocktake.registry.bridge import next_event
from stocktake.registry.contract import Event
from stocktake.registry.host_node import (
    BUNDLE_COLLECTOR,
    SHARED_FIELDS,
    HostNode,
    Scan,
    SharedItem,
    shared_item,
)
from stocktake.stores.clickhouse import last_recorded
from stocktake.stores.clickhouse.assets import Asset, assets
from stocktake.stores.clickhouse.catalog import MOST_REMEMBERED
from stocktake.stores.clickhouse.holdings import contents
from stocktake.stores.clickhouse.hosts import hosts
from stocktake.stores.clickhouse.last_recorded import Mark
from stocktake.stores.clickhouse.reads import AssetKey, Inventory, Tenants, read_ahead
from stocktake.stores.postgres import reads
from stocktake.stores.postgres.registry import Registry

UNCHANGED = "unchanged"

_HOSTS_AT_ONCE = 100  # About 200,000 packages in memory, and a short hold on the tenant's lock.


async def record(
    inventory: Inventory, registry: Registry, tenants: Tenants, now: int, *, accept_loss: bool = False
) -> Counter[str]:
    """Return how many events of each type were appended, and how many hosts needed none."""
    await _require_nothing_lost(inventory, registry, tenants, accept_loss)
    tally: Counter[str] = Counter()
    own = [asset for asset in assets(inventory, tenants) if asset.collector != BUNDLE_COLLECTOR]
    for _, nodes in read_ahead(partial(_nodes, inventory, registry.site_id), batches(own, _HOSTS_AT_ONCE)):
        marks = []
        for tenant_id, group in groupby(nodes, key=lambda node: node.tenant_id):
            of_tenant = list(group)
            asset_ids = [node.asset_id for node in of_tenant]
            events = await registry.extend(tenant_id, asset_ids, partial(_events, of_tenant, now))
            tally.update(event.event_type for event in events)
            tally[UNCHANGED] += len(of_tenant) - len(events)
            marks += [Mark(tenant_id, event.asset_id, event.event_hash) for event in events[-1:]]
        if marks:
            last_recorded.write(inventory, registry.site_id, marks)
    return tally


async def _require_nothing_lost(
    inventory: Inventory, registry: Registry, tenants: Tenants, accept: bool
) -> None:
    marks = last_recorded.read(inventory, registry.site_id, tenants)
    lost = [mark for mark in marks if not await reads.has_event(registry.connection, *mark)]
    if lost and not accept:
        error = InputError(
            f"the registry has lost events that were recorded for the tenant {lost[0].tenant_id}, "
            "as after a restore, so recording could fork chains that other sites have"
        )
        error.add_note("First `stocktake bundle apply` every bundle that was exported since the backup.")
        error.add_note("If this still shows, the rest were never exported: go on with --accept-loss.")
        raise error
    # Even with none, so that a user who may not write there is stopped before anything is appended.
    last_recorded.write(inventory, registry.site_id, (mark._replace(event_hash="") for mark in lost))


def _events(nodes: Sequence[HostNode], now: int, heads: dict[str, Event]) -> list[Event]:
    return [event for node in nodes if (event := next_event(node, heads.get(node.asset_id), now))]


def _nodes(inventory: Inventory, site_id: str, batch: Sequence[Asset]) -> list[HostNode]:
    by_kind = {kind: _scans(inventory, kind, batch) for kind in SHARED_FIELDS}
    nodes = []
    for asset in batch:
        # What has expired is unknown, which is no reason to tell another site that the host has nothing.
        if asset.retired or not all(state.expired for state in asset.kinds.values()):
            scans = {kind: found[asset.key] for kind, found in by_kind.items() if asset.key in found}
            seen = max([asset.last_seen, *(scan.scanned_at for scan in scans.values())])
            nodes.append(HostNode(asset.tenant_id, site_id, asset.agent_id, seen, seen, scans, asset.retired))
    return nodes


def _scans(inventory: Inventory, kind: str, batch: Sequence[Asset]) -> dict[AssetKey, Scan]:
    states = {
        asset.key: state
        for asset in batch
        if (state := asset.kinds.get(kind)) and not state.expired and not asset.retired
    }
    if not states:
        return {}
    tenants, agents = (list(set(column)) for column in zip(*states, strict=True))
    reporting = [host for host in hosts(inventory, KINDS[kind], tenants, agents) if host.key in states]
    return {
        # A scan can land between the two reads, and its items must not go out under the earlier scan's time.
        host.key: Scan(
            max(states[host.key].last_seen, host.line, *set(held.last_seen)),
            list(map(partial(_shared, kind), held.entries)),
            complete=host.is_scanned,
        )
        for host, held in zip(reporting, contents(inventory, KINDS[kind], reporting), strict=True)
    }


@lru_cache(maxsize=MOST_REMEMBERED)
def _shared(kind: str, entry: Entry) -> SharedItem:
    return shared_item(kind, entry.item)
