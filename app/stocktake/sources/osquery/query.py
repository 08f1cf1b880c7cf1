"""What one query has said so far, and how far its list can be trusted to be whole."""

from collections.abc import Iterable
from enum import Enum, auto

import msgspec
from msgspec import Struct, field

from stocktake.inventory.kinds import PACKAGE
from stocktake.sources.osquery.runs import End, Run
from stocktake.sources.osquery.tables import TABLES

Rows = dict[bytes, int]  # With a count, since rows that differ only in unused columns give one item.


class PackageId(Struct, frozen=True, gc=False):
    name: str
    architecture: str = ""
    manager: str = ""


_DECODE_IDS = msgspec.json.Decoder(list[PackageId]).decode


class Trust(Enum):
    PARTIAL = auto()  # The log began after the query did.
    BROKEN = auto()  # A run, or part of one, is missing.
    STARTED = auto()  # A counter of 0, which osquery has also written on mere differences.
    FULL = auto()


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

    def only_upgrades(self) -> bool:
        """Whether the last run replaced packages one for one."""
        return (
            TABLES[self.table].kind is PACKAGE
            and not self.is_snapshot
            and 0 < len(self.added) == len(self.removed) == sum(self.added.values())
            and self.removed.keys() <= self.before.keys()
            and len(ids := set(package_ids(self.added))) == len(self.added)
            and ids == set(package_ids(self.removed))
        )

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


def package_ids(rows: Iterable[bytes]) -> list[PackageId]:
    return _DECODE_IDS(b"[%b]" % b",".join(rows))


def _apply(rows: Rows, removed: Rows, added: Rows) -> Rows:
    for row, count in removed.items():
        if (left := rows.pop(row, 0) - count) > 0:
            rows[row] = left
    for row, count in added.items():
        rows[row] = rows.get(row, 0) + count
    return rows
