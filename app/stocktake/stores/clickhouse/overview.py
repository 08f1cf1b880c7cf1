"""The fleet in a few numbers. Retired assets are left out."""

import time
from collections import Counter
from typing import NamedTuple

from stocktake.inventory.changes import ADDED, CHANGED, REMOVED
from stocktake.inventory.kinds import OPERATING_SYSTEM, PACKAGE, Kind
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.history import changes
from stocktake.stores.clickhouse.reads import Inventory, Tenants
from stocktake.times import DAY, HOUR, format_time

UNKNOWN = "unknown"
_AGES = {"under 1 h": HOUR, "under 1 d": DAY, "under 7 d": 7 * DAY, "under 30 d": 30 * DAY}


class Day(NamedTuple):
    day: str  # Such as 2027-01-02, in UTC.
    added: int
    removed: int
    changed: int


def systems(inventory: Inventory, tenants: Tenants) -> list[tuple[str, int]]:
    """Hosts per operating system and version, the commonest first."""
    assets = [host for host in holdings.hosts(inventory, OPERATING_SYSTEM, tenants) if not host.retired]
    counts = Counter(
        " ".join(filter(None, (held[0][0].item["name"], held[0][0].item["version"]))) if held else UNKNOWN
        for held in holdings.contents(inventory, OPERATING_SYSTEM, assets)
    )
    return sorted(counts.items(), key=lambda each: (-each[1], each[0]))


def scan_ages(inventory: Inventory, tenants: Tenants, kind: Kind = PACKAGE) -> list[tuple[str, int]]:
    """Hosts by the age of their last full scan of a kind, the freshest first. Empty groups are kept."""
    now, limits = time.time_ns(), _AGES | {"older": kind.retention}
    counts = Counter(
        next((label for label, limit in limits.items() if now - (host.scanned_at or 0) < limit), UNKNOWN)
        for host in holdings.hosts(inventory, kind, tenants)
        if not host.retired
    )
    return [(label, counts[label]) for label in (*limits, UNKNOWN)]


def changes_per_day(inventory: Inventory, tenants: Tenants, days: int = 14) -> list[Day]:
    """The last days up to today, oldest first. It costs as much as listing their changes."""
    first = time.time_ns() // DAY - days + 1
    counts = Counter(
        (change.at // DAY, change.difference.change) for change in changes(inventory, tenants, first * DAY)
    )
    return [
        Day(format_time(day * DAY)[:10], counts[day, ADDED], counts[day, REMOVED], counts[day, CHANGED])
        for day in range(first, first + days)
    ]
