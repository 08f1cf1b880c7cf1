"""Keep a host's text as text, in a terminal and in a spreadsheet."""

import re
from typing import Any

# Controls, line breaks, the marks that reorder text, and what is left of undecodable file names.
_DRIVES_A_TERMINAL = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@]")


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


def csv_cell(value: Any) -> str:
    text = cell(value)
    return f"'{text}" if _STARTS_A_FORMULA.match(text) and not isinstance(value, int | float) else text
