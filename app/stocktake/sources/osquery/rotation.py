"""How the files of a rotated log follow each other."""

import glob
import json
import math
import re
from contextlib import suppress
from pathlib import Path

from stocktake.sources.files import open_text

_STAMP = ("name", "hostIdentifier", "unixTime", "epoch", "counter")


def oldest_first(path: str) -> tuple[str, float]:
    """By name, except that results.log comes after results.log.2.gz, .1 and -20270101, which it once was."""
    if numbered := re.fullmatch(r"(.*\.log)\.(\d{1,4})(\.gz)?", path):
        return numbered[1], -int(numbered[2])
    if dated := re.fullmatch(r"(.*\.log)[-.](\d{8})(\.gz)?", path):
        return dated[1], int(dated[2])
    return path, math.inf


def start_of_list(path: str, first_line: str) -> list[str]:
    """Return the lines that rotation parted from the full list that this file begins in.

    In event form nothing marks a list's first row, so the remainder alone would pass for the whole.
    """
    if not (stamp := _stamp_of_list(first_line)):
        return []
    log, age = oldest_first(str(Path(path)))
    siblings = map(str, Path(log).parent.glob(f"{glob.escape(Path(log).name)}?*"))
    older = [name for name in siblings if (log, -math.inf) < oldest_first(name) < (log, age)]
    lines: list[str] = []
    for name in sorted(older, key=oldest_first, reverse=True):
        with open_text(name, errors="replace") as stream:
            found = [line for line in stream if stamp[2] in line and _stamp_of_list(line) == stamp]
        if not found:
            break
        lines = found + lines
    return lines


def _stamp_of_list(line: str) -> list[str] | None:
    with suppress(ValueError, RecursionError, AttributeError):
        get = json.loads(line).get
        if get("columns") and (get("action") == "snapshot" or get("counter") in (0, "0")):
            return [str(get(key)) for key in _STAMP]
    return None
