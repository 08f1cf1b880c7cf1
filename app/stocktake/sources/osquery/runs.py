"""Gather a log's lines into runs: all that one query reported at one time on one host."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec
from msgspec import Struct

from stocktake.inventory.json_form import DECODE_ERRORS
from stocktake.sources.conversion import Report
from stocktake.sources.osquery.tables import TABLES, Table, may_be_system_packages, recognise
from stocktake.sources.osquery.tidying import Columns, Tidier

CAUGHT_UP = ""  # Among the lines of a live log: there is no more for now.

_NAMED_FAULTS = 20
_RESULT_KEY = re.compile(r'"(?:columns|snapshot|diffResults)"\s*:\s*[\[{"]')
_STAMP_KEY = re.compile(r'"(?:hostIdentifier|unixTime|calendarTime)"\s*:')


class _Differences(Struct, gc=False):
    added: list[Columns] | str = ""  # Early versions write "" for none.
    removed: list[Columns] | str = ""


class _Line(Struct, rename="camel", gc=False):
    name: str = ""
    host_identifier: str = ""
    hostname: str = ""
    unix_time: int = -1
    epoch: int = 0
    counter: int = -1
    action: str = ""
    columns: Columns | None = None
    snapshot: list[Columns] | str | None = None
    diff_results: _Differences | None = None
    severity: int | None = None  # Only in osquery's status log.


_DECODE = msgspec.json.Decoder(_Line, strict=False).decode


class End(Enum):
    """How sure it is that a run's last row was read. In event form each row is a line of its own."""

    SEEN = auto()  # The run is one line, or the host went on to another.
    INPUT = auto()  # The input ends here, perhaps only because the log was rotated.
    CUT = auto()  # The input ends in the middle of a line.


@dataclass(slots=True)
class Run:
    """Rows are tidy items in JSON, which is small to keep and quick to compare."""

    host: str
    query: str
    time: int  # Seconds since 1970.
    epoch: int
    counter: int
    is_snapshot: bool
    line: int
    table: Table | None = None
    columns: tuple[str, ...] = ()
    added: list[bytes] = field(default_factory=list)
    removed: list[bytes] = field(default_factory=list)
    end: End = End.SEEN
    is_damaged: bool = False  # One of its lines may be lost.


def recognises(head: str) -> bool:
    """Tell from the start of a file whether it is a result log. Its first line may be cut or very long."""
    for line in head.split("\n", 50)[:50]:
        if line.lstrip().startswith("{") and (rows := _RESULT_KEY.search(line)):
            # A long line has its stamp beyond the head, after the rows.
            is_top_level = line.count("{", 0, rows.start()) == 1
            if _STAMP_KEY.search(line) or (is_top_level and head.endswith(line)):
                return True
    return False


