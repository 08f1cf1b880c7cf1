"""From the topic into ClickHouse: the worker against the Go projector and ClickHouse's own Kafka engine."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import click

from bench import race
from bench.fleet import Fleet, Scan
from stocktake.inventory.kinds import PACKAGE
from stocktake.inventory.record import Encoding
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.items import items
from stocktake.stores.clickhouse.reads import Inventory
from stocktake.streams.publisher import Publisher
from stocktake.streams.records import outgoing
from stocktake.streams.topics import INVENTORY

PEERS = {
    "go": race.run_go_projector,
    "engine": race.run_kafka_engine,
    "no-history": partial(race.run_stocktake, history=False),
}


@dataclass(frozen=True)
class Workload:
    title: str
    hosts: int
    scans: Callable[[int, int], Iterable[Scan]]  # From the number of hosts and a seed.
    peers: tuple[str, ...] = ()
    spoil_every: int = 0
    key: bytes | None = None


def _days(count: int, **fleet: object) -> Callable[[int, int], Iterable[Scan]]:
    return lambda hosts, seed: Fleet(hosts, seed=seed, **fleet).days(count)


def _all_kinds(hosts: int, seed: int) -> Iterator[Scan]:
    fleet = Fleet(hosts, seed=seed)
    for host, scan in enumerate(fleet.days(1)):
        yield scan
        yield from fleet.other_kinds(host, scan.record.collected_at)


def _processes(hosts: int, seed: int) -> Iterator[Scan]:
    fleet, now = Fleet(hosts, 10, seed=seed), time.time_ns()
    for host in range(hosts):
        yield from islice(fleet.other_kinds(host, now, processes=400), 6, None)


WORKLOADS = {
    "first": Workload("First scans of 2,000 packages", 3000, _days(1), ("go", "engine")),
    "week": Workload("A week of daily scans, a tenth of the hosts changing", 1000, _days(7), tuple(PEERS)),
    "small": Workload("Records of 5 packages", 60_000, _days(1, packages=5), ("go", "engine")),
    "kinds": Workload("All eight kinds", 1000, _all_kinds, ("go",)),
    "processes": Workload("Process lists, every item distinct", 2000, _processes, ("go",)),
    "json-first": Workload("First scans, as JSON", 3000, _days(1, encoding=Encoding.JSON)),
    "json-week": Workload("The week, as JSON", 1000, _days(7, encoding=Encoding.JSON)),
    "refused": Workload("The week, with 1% refused", 1000, _days(7), spoil_every=100),
    "kernels": Workload("First scans of rpm hosts with three kernels", 3000, _days(1, manager="rpm")),
    "hot": Workload("First scans, all on one partition", 3000, _days(1), key=b"one"),
    "tenants": Workload("First scans, each host a tenant", 3000, _days(1, tenants=3000)),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*WORKLOADS, "latency"]))
@click.option("--scale", default=1.0, help="Multiplies the number of hosts.")
@click.option("--seed", default=1)
@click.option("--without", multiple=True, type=click.Choice(list(PEERS)), help="Leave a peer out.")
def main(names: tuple[str, ...], scale: float, seed: int, without: tuple[str, ...]) -> None:
    for name, workload in WORKLOADS.items():
        if name in names or not names:
            with race.fresh_stack() as stack:
                scans = workload.scans(max(int(workload.hosts * scale), 1), seed)
                load = race.publish(stack, scans, spoil_every=workload.spoil_every, key=workload.key)
                print(f"\n{workload.title}: {load.records:,} records, {load.items:,} items", flush=True)
                print(ours := race.run_stocktake(stack, load), flush=True)
                for peer in workload.peers:
                    if peer not in without:
                        theirs = PEERS[peer](stack, load)
                        print(f"{theirs}   stocktake is {ours.rate / theirs.rate:.2f}x", flush=True)
    if "latency" in names or not names:
        with race.fresh_stack() as stack:
            stack.worker("inventory")
            waits = asyncio.run(_latencies(stack.broker, stack.clickhouse))
        median, worst = statistics.median(waits), max(waits)
        print(f"\nFrom sending a scan to reading it, when idle: median {median:.2f} s, worst {worst:.2f} s")


async def _latencies(broker: str, clickhouse: str) -> list[float]:
    waits = []
    async with Publisher(broker) as publisher:
        with ClickHouse(clickhouse) as store:
            for scan in Fleet(11).days(1):
                await asyncio.sleep(1.3)
                origin, started = scan.record.origin, time.monotonic()
                await publisher.publish(INVENTORY, [outgoing(scan.record)])
                while not items(Inventory(store), PACKAGE, [(origin.tenant_id, origin.agent_id)])[0]:
                    await asyncio.sleep(0.01)
                waits.append(time.monotonic() - started)
    return waits


if __name__ == "__main__":
    main()
