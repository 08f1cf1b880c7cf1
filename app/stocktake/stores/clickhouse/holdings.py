"""Read what hosts hold from their records, holdings and the catalog, without touching the item table.

Each step is a query of its own, in the reverse of the order in which the worker writes: scans, records,
then holdings and catalog. So whatever one step finds, the next finds all that it refers to.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from msgspec import Struct

from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import BUCKET_SHIFT, PACKAGE, Kind
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse.reads import Inventory, Tenants, scope

AssetKey = tuple[str, str]  # Tenant and agent.


class Host(Struct, gc=False):
    """An asset, as far as one kind is concerned."""

    tenant_id: str
    agent_id: str
    hostname: str
    retired: bool
    line: int  # The time of the kind's last snapshot, or 0.
    scanned_at: int | None  # The same, but None if there is none or it was a retirement.

    @property
    def key(self) -> AssetKey:
        return self.tenant_id, self.agent_id


class Layer(Struct, gc=False):
    """A record at or after its host's line. A later layer replaces every id that it names."""

    digest: int
    at: int
    month: int
    managers: str  # A JSON array, because the driver reads text faster than lists.


# An entry, the item's own time or 0, and when it was last seen.
Holding = tuple[Entry, int, int]


def horizon(kind: Kind = PACKAGE) -> int:
    """Nothing older counts, whether or not the TTL has removed it yet."""
    return time.time_ns() - kind.retention


def external(name: str, rows: Iterable[Sequence[Any]], **types: str) -> dict[str, Any]:
    """A table that is sent along with a query."""
    return {"name": name, "structure": list(types.items()), "data": list(rows)}


def numbers(name: str, values: Iterable[int]) -> dict[str, Any]:
    return external(name, zip(values), value="UInt64")


def hosts(
    inventory: Inventory, kind: Kind, tenants: Tenants, agents: Sequence[str] | None = None
) -> list[Host]:
    """Every asset, whether or not it ever reported the kind, by tenant and agent."""
    where, parameters = scope(tenants, agents)
    rows = inventory.query(
        f"""SELECT toString(tenant_id) AS tenant, toString(agent_id) AS agent,
            argMax(toString(hostname), rank), argMax(retires, rank),
            maxIf(at, is_line), argMaxIf(retires, rank, is_line)
        FROM (
            SELECT tenant_id, agent_id, hostname, collector = %(retire)s AS retires, recency AS rank,
                toUnixTimestamp64Nano(scanned_at) AS at, kind = %(kind)s AS is_line
            FROM asset_inventory_scans${{g}} WHERE {where}
            UNION ALL
            SELECT tenant_id, agent_id, hostname, 0, bitShiftLeft(toInt128(at), 64) + position,
                toUnixTimestamp64Nano(collected_at) AS at, 0
            FROM asset_inventory_records${{g}} PREWHERE mode = 'delta' WHERE {where} AND at >= %(horizon)s
        ) GROUP BY tenant_id, agent_id ORDER BY tenant, agent""",
        parameters | {"kind": kind.name, "retire": RETIRE_COLLECTOR, "horizon": horizon()},
    )
    return [
        Host(tenant, agent, hostname, bool(retired), line, None if retirement or not line else line)
        for tenant, agent, hostname, retired, line, retirement in rows
    ]


def scope_of(assets: Collection[Host]) -> tuple[str, dict[str, Any]]:
    """A condition that lets the index skip other assets. Where there are many, it is only a rough one."""
    agents = [host.agent_id for host in assets] if len(assets) <= 1000 else None
    return scope(list({host.tenant_id for host in assets}), agents)


def batches(assets: Iterable[Host], size: int) -> Iterator[tuple[str, list[Host]]]:
    """Cut hosts, which come by tenant, into runs of one tenant."""
    for tenant_id, members in groupby(assets, key=lambda host: host.tenant_id):
        while batch := list(islice(members, size)):
            yield tenant_id, batch