class RunReader:
    def __init__(self, name: str, report: Report, *, command_lines: bool) -> None:
        self._name = name
        self._report = report
        self._faults = 0
        self._vague_queries: set[str] = set()
        self._number = 0  # Of the line being read.
        self._tidiers = {
            table: Tidier(table, self._drop, command_lines=command_lines) for table in TABLES.values()
        }

    def read(self, lines: Iterable[str], first_number: int = 1) -> Iterator[Run | None]:
        """Yield each run, and None wherever the input rests. A run that then goes on is yielded again."""
        # A host runs one query at a time, though an aggregated log mixes the lines of many hosts.
        unfinished: dict[str, Run] = {}
        fresh: dict[str, Run] = {}  # Those with lines that no yield has covered.
        broken = ""  # The line before, if it could not be read.
        self._number = first_number - 1
        for text in lines:
            if text == CAUGHT_UP:
                yield from _rest(fresh, End.INPUT)
                continue
            self._number += 1
            try:
                line = _DECODE(text)
            except (*DECODE_ERRORS, UnicodeEncodeError) as error:
                if (retried := self._read_again(text, error)) is None:
                    broken += text[:4096] if text.strip() and len(broken) < 1 << 16 else ""
                    continue
                line = retried
            host = line.host_identifier or line.hostname
            row, action = line.columns, line.action
            run = unfinished.get(host)
            if broken:
                for other in unfinished.values():
                    if _may_belong(broken, other):
                        other.is_damaged = True
            if (
                run is None
                or row is None
                or run.time != line.unix_time
                or run.query != line.name
                or run.counter != line.counter
                or run.epoch != line.epoch
            ):
                if not self._is_result(line):
                    continue
                if run:
                    del unfinished[host]
                    fresh.pop(host, None)
                    run.end = End.SEEN
                    yield run
                is_snapshot = line.snapshot is not None or action == "snapshot"
                run = Run(
                    host, line.name, line.unix_time, line.epoch, line.counter, is_snapshot, self._number
                )
                if row is None:
                    broken = ""
                    yield self._read_whole(run, line)
                    continue
                run.is_damaged = bool(broken) and _may_belong(broken, run)
                unfinished[host] = run
            broken = ""
            fresh[host] = run
            self._add(run, [row], run.removed if action == "removed" else run.added)
        yield from _rest(fresh, End.CUT if broken else End.INPUT)

    def _read_again(self, text: str, error: Exception) -> _Line | None:
        """The standard parser takes what msgspec will not, such as half of a surrogate pair."""
        if not (text := text.strip("\ufeff\0\x1a \t\r\n")):
            return None
        try:
            line = msgspec.convert(json.loads(text, strict=False), _Line, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError):
            is_cut = text.startswith("{") and not text.endswith("}")
            self._drop("is cut short" if is_cut else f"is not an osquery result: {error}")
            return None
        for name in ("name", "host_identifier", "hostname"):
            setattr(line, name, getattr(line, name).encode(errors="replace").decode())
        return line

    def _is_result(self, line: _Line) -> bool:
        is_event = line.columns is not None and line.action in ("added", "removed", "snapshot")
        is_whole = line.columns is None and (line.snapshot is not None or line.diff_results is not None)
        is_stamped = 0 <= line.unix_time < 2**63 and all(-1 <= n < 2**64 for n in (line.epoch, line.counter))
        if (is_event or is_whole) and line.name and is_stamped:
            return True
        if line.severity is not None:
            self._report.skipped["lines of osquery's status log"] += 1
        else:
            self._drop("is not an osquery result: it needs a name, a unixTime, and rows with their action")
        return False

    def _read_whole(self, run: Run, line: _Line) -> Run:
        differences = line.diff_results or _Differences()
        for rows, into in (
            (line.snapshot or differences.added, run.added),
            (differences.removed, run.removed),
        ):
            if rows and isinstance(rows, list):
                self._add(run, rows, into)
        return run

    def _add(self, run: Run, rows: list[Columns], into: list[bytes]) -> None:
        if not run.columns:
            run.columns = tuple(rows[0])
            run.table = recognise(run.columns)
        skipped = self._report.skipped
        if (table := run.table) is None:
            if not may_be_system_packages(run.columns):
                skipped[f"rows of {run.query[:80]}, whose columns are of no inventory table"] += len(rows)
            elif run.query not in self._vague_queries:
                self._vague_queries.add(run.query)
                self._drop(
                    f"is of {run.query[:80]}, whose columns could be any package manager's; "
                    "also select status from deb_packages, or release from rpm_packages"
                )
            return
        into += (items := self._tidiers[table].items_of(rows))
        if others := len(rows) - len(items):
            skipped[f"rows of {table.name} that are no {table.kind.name} of the host"] += others

    def _drop(self, why: str) -> None:
        self._faults += 1
        if self._faults <= _NAMED_FAULTS:
            self._report.drop(self._name, f"line {self._number} {why}")
        elif self._faults == _NAMED_FAULTS + 1:
            self._report.drop(self._name, f"line {self._number} is bad too; later ones are only counted")
        else:
            self._report.dropped += 1


def _rest(fresh: dict[str, Run], end: End) -> Iterator[Run | None]:
    for run in fresh.values():
        run.end = end
        yield run
    fresh.clear()
    yield None


def _may_belong(broken: str, run: Run) -> bool:
    """osquery starts each line with the query's name and then the host's."""
    return '"calendarTime"' not in broken or (
        f'"{run.query}"' in broken.replace("\\/", "/") and run.host in broken
    )
