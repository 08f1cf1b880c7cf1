"""Each asset: who it says it is, and what is known of each of its kinds."""

from collections.abc import Sequence

from msgspec import Struct

from stocktake.errors import InputError
from stocktake.inventory.kinds import KINDS
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse.reads import RANK, AssetKey, Inventory, Tenants, horizon, scope


class KindState(Struct, array_like=True, gc=False):
    scanned_at: int | None  # None if only deltas came: it was never fully scanned.
    last_seen: int  # The time of its newest record.
    expired: bool  # Its scan is past retention, so what it has is unknown.
    retired: bool  # Nothing of the kind has come since a retirement, which is no scan.


class Asset(Struct, array_like=True, gc=False):
    tenant_id: str
    agent_id: str
    hostname: str
    ip: str
    os: str
    architecture: str
    collector: str  # Of its newest record.
    last_seen: int  # By its own clock.
    received_at: int  # By the broker's.
    kinds: dict[str, KindState]

    @property
    def key(self) -> AssetKey:
        return self.tenant_id, self.agent_id

    @property
    def retired(self) -> bool:
        return self.collector == RETIRE_COLLECTOR


def assets(inventory: Inventory, tenants: Tenants = None, agents: Sequence[str] | None = None) -> list[Asset]:
    """Every asset that ever reported, retired ones too, by tenant and agent."""
    where, parameters = scope(tenants, agents)
    # A kind's newest record is its scan or a delta. Scans outlive the records, so they name the host too.
    kinds = f"""SELECT tenant_id, agent_id, kind, max(rank) AS newest, max(at) AS last_at,
            argMax(collector, rank) AS last_collector, argMax(hostname, rank) AS last_hostname,
            max(received_at) AS received,
            if(max(is_scan) AND NOT argMaxIf(collector = %(retire)s, rank, is_scan), maxIf(at, is_scan), NULL)
                AS line
        FROM (
            SELECT tenant_id, agent_id, kind, toUnixTimestamp64Nano(scanned_at) AS at, recency AS rank,
                collector, hostname, received_at, 1 AS is_scan
            FROM asset_inventory_scans${{g}} WHERE {where}
            UNION ALL
            SELECT tenant_id, agent_id, kind, toUnixTimestamp64Nano(collected_at) AS at, {RANK},
                collector, hostname, received_at, 0
            FROM asset_inventory_records${{g}} PREWHERE mode = 'delta' WHERE {where}
        ) GROUP BY tenant_id, agent_id, kind"""
    # Spelled as the table's projection is, or every record would be read.
    senders = f"""SELECT tenant_id, agent_id, max(received_at) AS last_received, argMaxIf(
            (hostname, ip, os, architecture), {RANK},
            notEmpty(concat(hostname, ip, os, architecture))
        ) AS sender FROM asset_inventory_records${{g}} WHERE {where} GROUP BY tenant_id, agent_id"""
    return inventory.read_json(
        Asset,
        f"""SELECT toJSONString((
            tenant_id, agent_id, if(sender = ('', '', '', ''), scanned_as, sender.1), sender.2, sender.3,
            sender.4, collector, last_seen, toUnixTimestamp64Nano(greatest(heard, last_received)),
            mapFromArrays(arrayMap(each -> toString(each.1), states), arrayMap(each -> each.2, states))
        )) FROM (
            SELECT tenant_id, agent_id, max(last_at) AS last_seen, max(received) AS heard,
                argMax(last_collector, newest) AS collector,
                argMaxIf(last_hostname, newest, last_hostname != '') AS scanned_as,
                arraySort(each -> each.1, groupArray((kind, (
                    line, last_at, ifNull(line, last_at) < %(horizons)s[toInt8(kind)],
                    last_collector = %(retire)s
                )))) AS states
            FROM ({kinds}) GROUP BY tenant_id, agent_id
        ) AS known LEFT JOIN ({senders}) AS senders USING (tenant_id, agent_id)
        ORDER BY toString(tenant_id), toString(agent_id)""",
        parameters | {"horizons": list(map(horizon, KINDS.values()))},
    )


def asset_named(inventory: Inventory, agent_id: str, tenants: Tenants = None) -> Asset:
    """The one asset with this id, or `InputError`."""
    found = assets(inventory, tenants, [agent_id])
    if not found:
        raise InputError(f"no asset has the id {agent_id}; `stocktake assets` lists them")
    if len(found) > 1:
        owners = ", ".join(asset.tenant_id for asset in found)
        raise InputError(f"{agent_id} is in several tenants ({owners}); choose one with --tenant")
    return found[0]