def layers(
    inventory: Inventory, kind: Kind, assets: Sequence[Host], until: int | None = None
) -> list[list[Layer]]:
    """For each host, the records with items that make up its state, oldest first."""
    where, parameters = scope_of(assets)
    lines = [(host.tenant_id, host.agent_id, host.line, place) for place, host in enumerate(assets)]
    rows = inventory.query(
        f"""SELECT place, digest, max((at, position)).1 AS newest, toUInt16(max(month)),
            toJSONString(any(managers))
        FROM (
            SELECT tenant_id, agent_id, digest, position, month, mode, managers,
                toUnixTimestamp64Nano(collected_at) AS at
            FROM asset_inventory_records${{g}}
            WHERE {where} AND kind = %(kind)s AND items > 0 AND at >= %(horizon)s
                {"" if until is None else "AND at <= %(until)s"}
                AND (mode = 'delta' OR at IN (SELECT line FROM lines))
        ) AS records JOIN lines USING (tenant_id, agent_id)
        WHERE at = line OR (at > line AND mode = 'delta')
        GROUP BY place, digest ORDER BY max((at, position))""",
        parameters | {"kind": kind.name, "horizon": horizon(kind), "until": until or 0},
        external_tables=[
            external("lines", lines, tenant_id="String", agent_id="String", line="Int64", place="UInt32")
        ],
    )
    found: list[list[Layer]] = [[] for _ in assets]
    for place, digest, at, month, managers in rows:
        found[place].append(Layer(digest, at, month, managers))
    return found


def live_holdings(
    inventory: Inventory,
    kind: Kind,
    assets: Sequence[Host],
    stacks: Sequence[Sequence[Layer]],
    select: str,
    *tables: dict[str, Any],
) -> list[tuple[Any, ...]]:
    """Run `select`, in which `live` is the layers' holdings. Rows may repeat."""
    where, parameters = scope_of(assets)
    months = {layer.digest: layer.month for stack in stacks for layer in stack}
    if not months:
        return []
    return inventory.query(
        f"""WITH live AS (SELECT * FROM holdings${{g}} PREWHERE digest IN digests
            WHERE {where} AND kind = %(kind)s AND month IN %(months)s) {select}""",
        parameters | {"kind": kind.name, "months": tuple(set(months.values()))},
        external_tables=[numbers("digests", months), *tables],
    )


def catalog(
    inventory: Inventory, kind: Kind, condition: str, parameters: dict[str, Any], *tables: dict[str, Any]
) -> dict[int, Entry]:
    """Entries in the order of their fields. They are every tenant's, so show only those that a host holds."""
    names = [field.name for field in kind.shared_fields]
    rows = inventory.query(
        f"""SELECT DISTINCT entry, lower(hex(item_id)), {", ".join(names)} FROM catalog${{g}}
        WHERE kind = %(kind)s AND {condition} ORDER BY {", ".join(names)}""",
        parameters | {"kind": kind.name},
        external_tables=list(tables),
    )
    return {entry: Entry(item_id, dict(zip(names, values, strict=True))) for entry, item_id, *values in rows}


def entries_numbered(inventory: Inventory, kind: Kind, wanted: Iterable[int]) -> dict[int, Entry]:
    return catalog(inventory, kind, "entry IN wanted", {}, numbers("wanted", wanted))


def in_buckets(kind: Kind, entries: Mapping[int, Entry]) -> str:
    """A condition that keeps only the rows of holdings in which these entries can be."""
    buckets = {int(entry.item_id[:2], 16) >> BUCKET_SHIFT for entry in entries.values()}
    return f"bucket IN {sorted(buckets)}" if kind is PACKAGE else "1"


def contents(
    inventory: Inventory, kind: Kind, assets: Sequence[Host], until: int | None = None
) -> list[list[Holding]]:
    """All that each host holds, in the order of the fields."""
    stacks = layers(inventory, kind, assets, until)
    times: dict[int, dict[int, int]] = {}
    select = "SELECT digest, entries, times FROM live"
    for digest, entries, own_times in live_holdings(inventory, kind, assets, stacks, select):
        times.setdefault(digest, {}).update(zip(entries, own_times, strict=True))
    known = entries_numbered(inventory, kind, set().union(*times.values())) if times else {}
    order = {number: place for place, number in enumerate(known)}
    found = []
    for stack in stacks:
        held = uppermost(stack, times, known)
        found.append(
            [
                (known[number], times[held[number].digest][number], held[number].at)
                for number in sorted(held, key=order.__getitem__)
            ]
        )
    return found


def uppermost(
    stack: Sequence[Layer], held: Mapping[int, Iterable[int]], known: Mapping[int, Entry]
) -> dict[int, Layer]:
    """The entries that no later layer replaces, each with its layer. `held` is by digest."""
    if len(stack) == 1:
        return dict.fromkeys(held.get(stack[0].digest, ()), stack[0])
    owners: dict[str, Layer] = {}
    return {
        number: layer
        for layer in reversed(stack)
        for number in held.get(layer.digest, ())
        if owners.setdefault(known[number].item_id, layer) is layer
    }
