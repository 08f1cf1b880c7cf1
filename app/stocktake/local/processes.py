"""Starting a process, and knowing it again later, when its pid may belong to another."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from stocktake.errors import SetupError
from stocktake.local.home import Home, load, save

GRACE_SECONDS = 20
POLL_SECONDS = 0.05
PYTHON = [sys.executable, "-P"]  # -P: never import from the working directory.


class Launch(msgspec.Struct):
    """How to start a program. Secrets go in `env` or in files, since anyone can list `argv`."""

    argv: list[str]
    directory: str
    env: dict[str, str] = {}
    account: tuple[int, int] | None = None  # A user and group id to change to.
    stop_signal: int = signal.SIGTERM.value

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"cwd": self.directory, "env": os.environ | self.env}
        if self.account:
            options |= {"user": self.account[0], "group": self.account[1], "extra_groups": []}
        return options

    def run(self, purpose: str, stdin: str = "") -> None:
        """Run to the end, and show the program's last words if it fails."""
        done = subprocess.run(
            self.argv,
            input=stdin.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **self.options(),
        )
        if done.returncode:
            raise failure(f"could not {purpose}", done.stdout)


class Started(msgspec.Struct):
    """One process, never to be confused with a later one that has its pid."""

    pid: int
    birth: str
    stop_signal: int

    @property
    def is_alive(self) -> bool:
        return _birth(self.pid) == self.birth

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.is_alive:
                os.kill(self.pid, number)


def _birth(pid: int) -> str | None:
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            return None
        if sys.platform != "linux":
            return str(process.create_time())
        # On Linux psutil's start time moves when the clock is set. Ticks since boot do not.
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{int(ticks)}"
    except (psutil.Error, FileNotFoundError, ProcessLookupError):
        return None


def start(home: Home, name: str, launch: Launch) -> subprocess.Popen[bytes]:
    # It writes straight to its log, so that it outlives whoever started it.
    with home.log(name).open("ab") as log:
        process = subprocess.Popen(
            launch.argv,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **launch.options(),
        )
    save(home.pid_file(name), Started(process.pid, _birth(process.pid) or "gone", launch.stop_signal))
    return process


def running(home: Home, name: str) -> Started | None:
    started = load(home.pid_file(name), Started)
    return started if started and started.is_alive else None


def stop(home: Home, names: list[str]) -> bool:
    """Ask these to stop, kill those that do not, and wait for all. Tell whether any was running."""
    found = [started for name in names if (started := running(home, name))]
    for started in found:
        started.send(started.stop_signal)
    deadline = time.monotonic() + GRACE_SECONDS
    while left := [started for started in found if started.is_alive]:
        if time.monotonic() > deadline:
            for started in left:
                started.send(signal.SIGKILL)
        time.sleep(POLL_SECONDS)
    return bool(found)


def failure(message: str, output: bytes) -> SetupError:
    error = SetupError(message)
    for line in output.decode(errors="replace").strip().splitlines()[-12:]:
        error.add_note(f"  {line[:300].expandtabs(2)}")
    return error
