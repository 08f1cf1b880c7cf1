"""Compare converting osquery logs with merely parsing them, and show that memory stays flat."""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from pathlib import Path

from stocktake.inventory import json_form
from stocktake.sources import osquery
from stocktake.sources.conversion import Options, Report

MEGABYTES = (50, 100)  # --scale 10 reaches 1 GB.
HOSTS, PACKAGES, UPGRADES = 100, 1_000, 10
MAX_RATIO, MAX_MEMORY_GROWTH = 5, 1.25
START = int(time.time()) - 20 * 86_400


def package(host, number, release):
    """Half of the hosts use dpkg. The rest use rpm, whose rows hold each host's own install times."""
    row = {"name": f"package-{number}", "size": str(number * 7)}
    if host % 2:
        return row | {
            "arch": "x86_64",
            "epoch": "",
            "install_time": str(1_700_000_000 + host * 86_400 + release * 3_600 + number // 5),
            "release": f"{release}.el9",
            "source": f"source-{number // 3}-1.{number % 40}-{release}.el9.src.rpm",
            "vendor": "Example",
            "version": f"1.{number % 40}",
        }
    return row | {
        "arch": "amd64",
        "maintainer": "Example Maintainers <packages@example.org>",
        "revision": str(release),
        "source": f"source-{number // 3}",
        "status": "install ok installed",
        "version": f"1.{number % 40}-{release}",
    }


def history():
    """Each round, every host upgrades a few packages. Hosts share most of what they have, but not all."""
    releases = [[0] * PACKAGES for _ in range(HOSTS)]
    for counter in count():
        for host, held in enumerate(releases):
            upgraded = [(host * 37 + counter * UPGRADES + step) % PACKAGES for step in range(UPGRADES)]
            removed = [package(host, number, held[number]) for number in upgraded] if counter else []
            for number in upgraded:
                held[number] += 1
            stamp = {
                "name": "pack_inventory_packages",
                "hostIdentifier": f"host-{host}",
                "calendarTime": time.asctime(time.gmtime(START + counter * 60)) + " UTC",
                "unixTime": START + counter * 60,
                "epoch": 0,
                "counter": counter,
                "numerics": False,
            }
            added = [
                package(host, number, held[number]) for number in (upgraded if counter else range(PACKAGES))
            ]
            yield stamp, (package(host, *entry) for entry in enumerate(held)), added, removed


def snapshot(stamp, held, added, removed):
    return [{"snapshot": list(held), "action": "snapshot"} | stamp]


def batch(stamp, held, added, removed):
    return [{"diffResults": {"removed": removed, "added": added}} | stamp]


def event(stamp, held, added, removed):
    actions = (("removed", removed), ("added", added))
    return [stamp | {"columns": row, "action": action} for action, rows in actions for row in rows]


def write_log(path, form, size):
    """Return how many hosts the log names."""
    hosts = set()
    with path.open("w") as file:
        for run in history():
            hosts.add(run[0]["hostIdentifier"])
            size -= file.write("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in form(*run)))
            if size <= 0:
                break
    return len(hosts)


def measure(path, hosts):
    """Return the CPU seconds of parsing and of converting, and the peak MiB of this process."""
    start = time.process_time()
    with path.open() as lines:
        for line in lines:
            json.loads(line)
    parsed = time.process_time()
    report, latest = Report(sys.exit), {}
    with path.open() as lines, tempfile.TemporaryDirectory() as home:
        for record in osquery.convert(lines, path.name, Options(Path(home)), report):
            json_form.encode(record)
            latest[record.origin.agent_id] = record.items.count(b'"name"')
    converted = time.process_time()
    if list(latest.values()) != [PACKAGES] * hosts:
        sys.exit(f"not all {hosts} hosts ended with {PACKAGES} packages")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return parsed - start, converted - parsed, peak / (1 << (20 if sys.platform == "darwin" else 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiply the sizes by this; 10 reaches 1 GB.")
    scale = parser.parse_args().scale
    missed = []
    print(f"{'form':9} {'MB':>7} {'parse s':>8} {'convert s':>10} {'ratio':>6} {'peak MiB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "osqueryd.results.log")
        for form in (snapshot, batch, event):
            name, peaks = form.__name__, []
            for megabytes in MEGABYTES:
                hosts = write_log(path, form, megabytes * 1e6 * scale)
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
                    floor, ours, peak = fresh_process.submit(measure, path, hosts).result()
                size = path.stat().st_size / 1e6
                print(f"{name:9} {size:7.1f} {floor:8.3f} {ours:10.3f} {ours / floor:6.1f} {peak:9.0f}")
                peaks.append(peak)
                if ours > MAX_RATIO * floor:
                    missed.append(f"{name} at {size:.1f} MB costs over {MAX_RATIO} times its parsing")
            if peaks[1] > MAX_MEMORY_GROWTH * peaks[0]:
                missed.append(f"{name} takes {peaks[1] / peaks[0]:.1f} times the memory when large")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
