"""Run the worker and its peers over one topic, each into a database of its own, and check their rows."""

import asyncio
import subprocess
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from string import Template
from urllib.parse import urlsplit

import psutil

from bench import go
from bench.fleet import Scan
from stocktake.errors import UnavailableError
from stocktake.stores.clickhouse import schema
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.streams import progress
from stocktake.streams.broker import connection_options
from stocktake.streams.publisher import Publisher
from stocktake.streams.records import outgoing
from stocktake.streams.topics import INVENTORY
from stocktake.times import SECOND
from tests.support.stack import COMMAND, Stack

_GIVE_UP_SECONDS = 900
# The worker less the tables behind history and search, to tell what those cost.
_NO_HISTORY = """
from stocktake import cli
from stocktake.stores.clickhouse import writes
assert writes._new_to_history
writes._new_to_history = lambda *arguments: []
cli.main()
"""


@dataclass
class Load:
    """What was published, and so what a contender must end up holding."""

    records: int = 0
    items: int = 0
    # For each agent and kind: the second of its newest scan, its number of items and their checksum.
    newest: dict[tuple[str, str], tuple[int, int, int]] = field(default_factory=dict)

    def add(self, scan: Scan) -> None:
        self.records += 1
        self.items += scan.items
        checksum = sum(map(_checksum, scan.packages))
        record = scan.record
        self.newest[record.origin.agent_id, record.kind] = (
            record.collected_at // SECOND,
            scan.items,
            checksum,
        )

    def total(self, part: int) -> int:
        return sum(each[part] for each in self.newest.values())


@dataclass(frozen=True)
class Result:
    name: str
    items: int
    seconds: float
    worker_cpu: float
    server_cpu: float
    peak_bytes: int

    @property
    def rate(self) -> float:
        return self.items / self.seconds

    def __str__(self) -> str:
        worker, server = (cpu / self.items * 1e9 for cpu in (self.worker_cpu, self.server_cpu))
        return (
            f"{self.name:14}{self.rate:12,.0f} items/s {self.seconds:6.1f} s   "
            f"CPU ns/item {worker:6,.0f} + {server:6,.0f} in ClickHouse   peak {self.peak_bytes >> 20:4} MiB"
        )


@contextmanager
def fresh_stack() -> Iterator[Stack]:
    with tempfile.TemporaryDirectory(prefix="stocktake-bench-") as home, Stack(home) as stack:
        yield stack


def publish(stack: Stack, scans: Iterable[Scan], *, spoil_every: int = 0, key: bytes | None = None) -> Load:
    """Fill the topic. With `spoil_every`, every so many scans are followed by a copy with one bad item."""
    load = Load()

    def messages() -> Iterator[object]:
        for scan in scans:
            load.add(scan)
            message = outgoing(scan.record)
            yield message._replace(key=key or message.key)
            if spoil_every and load.records % spoil_every == 0:
                yield message._replace(value=message.value + b"\x4a\x00")  # An item with no body.

    async def run() -> None:
        async with Publisher(stack.broker) as publisher:
            remaining = messages()
            while some := list(islice(remaining, 500)):
                await publisher.publish(INVENTORY, some, timeout=300)

    asyncio.run(run())
    return load


