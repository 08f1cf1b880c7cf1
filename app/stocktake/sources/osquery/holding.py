"""What a host's queries have said about one kind, and whether that is all the host has."""

from collections import Counter
from enum import Enum, auto
from itertools import chain
from typing import Any, cast

import msgspec
from msgspec import Struct, field

from stocktake.inventory.kinds import MAX_RECORD_BYTES, PACKAGE, PROCESS, Item, Kind
from stocktake.sources.osquery.runs import End, Run
from stocktake.sources.osquery.tables import TABLES

_RENAMED_AFTER_SECONDS = 30 * 86_400

Rows = dict[bytes, int]  # With a count, since rows that differ only in unused columns give one item.


class Trust(Enum):
    PARTIAL = auto()  # The log began after the query did.
    BROKEN = auto()  # A run, or part of one, is missing.
    STARTED = auto()  # A counter of 0, which osquery has also written on mere differences.
    FULL = auto()


class Outcome(Enum):
    APPLIED = auto()
    REPEATED = auto()
    TOO_LATE = auto()  # Older than all that is held of its query.


class Query(Struct, gc=False):
    """The last run stays apart from the rows before it, so that more of its lines can come in any order."""

    table: str
    columns: tuple[str, ...]
    first_time: int
    time: int = -1
    epoch: int = 0
    counter: int = -1
    is_snapshot: bool = False
    end: End = End.SEEN
    is_damaged: bool = False
    trust_before: Trust = Trust.PARTIAL
    new_epoch: bool = False
    is_superseded: bool = False  # Its rows are out of date, and another query lists the same.
    before: Rows = field(default_factory=dict)
    added: Rows = field(default_factory=dict)
    removed: Rows = field(default_factory=dict)

    @property
    def starts_over(self) -> bool:
        """A difference never adds a row that is held, nor does a first run remove one."""
        if self.is_snapshot or not TABLES[self.table].kind.identity:
            return self.is_snapshot or bool(self.added)
        if self.counter != 0 or self.removed:
            return False
        return self.new_epoch or not self.before or not self.before.keys().isdisjoint(self.added)

    @property
    def trust(self) -> Trust:
        if self.added and not TABLES[self.table].kind.identity:
            return Trust.FULL  # The table has one row.
        if self.is_damaged or self.end is End.CUT:
            return Trust.BROKEN
        if self.starts_over:
            return Trust.FULL if self.is_snapshot and self.end is End.SEEN else Trust.STARTED
        if self.trust_before is Trust.FULL and not self.removed.keys() <= self.before.keys():
            return Trust.BROKEN
        return self.trust_before

    @property
    def has_failed(self) -> bool:
        return not (TABLES[self.table].may_be_empty or self.added or self.rows())

    def rows(self) -> Rows:
        """Until a new list is known to be whole, what the old one had stays."""
        if self.starts_over:
            listed = self.added if self.trust is Trust.FULL else self.before | self.added
            if self.is_snapshot and self.removed:  # By the later word of a differential query.
                return {row: count for row, count in listed.items() if row not in self.removed}
            return listed
        return _apply(self.before.copy(), self.removed, self.added)

    def begin(self, run: Run) -> None:
        trust, follows = self.trust, run.epoch == self.epoch and run.counter == self.counter + 1
        if self.is_superseded:
            self.before, self.is_superseded, trust = {}, False, Trust.BROKEN
        elif self.starts_over:
            is_confirmed = trust is Trust.STARTED and follows and not self.is_snapshot
            self.before = self.added if is_confirmed else self.rows()
            trust = Trust.FULL if is_confirmed else trust
        else:
            _apply(self.before, self.removed, self.added)
        # A counter that stays at 0, or is absent, cannot show a gap. Nor can one that follows a snapshot.
        may_follow = run.epoch == self.epoch and (run.counter <= 0 or self.is_snapshot)
        if self.time >= 0 and not (follows or may_follow):
            trust = Trust.BROKEN
        self.trust_before = Trust.PARTIAL if trust is Trust.STARTED else trust
        self.new_epoch = run.epoch != self.epoch
        self.time, self.epoch, self.counter = run.time, run.epoch, run.counter
        self.is_snapshot, self.end, self.added, self.removed = run.is_snapshot, run.end, {}, {}


