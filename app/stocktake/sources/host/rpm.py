"""rpm's database. It is read from a copy, since both SQLite and rpm write beside what they open."""

import shutil
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from stocktake.errors import InputError
from stocktake.sources.host.reading import Reading, damaged_entries, run_program
from stocktake.sources.host.root import Root
from stocktake.sources.host.spelling import RPM_KEY, rpm_source, rpm_version, whole_number
from stocktake.times import SECOND

MAX_DATABASE_BYTES = 4 << 30
_DIRECTORIES = ("/usr/lib/sysimage/rpm", "/var/lib/rpm", "/usr/share/rpm")
_SQLITE = "rpmdb.sqlite"
_FILES = (_SQLITE, "Packages.db", "Packages")  # Newest form first: a migration can leave the old one behind.
_TAGS = {
    1000: "NAME",
    1001: "VERSION",
    1002: "RELEASE",
    1003: "EPOCH",
    1008: "INSTALLTIME",
    1009: "SIZE",
    1011: "VENDOR",
    1022: "ARCH",
    1044: "SOURCERPM",
    5009: "LONGSIZE",
}
_NUMBER_FORMATS = {4: ">I", 5: ">Q"}  # By a header entry's type. The other tags above hold text.
_COPY_ATTEMPTS = 5

Header = dict[str, str]


def read_rpm(root: Root, reading: Reading) -> None:
    paths = [f"{directory}/{name}" for name in _FILES for directory in _DIRECTORIES]
    present = list(filter(root.has, paths))
    if not present:
        return
    path = next((path for path in present if (status := root.stat(path)) and status.st_size), present[0])
    with TemporaryDirectory(prefix="stocktake-rpm-") as directory:
        copy = Path(directory, Path(path).name)
        _copy_at_rest(root, path, copy)
        for header in _query_sqlite(copy, path) if copy.name == _SQLITE else _query_program(copy, path):
            if header.get("NAME") != RPM_KEY:
                _add(header, reading)


def _add(header: Header, reading: Reading) -> None:
    epoch = whole_number(header.get("EPOCH", ""))
    reading.add(
        name=header.get("NAME"),
        version=rpm_version(epoch, header.get("VERSION", ""), header.get("RELEASE", "")),
        architecture=header.get("ARCH"),
        manager="rpm",
        source=rpm_source(header.get("SOURCERPM", "")),
        vendor=header.get("VENDOR"),
        size_bytes=whole_number(header.get("LONGSIZE") or header.get("SIZE", "")),
        installed_at=whole_number(header.get("INSTALLTIME", "")) * SECOND,
    )


def _copy_at_rest(root: Root, path: str, copy: Path) -> None:
    """Copy the database with its write-ahead log or journal, again if a transaction ran meanwhile."""
    real = root.resolve(path)
    suffixes = ("", "-wal", "-journal")

    def versions() -> dict[str, tuple[int, int]]:
        found = {suffix: root.stat(real + suffix) for suffix in suffixes}
        return {suffix: (status.st_size, status.st_mtime_ns) for suffix, status in found.items() if status}

    for _ in range(_COPY_ATTEMPTS):
        before = versions()
        if any(size > MAX_DATABASE_BYTES for size, _ in before.values()):
            raise InputError(f"cannot read {path}: it is larger than {MAX_DATABASE_BYTES >> 30} GiB")
        for suffix in suffixes:
            target = Path(f"{copy}{suffix}")
            target.unlink(missing_ok=True)
            if not suffix or suffix in before:
                with root.open(real + suffix) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
        if versions() == before:
            return
    raise InputError(f"cannot read {path}: rpm is changing it")


def _query_sqlite(copy: Path, path: str) -> Iterator[Header]:
    damaged = 0
    try:
        with closing(sqlite3.connect(copy)) as database:
            # A view of that name could run for ever.
            if not database.execute(
                "SELECT 1 FROM sqlite_master WHERE name = 'Packages' AND type = 'table'"
            ).fetchone():
                raise InputError(f"{path} is damaged: it has no table of packages")
            for (blob,) in database.execute("SELECT blob FROM Packages ORDER BY hnum"):
                try:
                    yield _parse_header(blob)
                except (struct.error, ValueError, TypeError):
                    damaged += 1
    except sqlite3.Error as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if damaged:
        raise damaged_entries(path, damaged)


def _parse_header(blob: bytes) -> Header:
    """Two counts, an index of (tag, type, offset, count), and then the values."""
    entries, size = struct.unpack_from(">II", blob)
    values = 8 + 16 * entries
    header = {}
    for tag, form, offset, _ in struct.iter_unpack(">IIII", blob[8:values]):
        if name := _TAGS.get(tag):
            start = values + offset
            if form in _NUMBER_FORMATS:
                header[name] = str(struct.unpack_from(_NUMBER_FORMATS[form], blob, start)[0])
            else:
                header[name] = blob[start : blob.index(b"\0", start)].decode(errors="replace")
    if len(blob) < values + size or "NAME" not in header:
        raise ValueError("the header is cut short")
    return header


def _query_program(copy: Path, path: str) -> Iterator[Header]:
    if not shutil.which("rpm"):
        raise InputError(f"cannot read {path}: this form of database needs the rpm program")
    query = "\x1f".join(f"%|{name}?{{%{{{name}}}}}|" for name in _TAGS.values()) + "\x1e"
    try:
        output = run_program("rpm", "--dbpath", str(copy.parent), "--query", "--all", "--queryformat", query)
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not output:
        # An rpm built without this form makes an empty database of its own, and reports that.
        raise InputError(f"cannot read {path}: the rpm program found no packages in it")
    for row in output.split("\x1e")[:-1]:
        yield dict(zip(_TAGS.values(), row.split("\x1f"), strict=False))
