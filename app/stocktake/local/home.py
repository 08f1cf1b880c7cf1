"""A home: the directory that holds one local stack's data, passwords, ports and logs."""

import errno
import random
import secrets
import socket
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from stocktake import durable
from stocktake.errors import SetupError

HOST = "127.0.0.1"
USER = DATABASE = "stocktake"
# Below the ports that systems lend to outgoing connections, which could take a stopped server's.
_PORTS = range(20_000, 32_000)

T = TypeVar("T")


class Profile(msgspec.Struct):
    """What a home chooses once and then keeps."""

    passwords: dict[str, str] = {}
    ports: dict[str, int] = {}
    versions: dict[str, int] = {}
    workers: int = 1

    def password(self, server: str) -> str:
        return self.passwords.setdefault(server, secrets.token_hex(20))

    def port(self, name: str) -> int:
        if name not in self.ports:
            self.ports[name] = free_port(avoid=self.ports.values())
        return self.ports[name]


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def profile(self) -> Path:
        return self.path / "stack.json"

    @property
    def run(self) -> Path:
        return self.path / "run"

    @property
    def plan(self) -> Path:
        """The children that should be running. `up` writes it, and the supervisor follows it."""
        return self.run / "plan.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def pid_file(self, name: str) -> Path:
        return self.run / f"{name}.pid"

    def hold_file(self, name: str) -> Path:
        """While this file exists, the supervisor keeps that child stopped."""
        return self.run / f"{name}.hold"

    def create(self) -> None:
        for directory in (self.path, self.run, self.logs):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def free_port(avoid: Container[int] = ()) -> int:
    shuffled = random.SystemRandom().sample(_PORTS, 200)
    return next(port for port in shuffled if port not in avoid and is_free(port))


def write_private(path: Path, text: str) -> None:
    """Replace a file whole and durably, readable by its owner alone."""
    durable.write(path, text.encode(), durable.PRIVATE)


def save(path: Path, value: object) -> None:
    write_private(path, msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")


def load(path: Path, form: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=form)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is damaged: {error}") from None
