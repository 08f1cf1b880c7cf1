"""When hosts first reported each item, within retention."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import Item, Kind
from stocktake.inventory.question import VERSION_FIELDS
from stocktake.stores.clickhouse import catalog
from stocktake.stores.clickhouse.connection import numbers
from stocktake.stores.clickhouse.hosts import scope_of
from stocktake.stores.clickhouse.reads import AssetKey, Inventory, horizon


class Sighting(NamedTuple):
    at: int
    or_before: bool  # No earlier full scan lacked it, so it may have been there long before.


class FirstSeen(NamedTuple):
    item: Sighting  # In any version.
    version: Sighting  # In this one. The same for kinds that have no version.


@dataclass(frozen=True)
class Sightings:
    kind: Kind
    baselines: dict[AssetKey, int | None]
    earliest: dict[tuple[AssetKey, str], list[tuple[int, Item]]]  # Each form that an item id has had.

    def of(self, asset: AssetKey, item_id: str, item: Item) -> FirstSeen | None:
        field, forms = VERSION_FIELDS.get(self.kind.name, ""), self.earliest.get((asset, item_id), ())
        if not (in_this_version := [at for at, form in forms if form.get(field) == item.get(field)]):
            return None
        baseline, times = self.baselines[asset], (min(at for at, _ in forms), min(in_this_version))
        return FirstSeen(*(Sighting(at, baseline is None or at <= baseline) for at in times))


def sightings(
    inventory: Inventory, kind: Kind, assets: Collection[AssetKey], only: Mapping[int, Entry] | None = None
) -> Sightings:
    """`only` must hold every entry of each id that it names."""
    where, parameters = scope_of(assets)
    where += " AND kind = %(kind)s"
    entries = "entries" if only is None else "arrayFilter(each -> each IN wanted, entries)"
    # Records come first, as the worker writes them last.
    rows = inventory.read_json(
        tuple[str, str, int | None, list[int], list[int]],
        f"""WITH minMappedArrays(held, arrayWithConstant(length(held), at)) AS firsts
        SELECT toJSONString((tenant_id, agent_id, min(scanned_at), firsts.1, firsts.2)) FROM (
            SELECT tenant_id, agent_id, digest, min(toUnixTimestamp64Nano(collected_at) AS time) AS at,
                minIfOrNull(time, mode = 'snapshot' AND collector != %(retire)s) AS scanned_at
            FROM asset_inventory_records${{g}} WHERE {where} AND time >= %(horizon)s
            GROUP BY tenant_id, agent_id, digest
        ) AS records LEFT JOIN (
            SELECT digest, groupUniqArrayArray({entries}) AS held FROM holdings${{g}}
            WHERE {where} AND {"1" if only is None else catalog.in_buckets(kind, only)} GROUP BY digest
        ) AS holdings USING digest GROUP BY tenant_id, agent_id""",
        parameters | {"kind": kind.name, "horizon": horizon(kind)},
        numbers("wanted", only or ()),
    )
    known = only or catalog.entries_numbered(inventory, kind, (number for row in rows for number in row[3]))
    found = Sightings(kind, {}, {})
    for tenant_id, agent_id, baseline, held, times in rows:
        found.baselines[asset := (tenant_id, agent_id)] = baseline
        for number, at in zip(held, times, strict=True):
            found.earliest.setdefault((asset, known[number].item_id), []).append((at, known[number].item))
    return found
