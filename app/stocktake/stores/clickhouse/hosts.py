"""The fleet as one kind sees it: each asset with its line."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct

from stocktake.inventory.kinds import Kind
from stocktake.stores.clickhouse.reads import RANK, AssetKey, Inventory, Tenants, scope

_MOST_LISTED = 1000


class Host(Struct, eq=False, gc=False):
    tenant_id: str
    agent_id: str
    hostname: str
    retired: bool
    line: int  # The time of the kind's last snapshot, or 0.
    is_scanned: bool  # Whether there is one, and it was no retirement.

    @property
    def key(self) -> AssetKey:
        return self.tenant_id, self.agent_id

    @property
    def scanned_at(self) -> int | None:
        return self.line if self.is_scanned else None


def hosts(
    inventory: Inventory,
    kind: Kind,
    tenants: Tenants,
    agents: Sequence[str] | None = None,
    *,
    seen_within: int | None = None,
    retired: bool = False,
) -> list[Host]:
    """Every asset, whether or not it ever reported the kind, by tenant and agent."""
    where, parameters = scope(tenants, agents)
    is_recent = "toUnixTimestamp64Nano(max(received_at)) >= %(since)s"
    # On shards, ClickHouse does not add GLOBAL by itself to a condition on a union.
    heard = f"""({is_recent} OR (tenant_id, agent_id) GLOBAL IN (
        SELECT tenant_id, agent_id FROM asset_inventory_records${{g}}
        WHERE {where} GROUP BY ALL HAVING {is_recent}
    ))"""
    return inventory.read(
        Host,
        f"""SELECT toString(tenant_id) AS tenant, toString(agent_id) AS agent,
            argMax(toString(hostname), rank), toBool(argMax(retires, rank)) AS retired,
            maxIf(at, is_line), toBool(argMaxIf(NOT retires, rank, is_line))
        FROM (
            SELECT tenant_id, agent_id, hostname, collector = %(retire)s AS retires, recency AS rank,
                toUnixTimestamp64Nano(scanned_at) AS at, kind = %(kind)s AS is_line, received_at
            FROM asset_inventory_scans${{g}} WHERE {where}
            UNION ALL
            SELECT tenant_id, agent_id, hostname, 0, {RANK}, 0, 0, received_at
            FROM asset_inventory_records${{g}} PREWHERE mode = 'delta' WHERE {where}
        ) GROUP BY tenant_id, agent_id
        HAVING (%(retired)s OR NOT retired) AND {"1" if seen_within is None else heard}
        ORDER BY tenant, agent""",
        parameters
        | {"kind": kind.name, "retired": int(retired)}
        | {"since": max(time.time_ns() - (seen_within or 0), 0)},
    )


def scope_of(assets: Collection[AssetKey]) -> tuple[str, dict[str, Any]]:
    """A condition that lets the index skip most other assets. It is exact only for a single one."""
    tenants, agents = list({tenant for tenant, _ in assets}), [agent for _, agent in assets]
    if len(agents) <= _MOST_LISTED:
        return scope(tenants, agents)
    where, parameters = scope(tenants)
    parameters |= {"first_agent": min(agents), "last_agent": max(agents)}
    return f"{where} AND indexHint(agent_id BETWEEN %(first_agent)s AND %(last_agent)s)", parameters


def keys_of(assets: Sequence[Host]) -> list[AssetKey]:
    return [(host.tenant_id, host.agent_id) for host in assets]
