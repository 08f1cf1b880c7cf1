"""Which assets' answers to distrust, and why."""

import time
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from stocktake.stores.clickhouse.assets import Asset, assets
from stocktake.stores.clickhouse.reads import AssetKey, Inventory, Tenants, horizon, scope, together
from stocktake.times import DAY, format_age, month_of_day

SILENT_AFTER = 2 * DAY  # Agents resend an unchanged kind about once a day.
_SHRINKING_COUNTS_FOR = 7 * DAY
_RECENT = 15 * DAY  # Long enough for an asset that is scanned weekly.
_ALTERNATING_COUNTS_FOR = 30 * DAY
_FEWEST_LOST = 3  # Unless nothing is left. Losing two of three interfaces is an ordinary day.


class Flag(Struct, frozen=True):
    code: str  # silent, never_fully_scanned, expired, shrunk or alternating_hostnames.
    detail: str  # For people.


class Assessed(Struct, frozen=True):
    asset: Asset
    flags: list[Flag]


def assess(
    inventory: Inventory,
    tenants: Tenants,
    agents: Sequence[str] | None = None,
    *,
    seen_within: int | None = None,
    retired: bool = False,
    silent_after: int = SILENT_AFTER,
) -> list[Assessed]:
    """Assets with their flags, by tenant and agent. A retired one has none."""
    now = time.time_ns()
    known, shrunk, alternating = together(
        *(partial(read, inventory, tenants, agents) for read in (assets, _shrunk, _alternating))
    )
    recorded: dict[AssetKey, list[Flag]] = {}
    for key, flag in shrunk + alternating:
        recorded.setdefault(key, []).append(flag)
    return [
        Assessed(
            asset, [] if asset.retired else _stale(asset, now, silent_after) + recorded.get(asset.key, [])
        )
        for asset in known
        if (retired or not asset.retired) and (seen_within is None or now - asset.received_at <= seen_within)
    ]


def _stale(asset: Asset, now: int, silent_after: int) -> list[Flag]:
    flags = []
    if (silence := now - asset.received_at) > silent_after:
        flags.append(Flag("silent", f"silent since {format_age(silence)}"))
    kinds = {name: state for name, state in asset.kinds.items() if not state.retired}
    if partial := [name for name, state in kinds.items() if state.scanned_at is None]:
        flags.append(Flag("never_fully_scanned", f"never fully scanned: {', '.join(partial)}"))
    if expired := [name for name, state in kinds.items() if state.expired]:
        flags.append(Flag("expired", f"scan expired: {', '.join(expired)}"))
    return flags


def _shrunk(
    inventory: Inventory, tenants: Tenants, agents: Sequence[str] | None
) -> list[tuple[AssetKey, Flag]]:
    """The last full scan lists under half as much as the one before it, or as any in the week before it."""
    where, parameters = scope(tenants, agents)
    where += " AND kind != 'process'"
    if agents is None:
        where += f" AND (tenant_id, kind, agent_id) IN ({_may_have_shrunk(where)})"
    rows = inventory.query(
        f"""SELECT tenant_id, agent_id, toString(kind), peak, scans[-1].2 AS remaining FROM (
            SELECT tenant_id, agent_id, kind, maxIf(at, retires) AS retired_at,
                arraySort(groupArray((at, size))) AS ever,
                arrayFilter(each -> each.1 > retired_at, ever) AS scans,
                scans[-1].1 - %(week)s AS week_start,
                greatest(scans[-2].2, arrayMax(each -> if(each.1 >= week_start, each.2, 0), scans)) AS peak
            FROM (
                SELECT tenant_id, agent_id, kind, toUnixTimestamp64Nano(collected_at) AS at,
                    max(collector = %(retire)s) AS retires,
                    arraySum(part -> part.2, groupUniqArray((digest, items))) AS size
                FROM asset_inventory_records${{g}} WHERE {where} AND at >= %(horizon)s
                GROUP BY tenant_id, agent_id, kind, collected_at HAVING max(mode = 'snapshot')
            ) GROUP BY tenant_id, agent_id, kind
        ) WHERE remaining * 2 < peak AND (remaining = 0 OR peak - remaining >= %(fewest)s) ORDER BY kind""",
        parameters | {"horizon": horizon(), "week": _SHRINKING_COUNTS_FOR, "fewest": _FEWEST_LOST},
    )
    return [
        ((tenant_id, agent_id), Flag("shrunk", f"{kind} scan shrank from {peak:,} to {remaining:,}"))
        for tenant_id, agent_id, kind, peak, remaining in rows
    ]


def _may_have_shrunk(where: str) -> str:
    """All but those whose recent scans span a week, have one part each, and are of much the same size."""
    start = time.time_ns() - _RECENT
    return f"""SELECT tenant_id, kind, agent_id FROM asset_inventory_scans${{g}}
    WHERE {where} AND collector != %(retire)s AND (tenant_id, kind, agent_id) NOT IN (
        WITH toUnixTimestamp64Nano(collected_at) AS at, mode = 'snapshot' AS is_snapshot
        SELECT tenant_id, kind, agent_id FROM asset_inventory_records${{g}}
        WHERE {where} AND at >= {start} AND month >= toDate({month_of_day(start // DAY)}) GROUP BY ALL
        HAVING maxIf(at, is_snapshot) - minIf(at, is_snapshot) >= %(week)s AND count() = uniqExact(at)
            AND minIf(items, is_snapshot) * 2 >= maxIf(items, is_snapshot)
    )"""


def _alternating(
    inventory: Inventory, tenants: Tenants, agents: Sequence[str] | None
) -> list[tuple[AssetKey, Flag]]:
    """A host name that comes back. Each kind is taken alone, as collectors may spell one two ways."""
    where, parameters = scope(tenants, agents)
    records = f"""FROM asset_inventory_records${{g}}
        WHERE {where} AND hostname != '' AND toUnixTimestamp64Nano(received_at) >= %(since)s"""
    rows = inventory.query(
        f"""SELECT tenant_id, agent_id, arraySort(groupUniqArrayArray(names)) FROM (
            SELECT tenant_id, agent_id, arrayCompact(arrayMap(
                each -> each.2, arraySort(groupUniqArray((collected_at, lowerUTF8(hostname))))
            )) AS names
            {records} AND (tenant_id, agent_id) IN (
                SELECT tenant_id, agent_id {records} GROUP BY ALL HAVING min(hostname) != max(hostname)
            ) GROUP BY tenant_id, agent_id, kind HAVING length(names) > arrayUniq(names)
        ) GROUP BY tenant_id, agent_id""",
        parameters | {"since": time.time_ns() - _ALTERNATING_COUNTS_FOR},
    )
    return [
        ((tenant_id, agent_id), Flag("alternating_hostnames", f"alternates between {', '.join(names)}"))
        for tenant_id, agent_id, names in rows
    ]