@contextmanager
def scratch_database(stack: Stack) -> Iterator[str]:
    """Yield the URL of an empty database."""
    name = f"bench_{uuid.uuid4().hex[:8]}"
    with ClickHouse(stack.clickhouse) as store:
        store.query(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(stack.clickhouse)._replace(path=f"/{name}").geturl()
        finally:
            store.query(f"DROP DATABASE {name} SYNC")


def run_stocktake(stack: Stack, load: Load, *, history: bool = True) -> Result:
    name, command = ("stocktake", COMMAND) if history else ("no history", [sys.executable, "-c", _NO_HISTORY])
    with scratch_database(stack) as url:
        schema.migrate(url)
        env = stack.env | {"STOCKTAKE_CLICKHOUSE": url}
        worker = subprocess.Popen([*command, "worker", "inventory"], env=env, stderr=subprocess.DEVNULL)
        with _stopping(worker):
            return measure(name, stack, url, schema.Generation(1).group, load, worker, "", "_g1")


def run_go_projector(stack: Stack, load: Load) -> Result:
    program, group = go.build("go-projector", "baseline", "-I.", "inventory.proto"), f"go-{uuid.uuid4().hex}"
    with scratch_database(stack) as url:
        _run_script(url, (go.PEERS / "go-projector/tables.sql").read_text())
        worker = subprocess.Popen([program, "-broker", stack.broker, "-clickhouse", url, "-group", group])
        with _stopping(worker):
            return measure("go-projector", stack, url, group, load, worker, "package_")


def run_kafka_engine(stack: Stack, load: Load) -> Result:
    options, group = connection_options(stack.broker), f"engine-{uuid.uuid4().hex}"
    script = Template((go.PEERS / "kafka-engine/ingest.sql").read_text()).substitute(
        broker=options["bootstrap_servers"][0],
        topic=INVENTORY.name,
        group=group,
        user=options["sasl_plain_username"],
        password=options["sasl_plain_password"],
        consumers=2,
        block=256 if load.items > 100 * load.records else 8192,
    )
    with scratch_database(stack) as url:
        _run_script(url, script)
        return measure("kafka-engine", stack, url, group, load, None, "")


def measure(
    name: str,
    stack: Stack,
    url: str,
    group: str,
    load: Load,
    worker: subprocess.Popen | None,
    prefix: str,
    suffix: str = "",
) -> Result:
    """Time from when the group has its partitions until the last scan is in the table."""
    server = psutil.Process(stack.pid("clickhouse"))
    process = psutil.Process(worker.pid) if worker else None
    peak = 0

    def until(condition: Callable[[], object], pause: float) -> None:
        nonlocal peak
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        while not condition():
            if time.monotonic() > deadline or (worker and worker.poll() is not None):
                raise SystemExit(f"{name} did not finish")
            peak = max(peak, process.memory_info().rss if process else 0)
            time.sleep(pause)

    def clocks() -> tuple[float, ...]:
        return time.monotonic(), *(sum(each.cpu_times()[:2]) if each else 0 for each in (process, server))

    lines = f"SELECT agent_id, kind, max(scanned_at) AS line FROM asset_inventory_scans{suffix} GROUP BY ALL"
    with ClickHouse(url) as store:
        until(lambda: _has_partitions(stack, group), 0.02)
        before = clocks()
        until(lambda: store.query(f"SELECT sum(toUInt32(line)) FROM ({lines})") == [(load.total(0),)], 0.1)
        spent = [now - then for now, then in zip(clocks(), before, strict=True)]
        rows = f"""SELECT count(),
                sumIf(CRC32(concat({prefix}name, {prefix}version)), toString(kind) IN ('package', '3'))
            FROM (SELECT * FROM asset_inventory{suffix} FINAL) AS items
            JOIN ({lines}) AS lines USING (agent_id, kind) WHERE last_seen >= line"""
        if not worker:  # The engine can write a scan before its items. That wait is not held against it.
            time.sleep(3)
        found = store.query(rows)
    if found != [(load.total(1), load.total(2))]:
        raise SystemExit(f"{name} holds the wrong rows: {found[0][0]:,} where {load.total(1):,} were sent")
    return Result(name, load.items, *spent, peak)


def _has_partitions(stack: Stack, group: str) -> bool:
    with suppress(UnavailableError):  # A new broker has no group coordinator yet.
        return any(each.partitions for each in asyncio.run(progress.members(stack.broker, group)))
    return False


@cache
def _checksum(package: tuple[str, str]) -> int:
    return zlib.crc32("".join(package).encode())


@contextmanager
def _stopping(process: subprocess.Popen) -> Iterator[None]:
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def _run_script(url: str, script: str) -> None:
    with ClickHouse(url) as store:
        for statement in script.split(";\n\n"):
            store.query(statement)
