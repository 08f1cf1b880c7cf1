"""Holdings on disk, one file for each asset and kind, with only the recently used ones in memory."""

import hashlib
import os
import shutil
from collections import OrderedDict
from pathlib import Path

import msgspec
from filelock import FileLock

from stocktake.errors import InputError
from stocktake.sources.osquery.holding import Holding

MAX_ROWS_IN_MEMORY = 250_000
_ROWS_PER_HOLDING = 20  # What an empty one weighs.

Key = tuple[str, str, str]  # Tenant, agent and kind.


class State:
    """Changes are staged until `commit`. From the first `get` until then, other conversions wait."""

    def __init__(self, home: Path) -> None:
        self._directory = home / "osquery"
        self._staging = self._directory / "staging"
        self._lock = FileLock(self._directory / "lock")
        self._loaded: OrderedDict[Key, Holding] = OrderedDict()
        self._weights: dict[Key, int] = {}
        self._weight = 0

    def get(self, key: Key) -> Holding:
        """The holding is good until the next call."""
        if not self._lock.is_locked:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
        if self._loaded:
            last, holding = next(reversed(self._loaded.items()))
            if last == key:
                return holding
            weight = holding.row_count + _ROWS_PER_HOLDING
            self._weight += weight - self._weights.get(last, 0)
            self._weights[last] = weight
        if key in self._loaded:
            self._loaded.move_to_end(key)
            return self._loaded[key]
        while self._weight > MAX_ROWS_IN_MEMORY:
            oldest, holding = self._loaded.popitem(last=False)
            self._weight -= self._weights.pop(oldest)
            self._stage(oldest, holding)
        holding = self._loaded[key] = self._load(key)
        return holding

    def commit(self) -> None:
        if self._lock.is_locked:
            for key, holding in self._loaded.items():
                self._stage(key, holding)
            for path in self._staging.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                path.replace(self._directory / path.name)
        self.close()

    def close(self) -> None:
        """Forget what was not committed."""
        self._loaded.clear()
        self._weights.clear()
        self._weight = 0
        if self._lock.is_locked:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._lock.release()

    def _stage(self, key: Key, holding: Holding) -> None:
        path = self._staging / _file_name(key)
        if holding.queries:
            path.write_bytes(msgspec.msgpack.encode(holding))
        else:
            path.unlink(missing_ok=True)

    def _load(self, key: Key) -> Holding:
        name = _file_name(key)
        for path in (self._staging / name, self._directory / name):
            try:
                return msgspec.msgpack.decode(path.read_bytes(), type=Holding)
            except FileNotFoundError:
                continue
            except msgspec.DecodeError:
                raise InputError(f"the state in {path} is damaged; delete it to start afresh") from None
        return Holding()


def _file_name(key: Key) -> str:
    """The hash stands for the tenant, and keeps ids apart where file names ignore case."""
    _, agent, kind = key
    return f"{agent}.{kind}.{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
