"""Read logs that are still being written, across rotation."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from stocktake.sources.osquery.rotation import starts_of_lists
from stocktake.sources.osquery.runs import CAUGHT_UP

_BLOCK_BYTES = 1 << 20
_MARK_BYTES = 256


def follow(*paths: str | Path, poll_seconds: float = 0.25) -> Iterator[str]:
    """Yield every line of the files for ever, and CAUGHT_UP each time that they have come to rest."""
    with ExitStack() as stack:
        logs = [stack.enter_context(closing(_Log(Path(path)))) for path in paths]
        is_reported = False
        while True:
            is_quiet = True
            for log in logs:
                for line in log.new_lines():
                    is_quiet = is_reported = False
                    yield line.decode("utf-8-sig", "replace") or "\n"
            # A whole pause without a line, so that a run is seldom caught half written.
            if is_quiet and not is_reported:
                is_reported = True
                yield CAUGHT_UP
            time.sleep(poll_seconds)


class _Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb")
        self._earlier = starts_of_lists(str(path))
        self._position = 0
        self._pieces: list[bytes] = []  # Of a line whose end is yet to be written.
        self._mark = b""  # The last bytes read. If they change, the file was emptied and written again.

    def close(self) -> None:
        self._file.close()

    def new_lines(self) -> Iterator[bytes]:
        earlier, self._earlier = self._earlier, []
        yield from map(str.encode, earlier)
        # Asked first, so that all that went to the old file is read before it is left.
        is_replaced = self._is_replaced()
        yield from self._read()
        if is_replaced:
            try:
                successor = self._path.open("rb")
            except FileNotFoundError:
                return
            self._file.close()
            self._file = successor
            yield from self._start_over()
            yield from self._read()

    def _is_replaced(self) -> bool:
        """While the new file is empty, the writer may still hold the old one."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return False
        return status.st_size > 0 and not os.path.samestat(status, os.fstat(self._file.fileno()))

    def _read(self) -> Iterator[bytes]:
        while True:
            # The mark is read again with each block, since the file can be emptied between any two.
            block = os.pread(self._file.fileno(), _BLOCK_BYTES, self._position - len(self._mark))
            if not block.startswith(self._mark):
                yield from self._start_over()
            elif new := block[len(self._mark) :]:
                self._position += len(new)
                self._mark = block[-_MARK_BYTES:]
                *ended, rest = new.split(b"\n")
                for piece in ended:
                    line, self._pieces = b"".join([*self._pieces, piece, b"\n"]), []
                    yield line
                self._pieces.append(rest)
            else:
                return

    def _start_over(self) -> Iterator[bytes]:
        if cut := b"".join(self._pieces):
            yield cut
        self._position, self._pieces, self._mark = 0, [], b""
