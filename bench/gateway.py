"""One gateway process against 1,000 Go agents at once, and against the Go projector's pace."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from aiokafka import TopicPartition

from bench import go
from bench.fleet import Fleet
from bench.race import Load, run_go_projector
from stocktake.gateway.authority import authority_files, load_authority
from stocktake.gateway.enrolment import Application, grant
from stocktake.inventory import wire
from stocktake.local.home import free_port
from stocktake.resources import SCHEMAS
from stocktake.settings import default_home
from stocktake.streams.broker import reader
from stocktake.streams.roster import publish_admissions
from stocktake.streams.topics import INVENTORY
from stocktake.times import SECOND
from tests.gateway.harness import running_gateway
from tests.support.records import settle
from tests.support.stack import Stack

AGENTS, PACKAGES, SCANS = 1000, 2000, 2
TARGET = 3
_PROTOS = {"event": "envelope", "ingest": "ingest", "inventory": "inventory"}


def build_client() -> Path:
    files = {f"seagull/{package}/v1/{name}.proto": package for package, name in _PROTOS.items()}
    packages = [f"--go_opt=M{file}=client/{package}" for file, package in files.items()]
    return go.build("go-client", "client", f"-I{SCHEMAS}", *packages, *files)


def enroll_fleet(stack: Stack, directory: Path, hosts: int, at: int) -> Load:
    """Give each agent its credentials and its packages, and return what SCANS scans from `at` add up to."""
    authority = load_authority(*authority_files(stack.home, None, None))
    fleet, load, entries = Fleet(hosts, PACKAGES), Load(), []
    for host in range(hosts):
        origin = fleet.origin(host)
        entry, files = grant(authority, Application(origin.agent_id, origin.tenant_id), None)
        entries.append(entry)
        for second in range(at, at + SCANS):
            load.add(scan := fleet.scan(host, second * SECOND))
        (directory / origin.agent_id).mkdir(parents=True)
        for name, content in (files | {"items": scan.record.items}).items():
            (directory / origin.agent_id / name).write_bytes(content)
    asyncio.run(publish_admissions(stack.broker, entries))
    return load


@contextmanager
def sending(client: Path, port: int, agents: list[Path], at: int, scans: int) -> Iterator[Iterator[dict]]:
    """Yield the acknowledgements as they come."""
    options = ["-gateway", f"https://127.0.0.1:{port}", "-at", str(at), "-scans", str(scans)]
    with subprocess.Popen([client, *options, *agents], stdout=subprocess.PIPE) as process:
        try:
            yield map(json.loads, process.stdout)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise SystemExit("the Go client failed")


async def record_ids(broker: str) -> set[str]:
    partitions = [TopicPartition(INVENTORY.name, number) for number in range(INVENTORY.partitions)]
    found = set()
    async with reader(broker) as consumer:
        consumer.assign(partitions)
        for partition, end in (await consumer.end_offsets(partitions)).items():
            while await consumer.position(partition) < end:
                found.add(wire.decode((await consumer.getone(partition)).value).record_id)
    return found


def measure(stack: Stack, client: Path, agents: list[Path], load: Load, at: int) -> tuple[float, list[dict]]:
    with running_gateway(stack) as gateway, sending(client, gateway.port, agents, at, SCANS) as arriving:
        process = psutil.Process(gateway.pid)
        idle = sum(process.cpu_times()[:2])
        acks, peak = [], 0
        for ack in arriving:
            acks.append(ack)
            peak = max(peak, process.memory_info().rss)
        cpu = sum(process.cpu_times()[:2]) - idle
    seconds = max(ack["ended"] for ack in acks)
    p50, p99 = np.percentile([ack["seconds"] for ack in acks], [50, 99])
    print(
        f"{'gateway':14}{load.items / seconds:12,.0f} items/s {seconds:6.1f} s   "
        f"CPU ns/item {cpu / load.items * 1e9:6,.0f}   peak {peak >> 20} MiB\n"
        f"{len(agents):,} agents at once, from first attempt to acknowledgement: p50 {p50:.2f} s, "
        f"p99 {p99:.2f} s; {sum(ack['attempts'] - 1 for ack in acks):,} retries for {len(acks):,} batches"
    )
    return load.items / seconds, acks


def send_across_a_restart(stack: Stack, client: Path, agents: list[Path], at: int) -> list[dict]:
    port = free_port()
    with sending(client, port, agents, at, SCANS) as arriving:
        with running_gateway(stack, port=port):  # Leaving the block sends SIGTERM.
            acks = [next(arriving) for _ in range(max(len(agents) // 4, 1))]
        with running_gateway(stack, port=port):
            return acks + list(arriving)


def read_back(stack: Stack, client: Path, credentials: Path) -> None:
    stack.run("agent", "enroll", credentials.name, "--tenant", "go", "--output", credentials)
    now = int(time.time())
    with running_gateway(stack) as gateway, sending(client, gateway.port, [credentials], now, 1) as arriving:
        list(arriving)
    stack.worker("inventory")
    settle(stack)
    items = stack.json("show", credentials.name, "--kind", "package")
    found = {item["name"]: item["version"] for item in items}
    if found != {"curl": "7.88.1-10", "vim": "2:9.0.1378-2"}:
        raise SystemExit(f"the Go client's packages were read back as {found}")
    print("The Go client's own packages were acknowledged and read back.")


def run(stack: Stack, scratch: Path, hosts: int) -> float:
    if asyncio.run(record_ids(stack.broker)):
        raise SystemExit("the Go projector reads the whole topic, so this needs a new stack")
    client, at = build_client(), int(time.time()) - 600
    load = enroll_fleet(stack, scratch / "fleet", hosts, at)
    agents = sorted((scratch / "fleet").iterdir())

    rate, acks = measure(stack, client, agents, load, at)
    print(projector := run_go_projector(stack, load))
    acks += send_across_a_restart(stack, client, agents, at + SCANS)
    lost = {ack["record_id"] for ack in acks} - asyncio.run(record_ids(stack.broker))
    print(f"{len(acks):,} records acknowledged, half of them across a SIGTERM; {len(lost)} lost.")
    if lost or len(acks) != 2 * load.records:
        raise SystemExit("records are missing")
    read_back(stack, client, scratch / "go-host")
    return rate / projector.rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1, help="Multiplies the agents. The target binds from 1."
    )
    scale = parser.parse_args().scale
    stack = Stack(os.environ.get("STOCKTAKE_HOME") or default_home())
    with tempfile.TemporaryDirectory() as scratch:
        try:
            ratio = run(stack, Path(scratch), max(round(AGENTS * scale), 1))
        finally:
            stack.end_spawned()
    print(f"The gateway accepts {ratio:.1f} times what the Go projector folds; the target is {TARGET}.")
    sys.exit(0 if ratio >= TARGET or scale < 1 else 1)


if __name__ == "__main__":
    main()
