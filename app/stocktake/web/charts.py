"""The arithmetic of the charts, which the templates draw as SVG."""

from collections.abc import Sequence
from itertools import count

from stocktake.stores.clickhouse.overview import Day


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.3f}%"


def axis_top(days: Sequence[Day]) -> int:
    """The first round number that holds the busiest day, and whose half is whole."""
    highest = max(day.added + day.removed + day.changed for day in days)
    tops = (step * 10**power for power in count() for step in (2, 4, 6, 8, 10, 12, 16))
    return int(next(top for top in tops if top >= highest))
