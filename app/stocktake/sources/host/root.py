"""A file tree read as if it were `/`, so that no link in it leads to the reading machine's files."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

MAX_TEXT_BYTES = 256 << 20
_MAX_LINKS = 40
_ABSENT = (FileNotFoundError, NotADirectoryError)


@dataclass(frozen=True)
class Root:
    """Every path is as the tree's own system would write it, in errors too."""

    directory: Path
    is_live: bool = False

    def resolve(self, path: str, *, follow_last: bool = True) -> str:
        """Follow links as the kernel would after `chroot`. What is missing is left for the caller to meet."""
        done: list[str] = []
        pending = path.split("/")[::-1]
        links = 0
        while pending:
            part = pending.pop()
            if part == "..":
                del done[-1:]
            elif part not in ("", "."):
                place = self.directory.joinpath(*done, part)
                if (pending or follow_last) and place.is_symlink():
                    if (links := links + 1) > _MAX_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                    target = place.readlink()
                    if target.is_absolute():
                        done.clear()
                    pending += str(target).split("/")[::-1]
                else:
                    done.append(part)
        return "/" + "/".join(done)

    def has(self, path: str) -> bool:
        """A broken link counts: it stands for something that is there but cannot be read."""
        try:
            with self._locate(path, follow_last=False) as place:
                place.lstat()
        except _ABSENT:
            return False
        return True

    def stat(self, path: str) -> os.stat_result | None:
        try:
            with self._locate(path) as place:
                return place.lstat()
        except _ABSENT:
            return None

    def is_file(self, path: str) -> bool:
        return (status := self.stat(path)) is not None and stat.S_ISREG(status.st_mode)

    def names(self, path: str) -> list[str]:
        try:
            with self._locate(path) as place:
                return sorted(entry.name for entry in place.iterdir())
        except _ABSENT:
            return []

    def open(self, path: str) -> BinaryIO:
        with self._locate(path) as place:
            # Merely opening a FIFO can block, and opening a device can act on it.
            if not stat.S_ISREG(place.lstat().st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            return os.fdopen(os.open(place, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")

    def text(self, path: str) -> str:
        with self.open(path) as file:
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise OSError(errno.EFBIG, f"Larger than {MAX_TEXT_BYTES >> 20} MiB", path)
            return file.read().decode("utf-8-sig", "replace").replace("\r\n", "\n")

    def paragraphs(self, path: str) -> list[str]:
        """The entries of a package database. A line of only spaces may be part of a description."""
        parts = re.split(r"\n\n+|\n[ \t]+\n(?=Package:|[CP]:)", self.text(path))
        return [part for part in parts if part.strip()]

    def hint(self, path: str) -> str:
        """The text of a file that holds only optional values, or nothing if it cannot be read."""
        try:
            return self.text(path).strip()
        except OSError:
            return ""

    @contextmanager
    def _locate(self, path: str, *, follow_last: bool = True) -> Iterator[Path]:
        try:
            yield self.directory / self.resolve(path, follow_last=follow_last)[1:]
        except OSError as error:
            error.filename = path
            raise
