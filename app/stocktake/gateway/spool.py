"""Scans that the gateway has not acknowledged, kept on disk across restarts."""

import gzip
import logging
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from stocktake.durable import DRAFT_PREFIX
from stocktake.errors import InputError, RefusedError
from stocktake.gateway.files import write_files
from stocktake.inventory import wire
from stocktake.inventory.record import Reason, Record

_LATEST_FILE = "latest.json"

log = logging.getLogger(__name__)


class Latest(msgspec.Struct, frozen=True):
    """The last scan of a kind that was spooled. Unless it is forgotten, it was sent or will be."""

    digest: str
    collected_at: int


class Spool:
    """One gzipped file of JSON Lines for each scan, so that a scan is kept or dropped whole."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self.latest: dict[str, Latest] = {}

    def __enter__(self) -> Self:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = FileLock(self._directory / "lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self._directory}: another agent is running on this spool") from None
        for left_by_a_crash in self._directory.glob(f"{DRAFT_PREFIX}*"):
            left_by_a_crash.unlink()
        # Without it, every kind is sent once more.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            saved = (self._directory / _LATEST_FILE).read_bytes()
            self.latest = msgspec.json.decode(saved, type=dict[str, Latest])
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def waiting(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._directory.glob(f"{'[0-9]' * 20}-*.jsonl.gz"))

    def add(self, records: Sequence[Record], digest: str) -> None:
        kind, collected_at = records[0].kind, records[0].collected_at or 0
        content = gzip.compress(b"".join(wire.encode(record) + b"\n" for record in records))
        if len(content) > self._max_bytes:
            raise InputError(f"the {kind} scan is {len(content):,} bytes, more than the whole spool holds")
        self._make_room(len(content), kind)
        write_files(self._directory, {f"{collected_at:020}-{kind}.jsonl.gz": content})
        self._remember(kind, Latest(digest, collected_at))

    def read(self, scan: Path) -> list[Record]:
        """Raises `RefusedError` if the file is damaged."""
        try:
            content = gzip.decompress(scan.read_bytes())
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise RefusedError(Reason.UNDECODABLE, "", f"the file is damaged ({error})") from None
        return [wire.decode(line) for line in content.removesuffix(b"\n").split(b"\n")]

    def drop(self, scan: Path) -> None:
        """Give a scan up. If it was its kind's latest, the next one is sent even if nothing has changed."""
        collected_at, kind = _describe(scan)
        if (latest := self.latest.get(kind)) and latest.collected_at == collected_at:
            self._remember(kind, Latest("", collected_at))
        scan.unlink()

    def _make_room(self, size: int, kind: str) -> None:
        """Drop history before the present, and first that of the kind with the most.

        Otherwise the hourly process lists would push out the rare scan in which a package changed.
        """
        sizes = {scan: scan.stat().st_size for scan in self.waiting()}
        while size + sum(sizes.values()) > self._max_bytes:
            by_kind = defaultdict(list)
            for scan in sizes:
                by_kind[_describe(scan)[1]].append(scan)
            history = [scans if name == kind else scans[:-1] for name, scans in by_kind.items()]
            oldest = (max(history, key=lambda scans: sum(sizes[scan] for scan in scans)) or list(sizes))[0]
            log.warning("the spool is full, so %s is dropped", oldest.name)
            del sizes[oldest]
            self.drop(oldest)

    def _remember(self, kind: str, latest: Latest) -> None:
        self.latest[kind] = latest
        write_files(self._directory, {_LATEST_FILE: msgspec.json.encode(self.latest)})


def _describe(scan: Path) -> tuple[int, str]:
    collected_at, _, kind = scan.name.partition(".")[0].partition("-")
    return int(collected_at), kind
