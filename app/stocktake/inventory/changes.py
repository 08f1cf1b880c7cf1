"""What differs between two states of a kind, and the states that a run of records goes through."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from stocktake.inventory.kinds import Item, Kind

ADDED, REMOVED, CHANGED = "added", "removed", "changed"


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """An item without its time. Hosts that have the same item share one."""

    item_id: str
    item: Item


# Each item id, with every variant that is held under it.
State = dict[str, tuple[Entry, ...]]


class Part(Struct, array_like=True, frozen=True, gc=False):
    """One record of a scan, as far as history needs it."""

    digest: int
    is_snapshot: bool
    is_retirement: bool


class Step(Struct, array_like=True, frozen=True, gc=False):
    """A scan that does not repeat the one before it."""

    at: int
    previous_at: int  # Of the scan before.
    parts: tuple[Part, ...]  # In the order of the topic.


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
        state[entry.item_id] = (*state.get(entry.item_id, ()), entry)
    return state


def replay(
    kind: Kind, steps: Iterable[Step], contents: Mapping[int, State]
) -> Iterator[tuple[Step, list[Difference]]]:
    """Yield what each step changed.

    The first full scan is a baseline and so is the first after a retirement: neither changes anything.
    """
    held: State | None = None
    for step in steps:
        named: State = {}
        for part in step.parts:
            named |= contents.get(part.digest, {})
        if any(part.is_retirement for part in step.parts):
            held = None
        elif any(part.is_snapshot for part in step.parts):
            if held is not None:
                yield step, differences(kind, held, named)
            held = named
        elif held is not None:
            yield step, differences(kind, {key: held[key] for key in named if key in held}, named)
            held |= named


def differences(kind: Kind, before: State, after: State) -> list[Difference]:
    return [
        difference
        for item_id in {item_id for item_id, _ in before.items() ^ after.items()}
        for difference in _under_one_id(kind, item_id, before.get(item_id, ()), after.get(item_id, ()))
    ]


@lru_cache(maxsize=1 << 14)  # A fleet makes the same upgrade many times.
def _under_one_id(
    kind: Kind, item_id: str, before: tuple[Entry, ...], after: tuple[Entry, ...]
) -> list[Difference]:
    """Restless fields never count. Of several variants, one that leaves as one arrives has changed."""
    old, new = (
        {entry.item.get(kind.variant or ""): entry.item for entry in side} for side in (before, after)
    )
    pairs = [(old.pop(variant), new.pop(variant)) for variant in old.keys() & new.keys()]
    if len(old) == len(new) == 1:
        pairs.append((old.popitem()[1], new.popitem()[1]))
    return [
        *(Difference(item_id, *pair, fields) for pair in pairs if (fields := _differing_fields(kind, *pair))),
        *(Difference(item_id, item, None) for item in old.values()),
        *(Difference(item_id, None, item) for item in new.values()),
    ]


def _differing_fields(kind: Kind, one: Item, other: Item) -> tuple[str, ...]:
    return tuple(
        field.name
        for field in kind.shared_fields
        if not field.restless and _unordered(one[field.name]) != _unordered(other[field.name])
    )


def _unordered(value: Any) -> Any:
    return set(value) if isinstance(value, list) else value
