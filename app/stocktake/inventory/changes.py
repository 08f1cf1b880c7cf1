"""What differs between two states of a kind, and the states that a run of records goes through."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from stocktake.inventory.kinds import Item, Kind

ADDED, REMOVED, CHANGED = "added", "removed", "changed"


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """An item without its time. Hosts that have the same item share one."""

    item_id: str
    item: Item


# Each item id, with every variant that is held under it.
State = dict[str, list[Entry]]


class Report(NamedTuple):
    """One record, as far as history needs it."""

    at: int
    digest: int
    is_snapshot: bool
    is_retirement: bool


class Difference(NamedTuple):
    item_id: str
    before: Item | None
    after: Item | None
    fields: tuple[str, ...] = ()  # Those that differ, if there is both a before and an after.

    @property
    def change(self) -> str:
        return ADDED if self.before is None else REMOVED if self.after is None else CHANGED

    @property
    def item(self) -> Item:
        return self.after or self.before or {}


def name_of(item: Item) -> str:
    return str(item.get("name") or item.get("model") or "hardware")  # Only hardware has no name.


def state_of(entries: Iterable[Entry]) -> State:
    state: State = {}
    for entry in entries:
        state.setdefault(entry.item_id, []).append(entry)
    return state


def scans_of(reports: Iterable[Report]) -> list[list[Report]]:
    """Group records, given by time and then topic order, into whole scans."""
    return [list(parts) for _, parts in groupby(reports, key=lambda report: report.at)]


def replay(
    kind: Kind, scans: Iterable[Sequence[Report]], contents: Mapping[int, State]
) -> Iterator[tuple[int, int, Difference]]:
    """Yield each difference with the time of the scan before it, and of the scan that showed it.

    The first full scan is a baseline and so is the first after a retirement: neither changes anything.
    """
    held: State | None = None
    previous_at, previous_parts = 0, None
    for scan in scans:
        parts = [(part.digest, part.is_snapshot) for part in scan]
        if any(part.is_retirement for part in scan):
            held, previous_parts = None, None
        elif parts != previous_parts:
            named = {key: found for part in scan for key, found in contents.get(part.digest, {}).items()}
            is_full = any(part.is_snapshot for part in scan)
            if held is not None:
                before = held if is_full else {key: held[key] for key in named if key in held}
                yield from ((previous_at, scan[0].at, each) for each in differences(kind, before, named))
            if is_full:
                held = named
            elif held is not None:
                held |= named
            previous_parts = parts
        previous_at = scan[0].at


def differences(kind: Kind, before: State, after: State) -> Iterator[Difference]:
    """Restless fields never count. Of several variants, one that leaves as one arrives has changed."""
    for item_id in before.keys() | after.keys():
        if before.get(item_id) == after.get(item_id):
            continue
        old, new = (
            {entry.item.get(kind.variant or ""): entry.item for entry in state.get(item_id, ())}
            for state in (before, after)
        )
        pairs = [(old.pop(variant), new.pop(variant)) for variant in old.keys() & new.keys()]
        if len(old) == len(new) == 1:
            pairs.append((old.popitem()[1], new.popitem()[1]))
        for one, other in pairs:
            if fields := _differing_fields(kind, one, other):
                yield Difference(item_id, one, other, fields)
        yield from (Difference(item_id, item, None) for item in old.values())
        yield from (Difference(item_id, None, item) for item in new.values())


def _differing_fields(kind: Kind, one: Item, other: Item) -> tuple[str, ...]:
    return tuple(
        field.name
        for field in kind.shared_fields
        if not field.restless and _unordered(one[field.name]) != _unordered(other[field.name])
    )


def _unordered(value: Any) -> Any:
    return set(value) if isinstance(value, list) else value
