"""Packages of every manager whose database is there."""

import re

from stocktake.sources.host.dpkg import read_dpkg
from stocktake.sources.host.reading import Reading, damaged_entries
from stocktake.sources.host.root import Root
from stocktake.sources.host.rpm import read_rpm
from stocktake.sources.host.spelling import portage_package, whole_number
from stocktake.times import SECOND

_APK_DATABASES = ("/lib/apk/db/installed", "/usr/lib/apk/db/installed")
_APK_FIELD = re.compile(r"^([PVAIom]):(.*)", re.MULTILINE)
_PACMAN_DATABASES = ("/var/lib/pacman/local", "/usr/lib/sysimage/pacman/local")
_PACMAN_FIELD = re.compile(r"^%([A-Z]+)%\n(.+)", re.MULTILINE)
_PORTAGE = "/var/db/pkg"
_PORTAGE_ENTRY = re.compile(r"(\w.*)-([0-9][0-9a-z._]*(?:-r[0-9]+)?)")
_SNAP_DIRECTORIES = ("/snap", "/var/lib/snapd/snap")
_SNAP_VERSION = re.compile(r"""^version:[ \t]*['"]?([^\s'"]+)""", re.MULTILINE)
_FLATPAK = "/var/lib/flatpak"
_FLATPAK_VERSION = re.compile(r"""<release\s[^<>]*?\bversion=['"]([^'"<>]+)""")  # The newest comes first.
# Systems whose own packages no reader here can list. A snapshot of the rest would deny that they have any.
_UNREAD = {
    "/var/db/xbps": "xbps",
    "/usr/lib/opkg/status": "opkg",
    "/var/lib/opkg/status": "opkg",
    "/var/lib/pkgtools/packages": "pkgtools",
    "/var/lib/eopkg/package": "eopkg",
    "/etc/NIXOS": "Nix",
}


def read_packages(root: Root, reading: Reading) -> None:
    for read in (read_dpkg, read_rpm, _read_apk, _read_pacman, _read_portage, _read_snaps, _read_flatpaks):
        with reading.attempt():
            read(root, reading)
    for path, manager in _UNREAD.items():
        with reading.attempt():
            if root.is_file(path) or root.names(path):
                reading.problems.append(
                    f"cannot list the packages of {manager} ({path}); convert an SBOM instead"
                )


def _read_apk(root: Root, reading: Reading) -> None:
    if not (path := next(filter(root.has, _APK_DATABASES), None)):
        return
    entries = [dict(_APK_FIELD.findall(text)) for text in root.paragraphs(path)]
    for entry in entries:
        if entry.get("P") and entry.get("V"):
            reading.add(
                name=entry["P"].strip(),
                version=entry["V"].strip(),
                architecture=entry.get("A", "").strip(),
                manager="apk",
                source=entry.get("o", "").strip(),
                vendor=entry.get("m"),
                size_bytes=whole_number(entry.get("I", "")),
            )
    if damaged := sum(not entry.get("P") for entry in entries):
        raise damaged_entries(path, damaged)


def _read_pacman(root: Root, reading: Reading) -> None:
    if not (database := next(filter(root.names, _PACMAN_DATABASES), None)):
        return
    for path in (f"{database}/{name}/desc" for name in root.names(database) if name != "ALPM_DB_VERSION"):
        with reading.attempt():
            get = dict(_PACMAN_FIELD.findall(root.text(path))).get
            if not get("NAME"):
                raise damaged_entries(path, 1)
            reading.add(
                name=get("NAME"),
                version=get("VERSION"),
                architecture=get("ARCH"),
                manager="alpm",
                source=get("BASE"),
                vendor=get("PACKAGER"),
                size_bytes=whole_number(get("SIZE", "")),
                installed_at=whole_number(get("INSTALLDATE", "")) * SECOND,
            )


def _read_portage(root: Root, reading: Reading) -> None:
    for category in root.names(_PORTAGE):
        for entry in root.names(f"{_PORTAGE}/{category}"):
            if found := _PORTAGE_ENTRY.fullmatch(entry):
                reading.add(**portage_package(f"{category}/{found[1]}", found[2]))


def _read_snaps(root: Root, reading: Reading) -> None:
    """A snap's version is inside its image, which only a running machine has mounted."""
    currents = {name: f"{place}/{name}/current" for place in _SNAP_DIRECTORIES for name in root.names(place)}
    for name, current in currents.items():
        if root.has(current):
            version = _SNAP_VERSION.search(root.hint(f"{current}/meta/snap.yaml"))
            # firefox_beta is a second instance of firefox.
            reading.add(name=name.partition("_")[0], version=version and version[1], manager="snap")


def _read_flatpaks(root: Root, reading: Reading) -> None:
    deployed = (
        (name, architecture, branch, f"{place}/{name}/{architecture}/{branch}/active")
        for place in (f"{_FLATPAK}/app", f"{_FLATPAK}/runtime")
        for name in root.names(place)
        for architecture in root.names(f"{place}/{name}")
        if architecture != "current"
        for branch in root.names(f"{place}/{name}/{architecture}")
    )
    for name, architecture, branch, active in deployed:
        if root.has(active):
            files = (f"metainfo/{name}.metainfo", f"metainfo/{name}.appdata", f"appdata/{name}.appdata")
            version = _FLATPAK_VERSION.search(
                "".join(root.hint(f"{active}/files/share/{each}.xml") for each in files)
            )
            # Runtimes stand side by side, and their branch is often all that tells them apart.
            stated = version[1] if version else branch
            reading.add(name=name, version=stated, architecture=architecture, manager="flatpak")
