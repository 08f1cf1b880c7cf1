"""dpkg's database."""

from collections.abc import Iterator
from contextlib import suppress

from debian.deb822 import Deb822

from stocktake.sources.host.reading import Reading, damaged_entries
from stocktake.sources.host.root import Root
from stocktake.sources.host.spelling import is_dpkg_present, whole_number

_DPKG = "/var/lib/dpkg"
_FIELDS = ["Package", "Status", "Version", "Architecture", "Source", "Maintainer", "Installed-Size"]
_UNFINISHED = ("half-installed", "unpacked")


def read_dpkg(root: Root, reading: Reading) -> None:
    # Distroless images keep a file for each package. Changes that dpkg has yet to merge come last.
    loose = [f"{_DPKG}/status.d/{name}" for name in root.names(f"{_DPKG}/status.d")]
    paths = [path for path in loose if not path.endswith(".md5sums")]
    if root.has(f"{_DPKG}/status") or (not paths and root.names(f"{_DPKG}/info")):
        paths.append(f"{_DPKG}/status")
    paths += [f"{_DPKG}/updates/{name}" for name in root.names(f"{_DPKG}/updates") if name.isdigit()]

    latest: dict[tuple[str, str], Deb822] = {}
    for path in paths:
        with reading.attempt():
            for stanza in _stanzas(root, path):
                if "/status.d/" in path:
                    stanza.setdefault("Status", "installed")
                latest[stanza["Package"], stanza.get("Architecture", "")] = stanza
    for (name, architecture), stanza in latest.items():
        status, unpacked_at = stanza.get("Status", ""), _unpacked_at(root, name, architecture)
        # Where there is no list of an unfinished package's files, dpkg takes it to have none.
        if is_dpkg_present(status) and (unpacked_at is not None or not status.endswith(_UNFINISHED)):
            reading.add(
                name=name,
                version=stanza.get("Version"),
                architecture=architecture,
                manager="dpkg",
                source=stanza.get("Source"),
                vendor=stanza.get("Maintainer"),
                size_bytes=whole_number(stanza.get("Installed-Size", "")) * 1024,
                installed_at=unpacked_at,
            )


def _stanzas(root: Root, path: str) -> Iterator[Deb822]:
    # Split here, because `Deb822.iter_paragraphs` silently stops at the first damaged stanza.
    damaged = 0
    for text in root.paragraphs(path):
        stanza = Deb822([line for line in text.split("\n") if not line[:1].isspace()], fields=_FIELDS)
        if stanza.get("Package"):
            yield stanza
        else:
            damaged += 1
    if damaged:
        raise damaged_entries(path, damaged)


def _unpacked_at(root: Root, name: str, architecture: str) -> int | None:
    """dpkg records no time, but writes a package's list of files when it unpacks it."""
    with suppress(OSError, ValueError):
        for stem in (f"{name}:{architecture}", name):
            if status := root.stat(f"{_DPKG}/info/{stem}.list"):
                return int(status.st_mtime) * 10**9
    return None
