"""Version ranges, compared in each package manager's own order."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from stocktake.errors import InputError
from stocktake.inventory.versions.orders import DOTTED, Order, order_of

_MAX_RANGE_LENGTH = 512
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "!=": operator.ne,
}
_SPELLINGS = {"": "=", "==": "=", "<<": "<", ">>": ">"}
_BOUND = re.compile(r"([<>]=?|<<|>>|==?|!=|)((?:[vV]|go)?[0-9][0-9A-Za-z.+~^:!_-]*)")
_WILDCARD = re.compile(r"\.[xX](?:\.|$)")
_ADVICE = "write bounds with <, <=, >, >=, = or !=, joined by commas, such as '>=2.0,<2.17.1'"


@dataclass(frozen=True)
class Range:
    """Bounds that must all hold."""

    bounds: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > _MAX_RANGE_LENGTH:
            raise InputError(f"a version range is at most {_MAX_RANGE_LENGTH} characters")
        bounds = []
        for clause in re.sub(r"(?<=[<>=])\s+", "", text).replace(",", " ").split() or [""]:
            if not (match := _BOUND.fullmatch(clause)) or _WILDCARD.search(clause):
                raise InputError(f"cannot read {clause!r} in the version range; {_ADVICE}")
            bounds.append((_SPELLINGS.get(match[1], match[1]), match[2]))
        # As all bounds must hold, "1.0,2.0" would find nothing and so pass every host as safe.
        if len(bounds) > 1 and any(sign == "=" for sign, _ in bounds):
            raise InputError(f"an exact version cannot be joined with other bounds; {_ADVICE}")
        return cls(tuple(bounds))

    def __str__(self) -> str:
        return ",".join(sign + bound for sign, bound in self.bounds)

    def contains(self, version: str, manager: str) -> bool | None:
        """Return None if it cannot be told, which a caller must never treat as outside the range."""
        order = order_of(manager)
        answers = [_holds(order, version.strip(), sign, bound) for sign, bound in self.bounds]
        if False in answers:
            return False
        return None if None in answers else True


def sort_key(version: str, manager: str) -> tuple[Any, ...]:
    """Rise with the version. Unreadable ones come first, and those of one order stay together."""
    order = order_of(manager)
    key = _key(order, version.strip())
    return (order.name, False, version) if key is None else (order.name, True, key)


def _holds(order: Order, version: str, sign: str, bound: str) -> bool | None:
    # What the bound leaves out is not compared. Otherwise 1:3.0.7 would pass as safe from <3.0.11,
    # and 3.0.7-1 from <=3.0.7.
    for part in (order.epoch, order.revision):
        if part and not part.search(bound):
            version = part.sub("", version)
    installed, wanted = _key(order, version), _key(order, bound)
    if installed is not None and wanted is None and order is not DOTTED:
        return _holds(DOTTED, version, sign, bound)  # Another manager's bound: the numbers may settle it.
    if installed is None or wanted is None:
        return None
    if order is DOTTED and installed[0] == wanted[0] and installed[1] != wanted[1]:
        return None  # A suffix may mean before the release or after it.
    return _TESTS[sign](installed, wanted)


@lru_cache(maxsize=1 << 14)
def _key(order: Order, version: str) -> Any:
    try:
        return order.key(version)
    except ValueError:
        return None
