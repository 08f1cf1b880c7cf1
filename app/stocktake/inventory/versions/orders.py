"""Each package manager's order, as a function from a version to a key.

A function raises `ValueError` for text that is no version in its order. Libraries load on first use.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cmp_to_key
from typing import Any

_RPM = re.compile(r"(?:([0-9]+):)?([^-:]+)(?:-([^:]+))?")
_APK = re.compile(
    r"([0-9]+)((?:\.[0-9]+)*)(?:([a-z])([0-9]*))?((?:_[a-z]+[0-9]*)*)(?:~([0-9a-f]+))?(?:-r([0-9]+))?"
)
_APK_SUFFIX = re.compile(r"_([a-z]+)([0-9]*)")
# What may come next in an apk version, from lowest to highest. The first four come before a release.
_APK_RANKS = (
    *("alpha", "beta", "pre", "rc", "END", "REVISION", "COMMIT"),
    *("cvs", "svn", "git", "hg", "p", "LETTER", "PADDED", "NUMBER"),
)
_DOTTED = re.compile(r"(?:([0-9]+):)?[vV]?([0-9]+(?:\.[0-9]+)*)(.*)")
_SEMVER_PREFIX = re.compile(r"^(?:v|go)")


@dataclass(frozen=True)
class Order:
    name: str
    key: Callable[[str], Any]
    epoch: re.Pattern[str] | None = None
    revision: re.Pattern[str] | None = None  # The packager's part, after the upstream version.


def _match(pattern: re.Pattern[str], version: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(version)):
        raise ValueError(version)
    return match.groups("")


def _require_number(version: str) -> str:
    """Some libraries find a place for any text, even "unknown"."""
    if not version[:1].isdecimal():
        raise ValueError(version)
    return version


def _dpkg(version: str) -> Any:
    from univers.debian import Version, compare_versions

    return cmp_to_key(compare_versions)(Version.from_string(_require_number(version)))  # type: ignore[no-untyped-call]


def _rpm(version: str) -> Any:
    from univers.rpm import vercmp

    epoch, upstream, release = _match(_RPM, version)
    if not (version.isascii() and any(map(str.isdecimal, upstream))):
        raise ValueError(version)
    segments = cmp_to_key(vercmp)
    return int(epoch or 0), segments(upstream), segments(release)


def _apk(version: str) -> Any:
    """Our own, since univers refuses released versions such as sudo's 1.9.5p2-r1."""
    first, numbers, letter, letter_number, suffixes, commit, revision = _match(_APK, version)
    parts: list[tuple[Any, ...]] = [("NUMBER", int(first))]
    for number in numbers.split(".")[1:]:
        # A leading zero makes it a fraction: 1.02 is below 1.1.
        parts.append(("PADDED", number) if number.startswith("0") else ("NUMBER", int(number)))
    if letter:
        parts.append(("LETTER", letter, int(letter_number or -1)))
    parts += [(suffix, int(number or -1)) for suffix, number in _APK_SUFFIX.findall(suffixes)]
    if commit:
        parts.append(("COMMIT", commit))
    if revision:
        parts.append(("REVISION", int(revision)))
    return tuple((_APK_RANKS.index(rank), *rest) for rank, *rest in [*parts, ("END",)])


def _alpm(version: str) -> Any:
    from univers.arch import vercmp

    return cmp_to_key(vercmp)(_require_number(_require_no_hash(version)))


def _portage(version: str) -> Any:
    from univers.gentoo import is_valid, vercmp

    if not is_valid(version):  # type: ignore[no-untyped-call]
        raise ValueError(version)
    return cmp_to_key(vercmp)(version)


def _pypi(version: str) -> Any:
    from packaging.version import Version

    return Version(version)


def _semver(version: str) -> Any:
    from semver import Version

    return Version.parse(_SEMVER_PREFIX.sub("", version), optional_minor_and_patch=True)


def _maven(version: str) -> Any:
    from univers.maven import Version

    return Version(_require_number(_require_no_hash(version)))  # type: ignore[no-untyped-call]


def _gem(version: str) -> Any:
    from univers.gem import GemVersion

    return GemVersion(_require_number(version))  # type: ignore[no-untyped-call]


def _require_no_hash(version: str) -> str:
    """The digits that a commit's hash happens to start with say nothing about its age."""
    if re.fullmatch(r"(?=.*[a-f])[0-9a-f]{7,40}", version):
        raise ValueError(version)
    return version


def _dotted(version: str) -> Any:
    """The numbers, and then whatever follows them, whose meaning nobody has told us."""
    epoch, dotted, rest = _match(_DOTTED, _require_no_hash(version))
    numbers = [int(number) for number in dotted.split(".")]
    while numbers and not numbers[-1]:
        numbers.pop()
    return (int(epoch or 0), *numbers), rest


_EPOCH = re.compile(r"^[0-9]+:")
_REVISION = re.compile(r"-[^-]*$")
_R_REVISION = re.compile(r"-r[0-9]+$")
DOTTED = Order("dotted", _dotted, _EPOCH)
_MANAGERS = {
    Order("dpkg", _dpkg, _EPOCH, _REVISION): ("dpkg", "apt", "deb"),
    Order("rpm", _rpm, _EPOCH, _REVISION): ("rpm", "dnf", "yum", "zypper", "tdnf"),
    Order("apk", _apk, revision=_R_REVISION): ("apk", "alpine"),
    Order("alpm", _alpm, _EPOCH, _REVISION): ("alpm", "pacman"),
    Order("portage", _portage, revision=_R_REVISION): ("portage", "ebuild"),
    Order("pypi", _pypi, re.compile(r"^[0-9]+!"), re.compile(r"\+.*")): ("pypi", "pip", "python"),
    Order("semver", _semver): ("npm", "cargo", "golang", "go", "hex", "pub", "swift", "semver"),
    Order("maven", _maven): ("maven", "gradle"),
    Order("gem", _gem): ("gem", "rubygems"),
}
_ORDERS = {manager: order for order, managers in _MANAGERS.items() for manager in managers}


def order_of(manager: str) -> Order:
    return _ORDERS.get(manager.lower(), DOTTED)
