"""Listings on standard output, and messages on standard error."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from stocktake.text import cell, csv_lines, printable

if TYPE_CHECKING:
    from rich.progress import Progress

Row = Mapping[str, Any]


def say(message: str) -> None:
    """Tell the user something in one line, apart from any output that a program reads."""
    click.echo(printable(message), err=True)


def print_listing(
    rows: Iterable[Row], columns: Sequence[str], form: str, *, table_columns: Sequence[str] | None = None
) -> None:
    """Print whole rows as JSON, `columns` as CSV, or `table_columns` (by default the same) for people."""
    if form == "json":
        # ASCII only, since a C1 control in a string would otherwise reach the terminal.
        sys.stdout.write("[")
        for index, row in enumerate(rows):
            sys.stdout.write(f"{',' if index else ''}\n{json.dumps(row)}")
        sys.stdout.write("\n]\n")
    elif form == "csv":
        sys.stdout.writelines(csv_lines(rows, columns))
    else:
        print_table(rows, table_columns or columns)


def print_table(rows: Iterable[Row], columns: Sequence[str]) -> None:
    """One line a row, never wrapped or cut, so that `grep` works. Columns that are all empty are left out."""
    # Rich's own tables lay out about 2,000 rows a second, too slow for a fleet.
    from rich.cells import cell_len, set_cell_size

    rows, padded = list(rows), []
    for column in columns:
        if any(cells := [cell(row.get(column)) for row in rows]):
            cells.insert(0, column.replace("_", " ").upper())
            width = max(map(cell_len, distinct := set(cells)))
            padded.append(map({text: set_cell_size(text, width) for text in distinct}.__getitem__, cells))
    if padded:
        heading, *rest = ("  ".join(line).rstrip() for line in zip(*padded, strict=True))
        click.secho(heading, bold=True)
        sys.stdout.write("\n".join(rest) + "\n")


def progress_bar() -> "Progress":
    """A bar on standard error that shows only in a terminal, and leaves nothing behind."""
    from rich.console import Console
    from rich.progress import Progress

    return Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty(), redirect_stdout=False
    )
