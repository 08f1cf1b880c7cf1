"""Turn runs into records: whenever a kind has changed on a host, all that the host is known to have."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from tempfile import TemporaryFile

from stocktake.errors import InputError
from stocktake.inventory.compose import compose
from stocktake.inventory.kinds import KINDS, MAX_CLOCK_SKEW, PROCESS, Kind
from stocktake.inventory.record import Origin, Record
from stocktake.sources.conversion import Options, Report, require_storable
from stocktake.sources.osquery.holding import Holding, Outcome
from stocktake.sources.osquery.runs import CAUGHT_UP, End, Run, RunReader
from stocktake.sources.osquery.state import Key, State
from stocktake.sources.osquery.tables import TABLES
from stocktake.times import SECOND

COLLECTOR = "osquery"

# Two lines of a log can call for a snapshot of thousands of items. Once this many have been written,
# a run that only upgrades packages goes as a delta, which says the same in few.
FREE_ITEMS = 200_000

_UNIX_TIME = re.compile(r'"unixTime"\s*:\s*"?([0-9]{1,10})\b')
_NOBODY = ("", "localhost", "localhost.localdomain")


def convert(
    lines: Iterable[str], name: str, options: Options, report: Report, *, earlier: Sequence[str] = ()
) -> Iterator[Record]:
    """Yield a log's records. Write each out before asking for the next: state is saved after the last.

    `earlier` are lines that come before the log's first.
    """
    lines = chain(earlier, lines)
    with closing(State(options.home)) as state:
        conversion = _Conversion(name, options, report, state)
        if options.collected_at is not None:
            lines = conversion.shifted(iter(lines), options.collected_at)
        for run in RunReader(name, report, command_lines=options.command_lines).read(lines, 1 - len(earlier)):
            yield from conversion.take(run) if run else conversion.rest()
    if not conversion.has_inventory:
        raise InputError("holds no rows of the osquery tables that describe inventory")


class _Conversion:
    def __init__(self, name: str, options: Options, report: Report, state: State) -> None:
        self.has_inventory = False
        self._name = name
        self._options = options
        self._report = report
        self._state = state
        self._command_lines = options.command_lines
        self._shift = 0
        self._credit = FREE_ITEMS
        self._origins: dict[str, Origin | None] = {}
        self._owed: dict[Key, Origin] = {}
        self._told: set[str] = set()

    def shifted(self, lines: Iterator[str], newest_at: int) -> Iterator[str]:
        """The newest time is known only at the end, so the lines wait on disk until then."""
        with TemporaryFile("w+", encoding="utf-8", errors="surrogatepass", newline="\n") as spool:
            newest, is_live = 0, False
            for line in lines:
                if is_live := line == CAUGHT_UP:
                    if newest:
                        break
                    continue
                if match := _UNIX_TIME.search(line):
                    newest = max(newest, int(match[1]))
                spool.write(line if line.endswith("\n") else line + "\n")
            self._shift = newest_at - newest * SECOND
            spool.seek(0)
            yield from spool
        if is_live:
            yield CAUGHT_UP
            yield from lines

    def take(self, run: Run) -> Iterator[Record]:
        if (run.columns and not run.table) or not (origin := self._origin(run)):
            return
        if run.time * SECOND + self._shift > time.time_ns() + MAX_CLOCK_SKEW:
            # Held as the newest, it would shut out every run until then.
            self._drop_once(
                "future", f"line {run.line} is dated in the future; give --collected-at, such as now"
            )
            return
        if not (kind := run.table.kind if run.table else self._kind_of_empty(run, origin)):
            return
        self.has_inventory = True
        key = (origin.tenant_id, origin.agent_id, kind.name)
        holding = self._state.get(key)
        if holding.host != run.host or (kind is PROCESS and holding.has_command_lines != self._command_lines):
            holding.queries.clear()
            holding.host, holding.has_command_lines = run.host, self._command_lines
        # Records of one instant unite, so a second's runs wait for each other.
        if holding.is_changed and run.time > holding.time and key in self._owed:
            if self._date(holding) > time.time_ns() - kind.retention:
                yield from self._records(kind, holding, origin, may_abridge=self._credit <= 0)
            else:
                self._report.skipped["states older than their records are kept"] += 1
        outcome = holding.apply(run)
        self._owed[key] = origin
        if outcome is Outcome.TOO_LATE:
            self._drop_once(
                "late",
                f"line {run.line} is older than all that was converted of {run.query}; "
                "convert rotated logs oldest first, or with another --home",
            )
        elif outcome is Outcome.REPEATED and run.end is End.SEEN:
            self._report.skipped["runs that were converted before"] += 1
        elif run.removed and not holding.is_complete():
            self._report.skipped["removals that wait for a full list, such as a snapshot query gives"] += len(
                run.removed
            )

    def rest(self) -> Iterator[Record]:
        """Write all that the input named, even if unchanged, since the last `send` may have failed."""
        for key, origin in self._owed.items():
            kind, holding = KINDS[key[2]], self._state.get(key)
            try:
                require_storable(kind, self._date(holding))
            except InputError as error:
                self._drop_once(kind.name, f"the newest {kind.name} row of {holding.host} {error}")
                if not holding.sent_at:
                    holding.queries.clear()
            else:
                yield from self._records(kind, holding, origin)
        self._owed.clear()
        self._credit = FREE_ITEMS
        self._state.commit()

    def _records(
        self, kind: Kind, holding: Holding, origin: Origin, *, may_abridge: bool = False
    ) -> list[Record]:
        upgrades = holding.upgrades() if may_abridge else []
        items = upgrades or holding.items(kind)
        due_at = self._date(holding)
        if holding.is_changed:
            holding.sent_at = max(due_at, holding.sent_at + 1)
        elif due_at != holding.due_at:
            holding.sent_at = due_at
        holding.due_at, holding.is_changed = due_at, False
        self._credit -= len(items)
        records = compose(
            kind,
            items,
            origin=origin,
            collected_at=holding.sent_at,
            collector=COLLECTOR,
            source=" ".join(sorted(holding.queries)),
            complete=not upgrades and holding.is_complete() and (bool(items) or holding.has_lost_all()),
        )
        if records:
            self._report.converted["osquery record"] += len(records)
        return records

    def _date(self, holding: Holding) -> int:
        return holding.time * SECOND + self._shift

    def _kind_of_empty(self, run: Run, origin: Origin) -> Kind | None:
        """With no rows there are no columns, so only an earlier run can tell the table."""
        for kind in KINDS.values():
            holding = self._state.get((origin.tenant_id, origin.agent_id, kind.name))
            query = holding.queries.get(run.query) if holding.host == run.host else None
            if query and TABLES[query.table].may_be_empty:
                return kind
            self.has_inventory |= query is not None
        self._report.skipped["empty results, which osquery also gives when a table fails"] += 1
        return None

    def _origin(self, run: Run) -> Origin | None:
        if run.host not in self._origins:
            origin = None
            if self._options.agent and self._origins:
                self._report.drop(
                    self._name, f"line {run.line} is of a second host, {run.host}; leave out --agent"
                )
            elif run.host in _NOBODY and not self._options.agent:
                self._report.drop(self._name, f"line {run.line} names no real host; name it with --agent")
            else:
                origin = self._options.origin(COLLECTOR, run.host)
                self._report.claim(origin, self._name)
                self._report.converted["osquery host"] += 1
            self._origins[run.host] = origin
        return self._origins[run.host]

    def _drop_once(self, cause: str, why: str) -> None:
        self.has_inventory = True
        if cause not in self._told:
            self._told.add(cause)
            self._report.drop(self._name, why)
