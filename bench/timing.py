"""What one command or one request costs, as a user meets it."""

import ssl
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

import psutil

from tests.support.stack import COMMAND, Stack
from tests.web.visiting import Site

_LAUNCHER = [sys.executable, "-I", "-S", Path(__file__).with_name("launcher.py")]
_REPEAT_SECONDS, _FEWEST_REPEATS, _MOST_REPEATS = 2, 3, 9


class Cost(NamedTuple):
    seconds: float
    cpu: float
    peak_mib: float
    first: float | None = None  # Seconds, where it was repeated.

    def __str__(self) -> str:
        return f"{self.seconds:9.3f}{self.cpu:7.2f}{self.peak_mib:6.0f}" + (
            f"{self.first:8.3f}" if self.first else ""
        )


def heading(title: str) -> None:
    print(f"\n{title:66}{'seconds':>9}{'CPU':>7}{'MiB':>6}{'first':>8}", flush=True)


def show(label: str, cost: Cost) -> None:
    print(f"  {label[:63]:64}{cost}", flush=True)


def run(command: Iterable[object], env: Mapping[str, str] | None = None) -> Cost:
    done = subprocess.run(list(map(str, [*_LAUNCHER, *command])), env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed: {done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()))


def time_commands(commands: Iterable[list[object]], env: Mapping[str, str]) -> None:
    for arguments in commands:
        show(" ".join(each for each in arguments if isinstance(each, str)), run([*COMMAND, *arguments], env))


def visit(pid: int, url: str, token: str = "", tls: ssl.SSLContext | None = None) -> Cost:
    """The median of a few requests, with the server's own CPU and its peak during them."""
    server, times = psutil.Process(pid), []
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak.
    cpu = sum(server.cpu_times()[:2])
    while len(times) < _FEWEST_REPEATS or (sum(times) < _REPEAT_SECONDS and len(times) < _MOST_REPEATS):
        started = time.monotonic()
        with urlopen(Request(url, headers={"Authorization": f"Bearer {token}"}), context=tls) as response:
            while response.read(1 << 20):
                pass
        times.append(time.monotonic() - started)
    return Cost(
        statistics.median(times), (sum(server.cpu_times()[:2]) - cpu) / len(times), peak_mib(pid), times[0]
    )


def peak_mib(pid: int) -> int:
    """The kernel's own high-water mark, which misses no peak between samples."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10


def time_pages(stack: Stack, paths: Iterable[str], env: Mapping[str, str] | None = None) -> dict[str, Cost]:
    site, costs = Site(stack, env=env), {}
    token = site.token()
    for path in paths:
        costs[path] = visit(site.process.pid, site.url + path, token)
        show(path, costs[path])
    site.process.terminate()
    return costs
