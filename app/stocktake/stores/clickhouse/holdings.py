"""Read what hosts hold from their records, holdings and the catalog, without touching the item table.

Each step is a query of its own, in the reverse of the order in which the worker writes: scans, records,
then holdings and catalog. So whatever one step finds, the next finds all that it refers to.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from msgspec import Struct

from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import Kind
from stocktake.stores.clickhouse import catalog
from stocktake.stores.clickhouse.connection import External, external, numbers
from stocktake.stores.clickhouse.hosts import Host, keys_of, scope_of
from stocktake.stores.clickhouse.reads import RANK, Inventory, horizon


class Layer(Struct, gc=False):
    """A record at or after its host's line. A later layer replaces every id that it names."""

    place: int  # Of its host.
    digest: int
    at: int
    month: int
    managers: str  # A JSON array, because the driver reads text faster than lists.


class Contents(NamedTuple):
    """All that a host holds of a kind, as columns, in the order of the fields."""

    entries: list[Entry]
    times: list[int]  # Each item's own, or 0.
    last_seen: list[int]


@dataclass(frozen=True)
class Stacks:
    """For each of some hosts, the records with items that make up its state, oldest first."""

    layers: list[list[Layer]]
    inventory: Inventory
    condition: tuple[str, dict[str, Any]]

    @classmethod
    def read(cls, inventory: Inventory, kind: Kind, assets: Sequence[Host], until: int | None = None) -> Self:
        where, parameters = scope_of(keys_of(assets))
        where, parameters = f"{where} AND kind = %(kind)s", parameters | {"kind": kind.name}
        lines = [(host.tenant_id, host.agent_id, host.line, place) for place, host in enumerate(assets)]
        layers: list[list[Layer]] = [[] for _ in assets]
        for layer in inventory.read(
            Layer,
            f"""SELECT place, digest, at, toUInt16(month), toJSONString(managers) FROM (
                SELECT tenant_id, agent_id, digest, month, mode, managers, {RANK} AS rank,
                    toUnixTimestamp64Nano(collected_at) AS at
                FROM asset_inventory_records${{g}}
                WHERE {where} AND items > 0 AND at >= %(horizon)s
                    {"" if until is None else "AND at <= %(until)s"}
                    AND (mode = 'delta' OR at IN (SELECT line FROM lines))
            ) AS records JOIN lines USING (tenant_id, agent_id)
            WHERE at = line OR (at > line AND mode = 'delta') ORDER BY rank""",
            parameters | {"horizon": horizon(kind), "until": until or 0},
            external("lines", lines, tenant_id="String", agent_id="String", line="Int64", place="UInt32"),
        ):
            layers[layer.place].append(layer)
        return cls(layers, inventory, (where, parameters))

    def holdings(self, of: Any, select: str, *tables: External) -> list[Any]:
        """Run `select`, which gives JSON, and in which `live` is the layers' holdings. Rows may repeat."""
        where, parameters = self.condition
        if not (months := {layer.digest: layer.month for stack in self.layers for layer in stack}):
            return []
        return self.inventory.read_json(
            of,
            f"""WITH live AS (SELECT * FROM holdings${{g}} PREWHERE digest IN digests
                WHERE {where} AND month IN %(months)s) {select}""",
            parameters | {"months": tuple(set(months.values()))},
            numbers("digests", months),
            *tables,
        )


def contents(
    inventory: Inventory, kind: Kind, assets: Sequence[Host], until: int | None = None
) -> list[Contents]:
    stacks = Stacks.read(inventory, kind, assets, until)
    select = """SELECT toJSONString((digest, groupArrayArray(entries), groupArrayArray(times)))
        FROM live GROUP BY digest"""
    times = {
        digest: dict(zip(entries, own_times, strict=True))
        for digest, entries, own_times in stacks.holdings(tuple[int, list[int], list[int]], select)
    }
    known = catalog.entries_numbered(inventory, kind, set().union(*times.values()))
    rank = catalog.ranks(known).__getitem__
    found = []
    for stack in stacks.layers:
        own_times: dict[int, int] = {}
        last_seen: dict[int, int] = {}
        for layer, held in uppermost(stack, times, known):
            own_times |= times.get(layer.digest, {})
            last_seen |= dict.fromkeys(held, layer.at)
        ordered = sorted(last_seen, key=rank)
        columns: list[Mapping[int, Any]] = [known, own_times, last_seen]
        found.append(Contents(*(list(map(column.__getitem__, ordered)) for column in columns)))
    return found


def uppermost(
    stack: Sequence[Layer], held: Mapping[int, Iterable[int]], known: Mapping[int, Entry]
) -> list[tuple[Layer, Iterable[int]]]:
    """Each layer in turn, with those of its entries that no later one replaces. `held` is by digest."""
    if len(stack) == 1:
        return [(stack[0], held.get(stack[0].digest, ()))]
    latest = {layer.digest: layer for layer in stack}  # A record may be repeated any number of times.
    layers = [layer for layer in stack if latest[layer.digest] is layer]
    owners = {known[number].item_id: layer for layer in layers for number in held.get(layer.digest, ())}
    return [
        (layer, [number for number in held.get(layer.digest, ()) if owners[known[number].item_id] is layer])
        for layer in layers
    ]
