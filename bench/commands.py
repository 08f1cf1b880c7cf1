"""Time the commands as a user runs them, on a small input and on ten times a usual one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from bench import race
from bench.fleet import ADVISORY, Fleet
from stocktake.inventory import wire
from stocktake.inventory.record import Encoding
from tests.support.stack import COMMAND

_ONE_LINE_PROGRAM = "import click; click.command()(lambda: None)()"
_USUAL_HOSTS = 100


def timed(command: list[object], env: dict[str, str] | None = None) -> tuple[float, float, int]:
    """Return wall seconds, CPU seconds and peak MiB."""
    with tempfile.TemporaryFile() as errors:
        started = time.monotonic()
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            errors.seek(0)
            raise SystemExit(f"{command} failed: {errors.read().decode()}")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def _commands(scans: Path, work: Path) -> list[list[object]]:
    return [
        ["collect"],
        ["send", scans],
        ["status", "--wait"],
        ["assets"],
        ["show", "host-00000"],
        ["show", "host-00000", "--at", "1h"],
        ["find", ADVISORY, "<3.0.10"],
        ["find", "lib*ssl*"],
        ["find", "absent", "--missing"],
        ["changes", "--since", "7d"],
        ["diff", "host-00000", "host-00001"],
        ["export"],
        ["quarantine", "list"],
        ["registry", "record"],
        ["registry", "show"],
        ["registry", "audit"],
        ["bundle", "export", "--tenant", "tenant-0", "--output", work / "bundles"],
        ["bundle", "verify", work / "bundles"],
        ["bundle", "apply", work / "bundles"],
        ["convert", work / "bundles"],
        ["retire", "host-00001"],
        ["migrate"],
        ["rebuild"],
    ]


@click.command()
@click.option("--scale", default=1.0, help="Multiplies the large number of hosts.")
@click.option("--seed", default=2)
def main(scale: float, seed: int) -> None:
    ours, plain = (
        min(timed([*command, "--help"])[0] for _ in range(15))
        for command in (COMMAND, [sys.executable, "-c", _ONE_LINE_PROGRAM])
    )
    print(f"--help: {ours * 1000:.0f} ms, {ours / plain:.2f}x a one-line Click program")
    for hosts in (2, max(int(10 * _USUAL_HOSTS * scale), 2)):
        print(f"\n{hosts:,} hosts of 2,000 packages, scanned on two days{'seconds':>12}{'CPU':>7}{'MiB':>6}")
        with race.fresh_stack() as stack, tempfile.TemporaryDirectory() as directory:
            scans = Path(directory, "scans.jsonl")
            with scans.open("wb") as file:
                for scan in Fleet(hosts, seed=seed, encoding=Encoding.JSON).days(2):
                    file.write(wire.encode(scan.record) + b"\n")
            stack.worker("inventory")
            stack.worker("registry")
            for arguments in _commands(scans, Path(directory)):
                seconds, cpu, peak = timed([*COMMAND, *arguments], stack.env)
                words = " ".join(each for each in arguments if isinstance(each, str))
                print(f"  {words:52}{seconds:8.2f}{cpu:7.2f}{peak:6}", flush=True)


if __name__ == "__main__":
    main()
