"""Rows of one table as tidy items in JSON. A fleet repeats its rows, so each is worked out once."""

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from time import gmtime
from typing import Any

import msgspec

from stocktake.errors import RefusedError
from stocktake.inventory.compose import tidy_item
from stocktake.inventory.kinds import LATEST_TIME
from stocktake.sources.host.spelling import whole_number
from stocktake.sources.osquery.tables import Table
from stocktake.times import SECOND

Columns = dict[str, Any]
_Values = tuple[Any, ...]

_CACHED_ROWS = 50_000


class Tidier(dict[_Values, bytes]):
    """From the values that a table reads to their item, which is empty if they make none."""

    def __init__(self, table: Table, refuse: Callable[[str], None], *, command_lines: bool) -> None:
        self._table = table
        self._refuse = refuse
        self._reads = [
            name for name in f"{table.needs} {table.reads}".split() if name != "cmdline" or command_lines
        ]
        self._pick = itemgetter(*self._reads)

    def items_of(self, rows: list[Columns]) -> list[bytes]:
        try:
            picked = list(map(self._pick, rows))
        except KeyError:
            picked = [tuple(map(row.get, self._reads)) for row in rows]
        try:
            items = list(map(self.__getitem__, picked))
        except TypeError:  # A list or an object, which cannot be a key.
            items = [self[_texts(values)] for values in picked]
        if column := self._table.install_time:
            return [
                item[:-1] + _closing_with_time(str(row.get(column)))
                for item, row in zip(items, rows, strict=True)
                if item
            ]
        return list(filter(None, items))

    def __missing__(self, values: _Values) -> bytes:
        table, item = self._table, b""
        found = table.read(dict(zip(self._reads, _texts(values), strict=True)))
        try:
            if found and (tidy := tidy_item(table.kind, found)):
                item = msgspec.json.encode(tidy)
        except RefusedError as error:
            self._refuse(f"has a row of {table.name} whose {error.where} {error.rule}")
        if len(self) >= _CACHED_ROWS:
            self.clear()
        self[values] = item
        return item


def _texts(values: _Values) -> tuple[str, ...]:
    return tuple([each if type(each) is str else str(each) if type(each) is int else "" for each in values])


@lru_cache(maxsize=1 << 14)
def _closing_with_time(seconds: str) -> bytes:
    instant = whole_number(seconds)
    if not 0 < instant * SECOND <= LATEST_TIME:
        return b"}"
    return b',"installed_at":"%d-%02d-%02dT%02d:%02d:%02dZ"}' % gmtime(instant)[:6]
