"""The fleet in a few numbers. Retired assets are left out."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from stocktake.inventory.changes import ADDED, CHANGED, REMOVED, Step
from stocktake.inventory.kinds import OPERATING_SYSTEM, PACKAGE
from stocktake.stores.clickhouse import history, holdings
from stocktake.stores.clickhouse.assets import Asset
from stocktake.stores.clickhouse.hosts import hosts
from stocktake.stores.clickhouse.reads import Inventory, Tenants
from stocktake.stores.clickhouse.schema import Generation
from stocktake.times import DAY, HOUR, format_time

UNKNOWN = "unknown"
_AGES = {"under 1 h": HOUR, "under 1 d": DAY, "under 7 d": 7 * DAY, "under 30 d": 30 * DAY}
_MOST_REMEMBERED = 30_000  # Timelines, of about 2 KB each.


class Day(NamedTuple):
    day: str  # Such as 2027-01-02, in UTC.
    added: int
    removed: int
    changed: int


def systems(inventory: Inventory, tenants: Tenants) -> list[tuple[str, int]]:
    """Hosts per operating system and version, the commonest first."""
    counts = Counter(
        " ".join(filter(None, (held[0].item["name"], held[0].item["version"]))) if held else UNKNOWN
        for held, _, _ in holdings.contents(
            inventory, OPERATING_SYSTEM, hosts(inventory, OPERATING_SYSTEM, tenants)
        )
    )
    return sorted(counts.items(), key=lambda each: (-each[1], each[0]))


def scan_ages(assets: Iterable[Asset]) -> list[tuple[str, int]]:
    """Hosts by the age of their last full package scan, the freshest first. Empty groups are kept."""
    now, limits = time.time_ns(), _AGES | {"older": PACKAGE.retention}
    states = (asset.kinds.get(PACKAGE.name) for asset in assets)
    ages = (now - (state.scanned_at or 0 if state else 0) for state in states)
    counts = Counter(next((label for label, limit in limits.items() if age < limit), UNKNOWN) for age in ages)
    return [(label, counts[label]) for label in (*limits, UNKNOWN)]


class DailyChanges:
    """Remembers what each timeline adds up to. In one generation, its digests fix its contents."""

    def __init__(self) -> None:
        self._counted: dict[Generation, dict[tuple[Step, ...], list[tuple[tuple[int, str], int]]]] = {}

    def count(self, inventory: Inventory, tenants: Tenants, days: int) -> list[Day]:
        """The last days up to today, oldest first."""
        first = time.time_ns() // DAY - days + 1
        timelines = history.timelines(inventory, tenants, first * DAY)
        if len(counted := self._counted.get(inventory.generation, {})) > _MOST_REMEMBERED + len(timelines):
            counted = {}
        self._counted = {inventory.generation: counted}
        new = {each.steps: each for each in timelines if each.steps not in counted}
        found: dict[tuple[Step, ...], Counter[tuple[int, str]]] = {steps: Counter() for steps in new}
        for timeline, step, differences in history.replayed(inventory, new.values(), since=0):
            found[timeline.steps].update([(step.at // DAY, each.change) for each in differences])
        counted |= {steps: list(counts.items()) for steps, counts in found.items()}

        totals: Counter[tuple[int, str]] = Counter()
        for timeline in timelines:
            for key, count in counted[timeline.steps]:
                totals[key] += count
        return [
            Day(format_time(day * DAY)[:10], totals[day, ADDED], totals[day, REMOVED], totals[day, CHANGED])
            for day in range(first, first + days)
        ]
