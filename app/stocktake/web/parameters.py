"""What an address may say. Each parameter both reads its value and describes itself for OpenAPI."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stocktake.errors import InputError
from stocktake.inventory.kinds import KINDS
from stocktake.times import parse_moment, parse_span


@dataclass(frozen=True)
class Parameter:
    name: str
    description: str
    read: Callable[[str], Any] = str  # Raises `ValueError`.
    schema: Mapping[str, Any] = field(default_factory=lambda: {"type": "string"})
    default: str = ""


def read_all(parameters: Sequence[Parameter], given: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """An empty value is an absent one, as forms send it. A typo is refused, or it would widen the answer."""
    texts, known = dict(given), [parameter.name for parameter in parameters]
    if unknown := texts.keys() - known:
        raise InputError(f"there is no parameter {min(unknown)}; there are {', '.join(known)}")
    if len(texts) < len(given):
        raise InputError("a parameter may be given only once")
    values = {}
    for parameter in parameters:
        text = texts.get(parameter.name) or parameter.default
        try:
            if "\0" in text:
                raise ValueError("may not hold a NUL character")
            if parameter.read is not str:  # A tenant's name may end in a space.
                text = text.strip() or parameter.default
            values[parameter.name] = parameter.read(text) if text else None
        except (ValueError, InputError) as error:
            raise InputError(f"{parameter.name}: {error}") from None
    return values


def choice(name: str, description: str, choices: Sequence[str], default: str = "") -> Parameter:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text

    return Parameter(name, description, read, {"type": "string", "enum": list(choices)}, default)


def flag(name: str, description: str) -> Parameter:
    word = choice(name, description, ("true", "false")).read
    return Parameter(name, description, lambda text: word(text) == "true", {"type": "boolean"}, "false")


def number(name: str, description: str, most: int, default: int) -> Parameter:
    def read(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most):
            raise ValueError(f"must be from 1 to {most}")
        return int(text)

    return Parameter(
        name, description, read, {"type": "integer", "minimum": 1, "maximum": most}, str(default)
    )


def moment(name: str, description: str, default: str = "") -> Parameter:
    forms = "an RFC 3339 time, a date, now, or a span before now such as 7d"
    return Parameter(name, f"{description} Write {forms}.", parse_moment, default=default)


def kind(description: str, default: str = "") -> Parameter:
    return choice("kind", description, list(KINDS), default)


TENANT = Parameter("tenant", "Only this one of the token's tenants.")
RETIRED = flag("retired", "Include retired assets.")
SEEN_WITHIN = Parameter("seen_within", "Only assets heard from within a span such as 7d.", parse_span)
