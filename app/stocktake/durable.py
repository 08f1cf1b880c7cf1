"""Write files so that a crash, or a pulled drive, leaves the old one or the new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".draft-"
PRIVATE, PUBLIC = 0o600, 0o666  # Less the umask.


@contextmanager
def staged(path: Path, content: bytes, mode: int) -> Iterator[None]:
    """Write the file now, and give it its name only if the block succeeds."""
    draft = path.with_name(DRAFT_PREFIX + secrets.token_hex(8))
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        yield
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write(path: Path, content: bytes, mode: int) -> None:
    with staged(path, content, mode):
        pass
