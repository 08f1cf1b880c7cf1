"""What one asset has or had, and how two assets differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stocktake.inventory.changes import Difference, Entry, differences, name_of, state_of
from stocktake.inventory.kinds import Item, Kind
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.first_seen import FirstSeen, sightings
from stocktake.stores.clickhouse.holdings import Host
from stocktake.stores.clickhouse.reads import Asset, Inventory, KindState
from stocktake.times import format_time


class Shown(NamedTuple):
    item_id: str
    item: Item  # Every field of the kind; an absent time is None.
    last_seen: int
    is_current: bool
    first_seen: FirstSeen | None


@dataclass(frozen=True)
class KindView:
    asset: Asset
    kind: Kind
    state: KindState | None  # None if nothing of the kind had been reported.
    items: list[Shown]  # In the order of their fields.

    @property
    def is_known(self) -> bool:
        """Whether it was fully scanned, so that what is not listed is not there."""
        return bool(self.state and self.state.scanned_at is not None and not self.state.expired)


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
    """One kind of an asset from `Inventory.asset`, now or at a time. `gone` adds what it no longer has."""
    state = asset.kinds.get(kind.name)
    if state is None or (at is not None and not kind.has_history):
        return KindView(asset, kind, None, [])
    host = Host(asset.tenant_id, asset.agent_id, asset.hostname, asset.retired, 0, None)
    if at is None:
        held = [
            (each.item_id, each.item, each.last_seen, each.is_current)
            for each in inventory.items(asset.tenant_id, [asset.agent_id], kind, gone=gone)
        ]
    elif state := _move_to(inventory, host, kind, at):
        [past] = holdings.contents(inventory, kind, [host], at)
        held = [(entry.item_id, _with_time(kind, entry, own), seen, True) for entry, own, seen in past]
    else:
        held = []
    seen = sightings(inventory, kind, [host]) if first_seen and held and kind.has_history else None
    items = [Shown(*each, seen.of(host.key, Entry(*each[:2])) if seen else None) for each in held]
    return KindView(asset, kind, state, items)


def compare(inventory: Inventory, first: Asset, second: Asset, kinds: Sequence[Kind]) -> list[Comparison]:
    """Compare each kind that either asset reported."""
    found = []
    for kind in kinds:
        one, other = (view(inventory, asset, kind, first_seen=False) for asset in (first, second))
        before, after = (state_of(Entry(*shown[:2]) for shown in side.items) for side in (one, other))
        listed = list(differences(kind, before, after)) if one.is_known and other.is_known else []
        listed.sort(key=lambda each: (name_of(each.item), each.item_id, each.item.get("version", "")))
        if one.state or other.state:
            found.append(Comparison(one, other, listed))
    return found


def _move_to(inventory: Inventory, host: Host, kind: Kind, at: int) -> KindState | None:
    """Set the host's line to where it was at a time, and return the kind's state then."""
    where, parameters = holdings.scope_of([host])
    [(host.line, last_seen, is_retirement)] = inventory.query(
        f"""SELECT maxIf(toUnixTimestamp64Nano(collected_at) AS at, mode = 'snapshot'), max(at),
            argMaxIf(collector = %(retire)s, (at, position), mode = 'snapshot')
        FROM asset_inventory_records${{g}}
        WHERE {where} AND kind = %(kind)s AND at BETWEEN %(horizon)s AND %(until)s""",
        parameters
        | {"kind": kind.name, "horizon": holdings.horizon(kind), "until": at, "retire": RETIRE_COLLECTOR},
    )
    scanned_at = None if is_retirement else host.line or None
    retired = bool(is_retirement) and last_seen == host.line
    return KindState(scanned_at, last_seen, expired=False, retired=retired) if last_seen else None


def _with_time(kind: Kind, entry: Entry, own_time: int) -> Item:
    return entry.item | (
        {kind.time_field: format_time(own_time) if own_time else None} if kind.time_field else {}
    )
