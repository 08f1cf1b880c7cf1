"""Packages of every manager whose database is there."""

import re
from collections.abc import Iterator
from contextlib import suppress

from debian.deb822 import Deb822

from stocktake.errors import InputError
from stocktake.sources.host.reading import Reading
from stocktake.sources.host.root import Root
from stocktake.sources.host.rpm import read_rpm
from stocktake.sources.host.spelling import is_dpkg_installed, whole_number

_DPKG = "/var/lib/dpkg"
_DPKG_FIELDS = ["Package", "Status", "Version", "Architecture", "Source", "Maintainer", "Installed-Size"]
_APK_DATABASES = ("/lib/apk/db/installed", "/usr/lib/apk/db/installed")
_APK_FIELD = re.compile(r"^([PVAIom]):(.*)", re.MULTILINE)


def read_packages(root: Root, reading: Reading) -> None:
    for read in (_read_dpkg, read_rpm, _read_apk):
        with reading.attempt():
            read(root, reading)


def _read_dpkg(root: Root, reading: Reading) -> None:
    # Distroless images keep a file for each package. Changes that dpkg has yet to merge come last.
    loose = [f"{_DPKG}/status.d/{name}" for name in root.names(f"{_DPKG}/status.d")]
    paths = [path for path in loose if not path.endswith(".md5sums")]
    if root.has(f"{_DPKG}/status") or (not paths and root.names(f"{_DPKG}/info")):
        paths.append(f"{_DPKG}/status")
    paths += [f"{_DPKG}/updates/{name}" for name in root.names(f"{_DPKG}/updates") if name.isdigit()]

    latest: dict[tuple[str, str], Deb822] = {}
    for path in paths:
        with reading.attempt():
            for stanza in _dpkg_stanzas(root, path):
                if "/status.d/" in path:
                    stanza.setdefault("Status", "installed")
                latest[stanza["Package"], stanza.get("Architecture", "")] = stanza
    for (name, architecture), stanza in latest.items():
        if is_dpkg_installed(stanza.get("Status", "")):
            reading.add(
                name=name,
                version=stanza.get("Version"),
                architecture=architecture,
                manager="dpkg",
                source=stanza.get("Source"),
                vendor=stanza.get("Maintainer"),
                size_bytes=whole_number(stanza.get("Installed-Size", "")) * 1024,
                installed_at=_dpkg_install_time(root, name, architecture),
            )


def _dpkg_stanzas(root: Root, path: str) -> Iterator[Deb822]:
    # Split here, because `Deb822.iter_paragraphs` silently stops at the first damaged stanza.
    damaged = 0
    for text in _paragraphs(root.text(path)):
        stanza = Deb822([line for line in text.split("\n") if not line[:1].isspace()], fields=_DPKG_FIELDS)
        if stanza.get("Package"):
            yield stanza
        else:
            damaged += 1
    if damaged:
        raise InputError(f"{path} is damaged: it has entries that name no package ({damaged:,})")


def _dpkg_install_time(root: Root, name: str, architecture: str) -> int | None:
    """dpkg records no time, but writes a package's list of files when it unpacks it."""
    with suppress(OSError, ValueError):
        for stem in (f"{name}:{architecture}", name):
            if status := root.stat(f"{_DPKG}/info/{stem}.list"):
                return int(status.st_mtime) * 10**9
    return None


def _read_apk(root: Root, reading: Reading) -> None:
    if not (path := next(filter(root.has, _APK_DATABASES), None)):
        return
    entries = [dict(_APK_FIELD.findall(text)) for text in _paragraphs(root.text(path))]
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
        raise InputError(f"{path} is damaged: it has entries that name no package ({damaged:,})")


def _paragraphs(text: str) -> list[str]:
    return [
        paragraph for paragraph in re.split(r"\n\n+|\n[ \t]+\n(?=Package:|[CP]:)", text) if paragraph.strip()
    ]
