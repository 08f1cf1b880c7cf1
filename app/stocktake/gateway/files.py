"""Write keys and spooled scans so that a crash leaves the old file or the new one."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

STAGED_PREFIX = ".staged-"


@contextmanager
def staged(directory: Path, contents: Mapping[str, bytes]) -> Iterator[None]:
    """Write the files now, and give them their names only if the block succeeds.

    Certificates are readable by all, and anything else only by its owner.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGED_PREFIX, dir=directory) as stage:
        for name, content in contents.items():
            mode = 0o644 if name.endswith(".crt") else 0o600
            with os.fdopen(os.open(Path(stage, name), os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file)
        yield
        for name in contents:
            Path(stage, name).replace(directory / name)
    handle = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    with staged(directory, contents):
        pass
