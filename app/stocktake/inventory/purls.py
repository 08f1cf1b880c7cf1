"""Package URLs to and from packages, spelled as `collect` spells them."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from stocktake.inventory.kinds import Item

SYSTEM_MANAGERS = frozenset({"dpkg", "rpm", "apk", "alpm"})  # Their namespace is only the distribution.
_MANAGERS = {"deb": "dpkg", "alpine": "apk"}
_TYPES = {"dpkg": "deb", "apt": "deb", "dnf": "rpm", "yum": "rpm"}
_TYPE = re.compile(r"[a-z][a-z0-9.-]*")
_SOURCE_RPM = re.compile(r"(.+)-[^-]+-[^-]+\.(?:no)?src\.rpm")
_DEBIAN_SOURCE = re.compile(r"(\S+) \((\S+)\)")


class Qualifiers(NamedTuple):
    architecture: str
    epoch: str
    source: str
    source_version: str
    distro: str
    tag: str


def read(purl: str, stated_version: str = "") -> Item | None:
    """Return the package that `purl` names, not yet tidied, or None if it is no purl.

    `stated_version` is the one written beside it, which fills in a missing version or epoch.
    """
    # By hand, since packageurl-python alone takes longer than parsing the JSON around it.
    path, _, query = purl.partition("#")[0].partition("?")
    if path[:4].lower() != "pkg:":
        return None
    purl_type, _, path = path[4:].lstrip("/").partition("/")
    name, _, version = path.rpartition("@")
    if not name or name[-1] == "/":  # No version, or the "@" starts an npm scope.
        name, version = path, ""
    if not name:
        return None
    if "%" in path:
        name, version = unquote(name), unquote(version)
    purl_type = purl_type.lower()
    manager = _MANAGERS.get(purl_type, purl_type)
    version = version or stated_version
    architecture, epoch, source, source_version, _, _ = _qualifiers(query)
    if manager in SYSTEM_MANAGERS:
        name = name.rpartition("/")[2]
        if ":" not in version:
            epoch = epoch or stated_version.rpartition(":")[0]
            version = with_epoch(epoch, version)
        elif manager == "rpm":
            version = version.removeprefix("0:")
        if source and manager == "dpkg":
            source = debian_source(name, version, source, source_version)
    elif manager == "maven" and "/" in name:
        # Advisories name the artifact with its group or without, and `find` matches either field.
        group, _, source = name.rpartition("/")
        name = f"{group}:{source}"
    else:
        source = ""
    return {
        "name": name,
        "version": version,
        "architecture": architecture,
        "manager": manager,
        "source": source,
    }


def qualifiers(purl: str) -> Qualifiers:
    return _qualifiers(purl.partition("#")[0].partition("?")[2])


def with_epoch(epoch: str, version: str) -> str:
    return f"{epoch}:{version}" if version and epoch.isdecimal() and epoch != "0" else version


def debian_source(name: str, version: str, source: str, source_version: str) -> str:
    """As in dpkg's own Source field, which leaves out what is the same as the package's."""
    if source_version and source_version != version:
        return f"{source} ({source_version})"
    return "" if source == name else source


def write(package: Item, distribution: str = "", release: str = "") -> str:
    """Return the purl of a package. The distribution is an os-release ID, and the release its version."""
    manager = package.get("manager", "").lower()
    purl_type = _TYPES.get(manager, manager) if _TYPE.fullmatch(manager) else "generic"
    name, version = package["name"], package.get("version", "")
    qualifiers = {"arch": package.get("architecture", "")}
    segments = [name]
    if _MANAGERS.get(purl_type, purl_type) in SYSTEM_MANAGERS:
        segments = [distribution.lower() or "unknown", name]
        qualifiers["distro"] = "-".join(filter(None, (distribution, release))) if distribution else ""
        qualifiers["upstream"] = _DEBIAN_SOURCE.sub(r"\1@\2", package.get("source", ""))
        epoch, _, rest = version.partition(":")
        if purl_type == "rpm" and rest and epoch.isdecimal():
            qualifiers["epoch"], version = epoch, rest
    elif purl_type == "maven":
        segments = name.split(":", 1)
    elif purl_type == "pypi":
        segments = [name.lower().replace("_", "-")]
    elif purl_type != "generic":
        segments = name.split("/")
    path = "/".join(_encode(segment) for segment in segments if segment) or _encode(name)
    query = "&".join(f"{key}={_encode(value)}" for key, value in sorted(qualifiers.items()) if value)
    return f"pkg:{purl_type}/{path}{'@' * bool(version)}{_encode(version)}{'?' * bool(query)}{query}"


def _encode(text: str) -> str:
    return quote(text, safe=":")


@lru_cache(maxsize=1 << 12)  # Most packages of a document share theirs.
def _qualifiers(query: str) -> Qualifiers:
    found = {}
    for pair in query.split("&"):
        key, _, value = pair.partition("=")
        found[key.lower()] = unquote(value) if "%" in value else value  # A "+" is no space here.
    get = found.get
    # Syft writes "upstream", and OSV-Scanner the other three.
    upstream = get("upstream") or get("source") or get("sourcerpm") or get("origin") or ""
    source, _, source_version = upstream.partition("@")
    if source.endswith(".rpm") and (source_rpm := _SOURCE_RPM.fullmatch(source)):
        source = source_rpm[1]
    return Qualifiers(
        get("arch", ""),
        get("epoch", ""),
        source,
        source_version or get("sourceversion", ""),
        get("distro", ""),
        get("tag", ""),
    )
