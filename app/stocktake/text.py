"""Keep a host's text as text, in a terminal and in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

# Controls, line breaks, the marks that reorder text, and what is left of undecodable file names.
_DRIVES_A_TERMINAL = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@]")
_quoted = csv.writer(SimpleNamespace(write=str), lineterminator="").writerow  # Returns what it writes.


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return _DRIVES_A_TERMINAL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def cell(value: Any) -> str:
    """Write any field's value as one printable line."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    return "" if value is None else printable(str(value))


def csv_lines(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> Iterator[str]:
    """The heading, and then a line for each row."""
    yield ",".join(columns) + "\n"
    for row in rows:
        yield csv_cells(row, columns) + "\n"


def csv_cells(row: Mapping[str, Any], columns: Sequence[str]) -> str:
    values = map(row.get, columns)
    return ",".join([_csv_cell(tuple(value) if type(value) is list else value) for value in values])


@lru_cache(maxsize=1 << 16, typed=True)  # Most cells repeat, and `csv` looks at each character twice.
def _csv_cell(value: Any) -> str:
    text = cell(value)
    if _STARTS_A_FORMULA.match(text) and not isinstance(value, int | float):
        text = f"'{text}"
    return str(_quoted([text])) if text else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
