"""What `find` asks, and whether one item answers it."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stocktake.errors import InputError
from stocktake.inventory.kinds import PACKAGE, Item, Kind
from stocktake.inventory.versions import Range
from stocktake.inventory.versions.orders import order_of

SEARCHED_FIELDS = {
    "operating_system": ("name", "platform", "codename"),
    "kernel": ("name", "release"),
    "package": ("name", "source"),
    "service": ("name", "display_name"),
    "network_interface": ("name", "mac", "addresses"),
    "user": ("name", "uid", "groups"),
    "hardware": ("serial", "vendor", "model", "cpu_name"),
    "process": ("name", "path"),
}
VERSION_FIELDS = {"operating_system": "version", "kernel": "release", "package": "version"}
_MAX_NAME_LENGTH = 4096
_SOURCE_WITH_VERSION = re.compile(r"(.+) \((.+)\)")
_PYPI_SEPARATORS = str.maketrans("_.", "--")
_WORD = re.compile(r"[\w.]+")


class Verdict(NamedTuple):
    matched: str  # The field that matched the name.
    version: str  # The one that counts: the source's, if the source matched and gives one.
    comparable: bool  # If not, it may be in the range or outside it.


@dataclass(frozen=True)
class Question:
    name: str
    versions: Range | None = None
    kind: Kind = PACKAGE
    os: str | None = None
    manager: str | None = None
    seen_within: int | None = None  # Nanoseconds, by the broker's clock.
    retired: bool = False  # Whether retired assets count.

    def __post_init__(self) -> None:
        if not 0 < len(self.name) <= _MAX_NAME_LENGTH or not self.name.isprintable():
            raise InputError(f"a name is 1 to {_MAX_NAME_LENGTH:,} printable characters; * matches any name")
        if self.kind is PACKAGE and re.search(r"[<>=]\s*[0-9]", self.name):
            # Taken as a name it would find nothing, and so pass every host as safe.
            raise InputError("give the version range apart from the name, as in: openssl '<3.0.11'")
        if self.versions and self.kind.name not in VERSION_FIELDS:
            raise InputError(f"the kind {self.kind.name} has no version to compare with a range")
        if self.manager and self.kind is not PACKAGE:
            raise InputError("only packages have a manager")

    def judge(self, item: Item) -> Verdict | None:
        """Return None only if the item is certainly not what was asked for."""
        manager = item.get("manager", "")
        if self.manager and manager.lower() != self.manager.lower():
            return None
        for field in SEARCHED_FIELDS[self.kind.name]:
            value, version = item[field], item.get(VERSION_FIELDS.get(self.kind.name, ""), "")
            if field == "source" and (stated := _SOURCE_WITH_VERSION.fullmatch(value)):
                value, version = stated.groups()
            texts = [value] if isinstance(value, str) else list(value)
            if field == "addresses":
                texts += [address.partition("/")[0] for address in texts]
            if any(self._is_named(text, manager) for text in texts):
                inside = self.versions.contains(version, manager) if self.versions else True
                return None if inside is False else Verdict(field, version, comparable=bool(inside))
        return None

    def covers_system(self, description: str) -> bool:
        """Whether each word of `os` is in the description. `22` matches 22.04, and `2` does not."""
        words = _WORD.findall(description.lower())
        return all(
            any(f"{word}.".startswith(f"{wanted}.") for word in words)
            for wanted in _WORD.findall((self.os or "").lower())
        )

    def _is_named(self, text: str, manager: str) -> bool:
        if order_of(manager).name == "pypi":  # It takes "-", "_" and "." for one another.
            return bool(self._pypi_pattern.match(text.translate(_PYPI_SEPARATORS)))
        return bool(self._pattern.match(text))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return _glob(self.name)

    @cached_property
    def _pypi_pattern(self) -> re.Pattern[str]:
        return _glob(self.name.translate(_PYPI_SEPARATORS))


def _glob(name: str) -> re.Pattern[str]:
    """Only * is special."""
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", name.strip())), re.IGNORECASE)