class Holding(Struct, gc=False):
    queries: dict[str, Query] = field(default_factory=dict)
    host: str = ""
    has_command_lines: bool = False
    time: int = 0  # Of the newest run, in the log's seconds.
    # The date that the last record should have had, and the one it got so as to follow the one before.
    due_at: int = 0
    sent_at: int = 0
    is_changed: bool = False

    @property
    def row_count(self) -> int:
        return sum(len(query.before) + len(query.added) for query in self.queries.values())

    def apply(self, run: Run) -> Outcome:
        """Count a run in. Applying one again, or part of it, changes nothing."""
        query = self.queries.get(run.query)
        if query and run.time < query.first_time:
            return Outcome.TOO_LATE if run.table else Outcome.REPEATED
        place = (run.time, run.epoch, run.counter)
        if query and place < (query.time, query.epoch, query.counter):
            return Outcome.REPEATED
        if query is None or (run.table and run.table.name != query.table):
            assert run.table
            query = self.queries[run.query] = Query(run.table.name, tuple(sorted(run.columns)), run.time)
        if place > (query.time, query.epoch, query.counter) or run.is_snapshot != query.is_snapshot:
            query.begin(run)
            was = None
        else:
            was = (query.added, query.removed, query.trust)
        query.added, query.removed = _unite(query.added, run.added), _unite(query.removed, run.removed)
        query.is_damaged = run.is_damaged
        if query.end is not End.SEEN:
            query.end = run.end
        if was == (query.added, query.removed, query.trust):
            return Outcome.REPEATED
        self._reconcile(query)
        self.time, self.is_changed = max(self.time, run.time), True
        return Outcome.APPLIED

    def is_complete(self) -> bool:
        """Every query must vouch for its rows, or have a snapshot query on its table that does."""
        trusts = [(query, query.trust) for query in self._counting()]
        listed = {query.table for query, trust in trusts if trust is Trust.FULL and query.is_snapshot}
        for query, trust in trusts:
            is_covered = query.table in listed and not query.is_snapshot and query.end is not End.CUT
            # A query whose rows never change never reaches counter 1, and must not hold back the rest.
            is_whole = trust is Trust.FULL or (trust is Trust.STARTED and query.end is End.SEEN)
            if not (is_covered or (is_whole and not query.has_failed)):
                return False
        return any(trust is Trust.FULL for _, trust in trusts)

    def has_lost_all(self) -> bool:
        """Whether having no items is news of removals, rather than of queries that covered nothing."""
        return any(query.removed for query in self.queries.values())

    def items(self, kind: Kind) -> list[Item]:
        queries = sorted(self._counting(), key=lambda query: query.time)
        rows = list(chain.from_iterable(query.rows() for query in queries))
        are_apart = kind in (PACKAGE, PROCESS) and len({query.table for query in queries}) == len(queries)
        if are_apart and len(rows) <= kind.max_items and sum(map(len, rows)) < MAX_RECORD_BYTES // 2:
            # `compose` looks inside items only to split a scan, so these need not be decoded.
            return cast(list[Item], list(map(msgspec.Raw, rows)))
        items: list[Item] = msgspec.json.decode(b"[%b]" % b",".join(rows))
        return items if are_apart else _merge(kind, items)

    def _counting(self) -> list[Query]:
        return [query for query in self.queries.values() if not query.is_superseded]

    def _reconcile(self, query: Query) -> None:
        """Let what one query has seen correct the older word of another on the same table."""
        for other in self._counting():
            if other is query or other.table != query.table or other.time > query.time:
                continue
            if other.is_snapshot and not query.is_snapshot and query.removed:
                # Had the row stayed as it was, it would still pass the filter of the query that lost it.
                other.removed |= dict.fromkeys(query.removed.keys() - query.rows().keys(), 1)
            if query.is_snapshot and query.trust is Trust.FULL and other.columns == query.columns:
                is_renamed = other.is_snapshot and query.time - other.time > _RENAMED_AFTER_SECONDS
                other.is_superseded = is_renamed or other.trust is Trust.BROKEN


def _apply(rows: Rows, removed: Rows, added: Rows) -> Rows:
    for row, count in removed.items():
        if (left := rows.pop(row, 0) - count) > 0:
            rows[row] = left
    for row, count in added.items():
        rows[row] = rows.get(row, 0) + count
    return rows


def _unite(held: Rows, rows: list[bytes]) -> Rows:
    counts = dict.fromkeys(rows, 1)
    if len(counts) < len(rows):
        counts = dict(Counter(rows))
    return held | {row: max(count, held.get(row, 0)) for row, count in counts.items()} if held else counts


def _merge(kind: Kind, items: list[Item]) -> list[Item]:
    """Join what several rows say of one thing. Later ones win, and lists unite."""
    lists = {declared.name: declared.max_count for declared in kind.fields if declared.max_count}
    merged: dict[tuple[Any, ...], Item] = {}
    for item in items:
        # dpkg holds one version of a package, so there a second one is an upgrade.
        variant = item.get(kind.variant) if kind.variant and item.get("manager") != "dpkg" else None
        held = merged.setdefault((kind.identify(item), variant), item)
        if held is not item:
            for name, limit in lists.items():
                if name in held and name in item:
                    item[name] = sorted({*held[name], *item[name]})[:limit]
            held.update(item)
    return list(merged.values())
