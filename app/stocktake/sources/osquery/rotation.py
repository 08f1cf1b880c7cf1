"""How the files of a rotated log follow each other."""

import glob
import math
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from stocktake.errors import InputError
from stocktake.inventory.json_form import DECODE_ERRORS
from stocktake.sources.files import open_text


class _Row(Struct, rename="camel", gc=False):
    """A line in event form."""

    name: str
    unix_time: int
    action: str
    columns: Raw
    host_identifier: str = ""
    hostname: str = ""
    epoch: int = 0
    counter: int = -1


_DECODE = msgspec.json.Decoder(_Row, strict=False).decode
_OF_A_LIST = re.compile(r'"counter"\s*:\s*"?0\b|"action"\s*:\s*"snapshot"')


def oldest_first(path: str) -> tuple[str, float]:
    """By name, except that results.log comes after results.log.2.gz, .1 and -20270101, which it once was."""
    if numbered := re.fullmatch(r"(.*\.log)\.(\d{1,4})(\.gz)?", path):
        return numbered[1], -int(numbered[2])
    if dated := re.fullmatch(r"(.*\.log)[-.](\d{8})(\.gz)?", path):
        return dated[1], int(dated[2])
    return path, math.inf


def starts_of_lists(path: str) -> list[str]:
    """Return the lines that rotation parted from the full lists that this file goes on with, of any host.

    In event form nothing marks a list's first row, so the remainder alone would pass for the whole.
    """
    log, age = oldest_first(str(Path(path)))
    siblings = map(str, Path(log).parent.glob(f"{glob.escape(Path(log).name)}?*"))
    older = [name for name in siblings if (log, -math.inf) < oldest_first(name) < (log, age)]
    stamps = {stamp for stamp, _ in _rows_of_lists(path)} if older and Path(path).is_file() else set()
    lines: list[str] = []
    for name in sorted(older, key=oldest_first, reverse=True) if stamps else ():
        try:
            found = [line for stamp, line in _rows_of_lists(name) if stamp in stamps]
        except InputError as error:
            raise InputError(f"may go on with a list of {error}; mend that file, or move it away") from None
        if not found:
            break
        lines = found + lines
    return lines


def _rows_of_lists(path: str) -> Iterator[tuple[tuple[str | int, ...], str]]:
    with open_text(path, errors="replace") as stream:
        for line in filter(_OF_A_LIST.search, stream):
            try:
                row = _DECODE(line)
            except DECODE_ERRORS:
                continue
            yield (row.name, row.host_identifier or row.hostname, row.unix_time, row.epoch, row.counter), line
