"""What a host's queries have said about one kind, and whether that is all the host has."""

from collections import Counter
from enum import Enum, auto
from itertools import chain
from typing import Any, cast

import msgspec
from msgspec import Struct, field

from stocktake.inventory.kinds import MAX_RECORD_BYTES, PACKAGE, PROCESS, Item, Kind
from stocktake.sources.osquery.query import PackageId, Query, Rows, Trust, package_ids
from stocktake.sources.osquery.runs import End, Run

_RENAMED_AFTER_SECONDS = 30 * 86_400


class Outcome(Enum):
    APPLIED = auto()
    REPEATED = auto()
    TOO_LATE = auto()  # Older than all that is held of its query.


class Holding(Struct, gc=False):
    queries: dict[str, Query] = field(default_factory=dict)
    host: str = ""
    has_command_lines: bool = False
    time: int = 0  # Of the newest run, in the log's seconds.
    # The date that the last record should have had, and the one it got so as to follow the one before.
    due_at: int = 0
    sent_at: int = 0
    is_changed: bool = False
    upgraded: list[bytes] = field(default_factory=list)  # The new rows, if upgrades are all that changed.
    shared_ids: set[PackageId] | None = None  # Those of several rows, if they have been counted.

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
        trust = query.trust
        if place > (query.time, query.epoch, query.counter) or run.is_snapshot != query.is_snapshot:
            query.begin(run)
            was = None
        else:
            was = (query.added, query.removed, trust)
        query.added, query.removed = _unite(query.added, run.added), _unite(query.removed, run.removed)
        query.is_damaged = run.is_damaged
        if query.end is not End.SEEN:
            query.end = run.end
        if was == (query.added, query.removed, query.trust):
            return Outcome.REPEATED
        self._reconcile(query)
        if was is None and query.trust is trust and query.only_upgrades():
            self.upgraded = [] if self.is_changed else list(query.added)
        else:
            self.upgraded, self.shared_ids = [], None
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
        if are_apart and _fit_one_record(kind, rows):
            return _undecoded(rows)
        items: list[Item] = msgspec.json.decode(b"[%b]" % b",".join(rows))
        return items if are_apart else _merge(kind, items)

    def upgrades(self) -> list[Item]:
        """Items that, as a delta, say all that changed since the last record. Empty if no delta can."""
        if not self.upgraded:
            return []
        if self.shared_ids is None:
            rows = chain.from_iterable(Counter(query.rows()).elements() for query in self._counting())
            self.shared_ids = {each for each, count in Counter(package_ids(rows)).items() if count > 1}
        # A record must list every version of a package that it names.
        if self.shared_ids and not self.shared_ids.isdisjoint(package_ids(self.upgraded)):
            return []
        return _undecoded(self.upgraded) if _fit_one_record(PACKAGE, self.upgraded) else []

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


def _fit_one_record(kind: Kind, rows: list[bytes]) -> bool:
    return len(rows) <= kind.max_items and sum(map(len, rows)) < MAX_RECORD_BYTES // 2


def _undecoded(rows: list[bytes]) -> list[Item]:
    """`compose` looks inside items only to split a scan, so those that fit one record can stay JSON."""
    return cast(list[Item], list(map(msgspec.Raw, rows)))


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
