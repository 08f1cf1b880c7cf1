"""What one asset has or had, and how two assets differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from stocktake.inventory.changes import Difference, Entry, differences, name_of, state_of
from stocktake.inventory.kinds import Kind
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.assets import Asset, KindState
from stocktake.stores.clickhouse.first_seen import FirstSeen, Sightings, sightings
from stocktake.stores.clickhouse.hosts import Host, scope_of
from stocktake.stores.clickhouse.items import HeldItem, items, own_time
from stocktake.stores.clickhouse.reads import Inventory, horizon, together


@dataclass(frozen=True)
class KindView:
    asset: Asset
    kind: Kind
    state: KindState | None  # None if nothing of the kind had been reported.
    items: list[HeldItem]  # In the order of their fields.
    sightings: Sightings | None = None

    @property
    def is_known(self) -> bool:
        """Whether it was fully scanned, so that what is not listed is not there."""
        return bool(self.state and self.state.scanned_at is not None and not self.state.expired)

    def first_seen(self, held: HeldItem) -> FirstSeen | None:
        return self.sightings.of(self.asset.key, held.item_id, held.item) if self.sightings else None


@dataclass(frozen=True)
class Comparison:
    first: KindView
    second: KindView
    differences: list[Difference]  # From the first to the second. Empty unless both are known.


def view(
    inventory: Inventory,
    asset: Asset,
    kind: Kind,
    *,
    at: int | None = None,
    gone: bool = False,
    first_seen: bool = True,
) -> KindView:
    """One kind of an asset, now or at a time. `gone` adds what it no longer has."""
    state = asset.kinds.get(kind.name)
    if state is None or (at is not None and not kind.has_history):
        return KindView(asset, kind, None, [])

    def read() -> tuple[KindState | None, list[HeldItem]]:
        if at is None:
            return state, items(inventory, kind, [asset.key], gone=gone)[0]
        return _as_it_was(inventory, asset, kind, at)

    if not (first_seen and kind.has_history):
        return KindView(asset, kind, *read())
    (state, held), seen = together(read, partial(sightings, inventory, kind, [asset.key]))
    return KindView(asset, kind, state, held, seen)


def compare(inventory: Inventory, first: Asset, second: Asset, kinds: Sequence[Kind]) -> list[Comparison]:
    """Compare each kind that either asset reported."""

    def compare_kind(kind: Kind) -> Comparison:
        one, other = (view(inventory, asset, kind, first_seen=False) for asset in (first, second))
        before, after = (
            state_of(Entry(each.item_id, each.item) for each in side.items) for side in (one, other)
        )
        listed = differences(kind, before, after) if one.is_known and other.is_known else []
        listed.sort(key=lambda each: (name_of(each.item), each.item_id, each.item.get("version", "")))
        return Comparison(one, other, listed)

    reported = first.kinds | second.kinds
    return together(*(partial(compare_kind, kind) for kind in kinds if kind.name in reported))


def _as_it_was(
    inventory: Inventory, asset: Asset, kind: Kind, at: int
) -> tuple[KindState | None, list[HeldItem]]:
    where, parameters = scope_of([asset.key])
    [(line, last_seen, is_retirement)] = inventory.query(
        f"""SELECT maxIf(toUnixTimestamp64Nano(collected_at) AS at, mode = 'snapshot'), max(at),
            argMaxIf(collector = %(retire)s, (at, position), mode = 'snapshot')
        FROM asset_inventory_records${{g}}
        WHERE {where} AND kind = %(kind)s AND at BETWEEN %(horizon)s AND %(until)s""",
        parameters | {"kind": kind.name, "horizon": horizon(kind), "until": at},
    )
    if not last_seen:
        return None, []
    host = Host(*asset.key, asset.hostname, asset.retired, line, bool(line and not is_retirement))
    [past] = holdings.contents(inventory, kind, [host], at)
    held = [
        HeldItem(
            entry.item_id, entry.item | ({kind.time_field: own_time(own)} if kind.time_field else {}), seen
        )
        for entry, own, seen in zip(*past, strict=True)
    ]
    retired = bool(is_retirement) and last_seen == line
    return KindState(host.scanned_at, last_seen, expired=False, retired=retired), held
