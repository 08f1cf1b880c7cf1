"""When hosts first reported each item, within retention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import Kind
from stocktake.inventory.question import VERSION_FIELDS
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.holdings import AssetKey, Host
from stocktake.stores.clickhouse.reads import Inventory


class Sighting(NamedTuple):
    at: int
    or_before: bool  # No earlier full scan lacked it, so it may have been there long before.


class FirstSeen(NamedTuple):
    item: Sighting  # In any version.
    version: Sighting  # In this one. The same for kinds that have no version.


@dataclass(frozen=True)
class Sightings:
    kind: Kind
    baselines: dict[AssetKey, int]
    earliest: dict[tuple[AssetKey, str, str | None], int]  # By asset, item id, and version or None.

    def of(self, asset: AssetKey, entry: Entry) -> FirstSeen | None:
        baseline = self.baselines.get(asset)
        times = [
            self.earliest.get((asset, entry.item_id, each)) for each in (None, _version(self.kind, entry))
        ]
        found = [Sighting(at, baseline is None or at <= baseline) for at in times if at is not None]
        return FirstSeen(*found) if len(found) == len(times) else None


def sightings(
    inventory: Inventory, kind: Kind, assets: Sequence[Host], only: Mapping[int, Entry] | None = None
) -> Sightings:
    """`only` must hold every entry of each id that it names."""
    where, parameters = holdings.scope_of(assets)
    parameters |= {"kind": kind.name, "horizon": holdings.horizon(kind), "retire": RETIRE_COLLECTOR}
    where += " AND kind = %(kind)s"
    records = f"""FROM asset_inventory_records${{g}}
        WHERE {where} AND toUnixTimestamp64Nano(collected_at) >= %(horizon)s"""
    first = "toUnixTimestamp64Nano(min(collected_at))"
    baselines = inventory.query(
        f"""SELECT tenant_id, agent_id, {first} {records} AND mode = 'snapshot' AND collector != %(retire)s
        GROUP BY tenant_id, agent_id""",
        parameters,
    )
    entries = "entries" if only is None else "arrayFilter(each -> each IN wanted, entries)"
    rows = inventory.query(
        f"""SELECT tenant_id, agent_id, arrayJoin(held) AS entry, min(at) FROM (
            SELECT tenant_id, agent_id, digest, {entries} AS held FROM holdings${{g}}
            WHERE {where} AND {"1" if only is None else holdings.in_buckets(kind, only)}
        ) AS holdings JOIN (SELECT digest, {first} AS at {records} GROUP BY digest) AS firsts USING digest
        GROUP BY tenant_id, agent_id, entry ORDER BY min(at) DESC""",
        parameters,
        external_tables=[holdings.numbers("wanted", only or ())],
    )
    known = only or holdings.entries_numbered(inventory, kind, {row[2] for row in rows})
    earliest: dict[tuple[AssetKey, str, str | None], int] = {}
    for tenant_id, agent_id, number, at in rows:  # The earliest comes last, and stays.
        asset, entry = (tenant_id, agent_id), known[number]
        earliest[asset, entry.item_id, None] = earliest[asset, entry.item_id, _version(kind, entry)] = at
    return Sightings(kind, {(tenant_id, agent_id): at for tenant_id, agent_id, at in baselines}, earliest)


def _version(kind: Kind, entry: Entry) -> str | None:
    return entry.item.get(VERSION_FIELDS.get(kind.name, ""))
