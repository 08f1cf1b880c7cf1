"""Read the bundles that a command was given, verify them and put them in chain order."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from stocktake.cli.output import say
from stocktake.errors import InputError, RefusedError
from stocktake.registry.contract import MAX_FILE_BYTES, VerifiedBundle
from stocktake.registry.ordering import Links, chain_order, links_of, vouched_for
from stocktake.registry.refusals import BundleRefusedError, Reason
from stocktake.registry.verify import require_size, verify

_STANDARD_INPUT = "-"
_KEPT_BYTES = 256 << 20  # Past this, files are read again in their turn, so a folder need not fit in memory.


@dataclass(frozen=True)
class BundleFile:
    path: str
    links: Links
    summary: dict[str, Any]
    kept: tuple[bytes, VerifiedBundle] | None

    def load(self) -> tuple[bytes, VerifiedBundle]:
        if self.kept:
            return self.kept
        bundle = verify(data := read_bytes(self.path))
        if bundle.envelope.bundle_hash != self.links.bundle_hash:
            raise BundleRefusedError(Reason.UNEXPECTED_BUNDLE, "bundle_hash", "changed since it was checked")
        return data, bundle


class BundleFiles:
    """Iterates over the files that passed. Each of the others is named as it is refused."""

    def __init__(
        self, paths: Sequence[str], tenant: str | None, expect: Sequence[str], max_bytes: int = MAX_FILE_BYTES
    ) -> None:
        self.refused = 0
        self._room = _KEPT_BYTES
        files = []
        for path in _expand(paths):
            try:
                files.append(self._check(path, tenant, max_bytes))
            except RefusedError as error:
                self.refuse(path, error)
        self._files = [files[index] for index in chain_order([file.links for file in files])]
        if expect:
            self._require_vouched_for(expect)

    def __iter__(self) -> Iterator[BundleFile]:
        return iter(self._files)

    def refuse(self, path: str, why: object) -> None:
        say(f"{path}: refused: {why}")
        self.refused += 1

    def exit_if_refused(self) -> None:
        if self.refused:
            sys.exit(1)

    def _check(self, path: str, tenant: str | None, max_bytes: int) -> BundleFile:
        bundle = verify(data := read_bytes(path, max_bytes))
        envelope = bundle.envelope
        if tenant not in (None, envelope.tenant_id):
            raise BundleRefusedError(
                Reason.UNEXPECTED_TENANT, "tenant_id", "is not the one given by --tenant"
            )
        summary = {
            "file": path,
            "tenant_id": envelope.tenant_id,
            "producer_id": envelope.producer_id,
            "bundle_id": envelope.bundle_id,
            "bundle_hash": envelope.bundle_hash,
            "previous_bundle_hash": envelope.previous_bundle_hash,
            "event_count": envelope.event_count,
            "dialect": bundle.dialect.value,
        }
        is_first = self._room == _KEPT_BYTES
        self._room -= len(data)
        keep = is_first or self._room >= 0 or path == _STANDARD_INPUT or not Path(path).is_file()
        return BundleFile(path, links_of(envelope), summary, (data, bundle) if keep else None)

    def _require_vouched_for(self, expect: Sequence[str]) -> None:
        """A file that was swapped or dropped puts the whole delivery in doubt, so it is all or nothing."""
        covered = vouched_for((file.links for file in self._files), expect)
        for file in self._files:
            if file.links.bundle_hash not in covered:
                rule = "does not chain to the hash given by --expect"
                self.refuse(file.path, BundleRefusedError(Reason.UNEXPECTED_BUNDLE, "bundle_hash", rule))
        if absent := [bundle_hash for bundle_hash in expect if bundle_hash not in covered]:
            raise InputError(f"no valid file has the expected hash {absent[0]}, so none was used")
        if self.refused:
            raise InputError("--expect takes all of the files or none, so none was used")


def read_bytes(path: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    if path == _STANDARD_INPUT:
        return _read_limited(sys.stdin.buffer, max_bytes)
    with Path(path).open("rb") as file:
        return _read_limited(file, max_bytes)


def _read_limited(file: BinaryIO, max_bytes: int) -> bytes:
    size = os.fstat(file.fileno()).st_size
    require_size(size, max_bytes)
    data = file.read() if size else file.read(max_bytes + 1)  # A pipe has no size.
    require_size(len(data), max_bytes)
    return data


def _expand(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        if path == _STANDARD_INPUT or not Path(path).is_dir():
            yield path
            continue
        # Hidden files are left out: macOS puts a `._NAME.json` beside each file on a removable drive.
        found = [each for each in Path(path).iterdir() if each.suffix.lower() == ".json"]
        if not (visible := sorted(str(each) for each in found if each.is_file() and each.name[0] != ".")):
            raise InputError(f"{path} holds no .json files")
        yield from visible
