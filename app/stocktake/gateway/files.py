"""Write keys, certificates and spooled scans."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stocktake import durable


@contextmanager
def staged(directory: Path, contents: Mapping[str, bytes]) -> Iterator[None]:
    """Write the files now, and name them in turn if the block succeeds. All but certificates are private."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        for name, content in reversed(list(contents.items())):
            mode = 0o644 if name.endswith(".crt") else durable.PRIVATE
            stack.enter_context(durable.staged(directory / name, content, mode))
        yield


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    with staged(directory, contents):
        pass
