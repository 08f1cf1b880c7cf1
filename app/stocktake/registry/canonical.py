"""Canonical JSON: keys in UTF-16 order, no whitespace, numbers as spelled, strings in one dialect.

The contract does not say how strings are escaped, so there are three dialects. All writing goes through
a draft: msgspec's output, whose strings follow RFC 8785, which a dialect then respells.
"""

import json
import re
from collections.abc import Iterator
from enum import StrEnum
from functools import cache, lru_cache
from typing import Any, NoReturn

import msgspec

from stocktake.resources import SCHEMAS

# The default dialect escapes these although they are printable ASCII (or DEL).
HTML_SENSITIVE = "&'+<>`\x7f"
# In a draft, this stands for the plus of an exponent, which no dialect escapes. JSON never has it bare.
_EXPONENT_PLUS = "\x01"

draft = msgspec.json.Encoder().encode  # Keeps the order of keys.
sorted_draft = msgspec.json.Encoder(order="sorted").encode


class Dialect(StrEnum):
    DEFAULT = "default"  # System.Text.Json's default encoder.
    RELAXED = "relaxed"  # Its UnsafeRelaxedJsonEscaping.
    PLAIN = "plain"  # RFC 8785.

    def respell(self, drafted: bytes) -> bytes:
        if self is Dialect.PLAIN:
            return drafted.replace(_EXPONENT_PLUS.encode(), b"+")
        if self is Dialect.DEFAULT and drafted.isascii() and b"\\" not in drafted:
            # Most Debian versions hold a plus, and a call for each would cost more than all the rest.
            for character in HTML_SENSITIVE + _EXPONENT_PLUS:
                if ord(character) in drafted:
                    drafted = drafted.replace(character.encode(), _escape(character, self).encode())
            return drafted
        respelled = _respelled_by(self).sub(lambda match: _escape(match[0], self), drafted.decode())
        return respelled.encode()


class AmbiguousObject(dict[str, Any]):
    """An object in which a key occurs twice."""


def write(value: Any) -> bytes:
    """Write a value of our own, which has ASCII keys and no floats, in the default dialect."""
    return Dialect.DEFAULT.respell(sorted_draft(value))


def read(text: str) -> Any:
    """Parse JSON so that `draft` writes it canonically: keys sorted, and numbers kept as `Raw` tokens."""
    return json.loads(
        text, object_pairs_hook=_object, parse_int=_number, parse_float=_number, parse_constant=_not_a_number
    )


def levels(container: dict[str, Any] | list[Any]) -> Iterator[list[Any]]:
    """Yield the objects and arrays at each depth, starting with `container` itself."""
    level: list[Any] = [container]
    while level:
        yield level
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        return AmbiguousObject(members)
    keys = sorted(members, key=None if "".join(members).isascii() else _utf16)
    return {key: members[key] for key in keys}


def _utf16(text: str) -> bytes:
    return text.encode("utf-16-be", "surrogatepass")


def _number(token: str) -> msgspec.Raw:
    return msgspec.Raw(token.replace("+", _EXPONENT_PLUS))


def _not_a_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


@cache
def _respelled_by(dialect: Dialect) -> re.Pattern[str]:
    """Match a character that the dialect escapes, or a whole escape of the draft's."""
    if dialect is Dialect.DEFAULT:
        escaped = HTML_SENSITIVE + "\x80-\U0010ffff"
    else:
        # What .NET leaves bare depends on its Unicode tables, so they are recorded, not derived from ours.
        ranges = json.loads((SCHEMAS / "relaxed-escapes.json").read_bytes())["ranges"]
        escaped = "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges if first >= 0x7F)
    # Starting with a single class lets `re` skip ahead quickly.
    return re.compile(rf"[\\{_EXPONENT_PLUS}{escaped}](?:(?<=\\)(?:u....|.))?")


@lru_cache(maxsize=1 << 12)
def _escape(found: str, dialect: Dialect) -> str:
    if found == _EXPONENT_PLUS:
        return "+"
    if len(found) == 1:
        return "\\u" + _utf16(found).hex(" ", 2).upper().replace(" ", "\\u")
    if found == '\\"' and dialect is Dialect.DEFAULT:
        return "\\u0022"
    return found[:2] + found[2:].upper()
