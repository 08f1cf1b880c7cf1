"""Keeps the children in a home's plan running, and their logs small."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from stocktake.local import processes
from stocktake.local.children import Child, planned
from stocktake.local.home import Home
from stocktake.local.stack import stop_children

MAX_LOG_BYTES = 8 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_STEADY_SECONDS = 20  # A child that ran this long was not failing to start.
_TICK_SECONDS = 0.1

log = logging.getLogger("supervisor")


@dataclass
class _Slot:
    """One child, through its starts and deaths."""

    home: Home
    name: str
    process: subprocess.Popen[bytes] | None = None
    launch: processes.Launch | None = None
    started_at: float = 0
    next_start: float = 0
    pause: float = 0
    kill_at: float | None = None

    def follow(self, wanted: Child | None) -> None:
        now = time.monotonic()
        if self.process is None:
            if wanted and now >= self.next_start:
                self._start(wanted, now)
        elif (code := self.process.poll()) is not None:
            if self.kill_at is None:
                self._back_off(f"exited with {code}", now)
            self.process = self.kill_at = None
        elif self.kill_at is not None:
            if now > self.kill_at:
                self.process.kill()
        elif self.launch and (wanted is None or wanted.launch != self.launch):
            log.info("stopping %s", self.name)
            self.process.send_signal(self.launch.stop_signal)
            self.kill_at = now + processes.GRACE_SECONDS

    def _start(self, child: Child, now: float) -> None:
        self.launch, self.started_at = child.launch, now
        if taken := child.ports_in_use():
            self._back_off(f"lost port {taken[0]} to another program (`stocktake up` picks a new one)", now)
            return
        try:
            self.process = processes.start(self.home, self.name, child.launch)
        except OSError as error:
            self._back_off(f"could not start: {error}", now)
        else:
            log.info("started %s as process %d", self.name, self.process.pid)

    def _back_off(self, what: str, now: float) -> None:
        steady = now - self.started_at > _STEADY_SECONDS
        self.pause = _FIRST_PAUSE if steady else min(max(self.pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.next_start = now + self.pause
        log.warning("%s %s; starting it again in %g s", self.name, what, self.pause)


def _trim(path: Path) -> None:
    # Its writer keeps it open for appending, so it is copied and emptied, not renamed.
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            try:
                shutil.copyfile(path, f"{path}.1")
            finally:
                os.truncate(path, 0)
    except OSError as error:
        log.warning("could not trim a log: %s", error)


def supervise(home: Home) -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    slots: dict[str, _Slot] = {}
    try:
        while not signals and (plan := planned(home)):
            wanted = {child.name: child for child in plan if not home.hold_file(child.name).exists()}
            slots |= {name: _Slot(home, name) for name in wanted if name not in slots}
            for name, slot in slots.items():
                slot.follow(wanted.get(name))
            for path in home.logs.glob("*.log"):
                _trim(path)
            time.sleep(_TICK_SECONDS)
    finally:
        log.info("stopping the stack")
        stop_children(home)
        for slot in slots.values():
            if slot.process:  # Still running only if its pid file has gone, as when the home is deleted.
                slot.process.kill()
                slot.process.wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    supervise(Home(Path(sys.argv[1])))
