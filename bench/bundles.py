"""Verifying against .NET, and applying against a row-by-row loop, on the stack in STOCKTAKE_HOME.

The .NET verifier is also the oracle: each side must accept what the other writes.
"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

from stocktake.bundles import apply, verify
from stocktake.local.downloads import user_cache
from stocktake.registry.bridge import next_event
from stocktake.registry.canonical import Dialect
from stocktake.registry.contract import create_event
from stocktake.registry.export import Cursor, seal
from stocktake.registry.host_node import HostNode, Scan, shared_item
from stocktake.settings import Settings, default_home
from stocktake.stores import postgres
from stocktake.stores.postgres import exports
from stocktake.stores.postgres.registry import open_registry
from stocktake.stores.postgres.rows import EVENT_COLUMNS

EVENTS, STORED_EVENTS = 20_000, 1_000_000
MIN_VERIFY_RATIO, MIN_APPLY_RATIO = 0.7, 2
MAX_GROWTH = 1.25  # Of the time per event. Runs on one machine differ by about this much.
PEER = Path(__file__).parent / "peers/dotnet-bundles"


class Dotnet:
    def __init__(self, scratch):
        sdk = user_cache() / "dotnet-sdk-10"
        if not (sdk / ".complete").exists():
            print(f"Installing the .NET SDK into {sdk}", flush=True)
            shutil.rmtree(sdk, ignore_errors=True)
            sdk.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(
                [sys.executable, "-m", "stocktake.local.conda", "install", sdk.name, sdk], check=True
            )
            (sdk / ".complete").touch()
        self._program, self._scratch = sdk / "lib/dotnet/dotnet", scratch
        self._env = os.environ | {
            "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
            "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "true",
            "DOTNET_CLI_HOME": str(scratch),
            "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
        }
        source = shutil.copytree(PEER, scratch / "source")
        self._run("build", source, "-c", "Release", "-o", scratch / "out", "--disable-build-servers")

    def make(self, events, *options, seed=1):
        self._peer(
            "make", "--events", events, "--assets", max(events // 4, 1), "--seed", seed, *options, self._file
        )
        return self._file.read_bytes()

    def verify(self, data):
        self._file.write_bytes(data)
        self._peer("verify", self._file)

    def events_per_second(self, data):
        self._file.write_bytes(data)
        return float(self._peer("bench", self._file).split()[0])

    @property
    def _file(self):
        return self._scratch / "bundle.json"

    def _peer(self, *arguments):
        return self._run(self._scratch / "out/bundles.dll", *arguments)

    def _run(self, *arguments):
        done = subprocess.run(
            [self._program, *map(str, arguments)], env=self._env, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"dotnet {arguments} failed:\n{done.stdout}{done.stderr}")
        return done.stdout


@asynccontextmanager
async def database(server):
    """Yield an empty registry's URL, and a connection to it."""
    name, admin = f"bench_{uuid.uuid4().hex}", await asyncpg.connect(server)
    await admin.execute(f"CREATE DATABASE {name}")
    try:
        await postgres.migrate(url := urlsplit(server)._replace(path=f"/{name}").geturl())
        connection = await asyncpg.connect(url)
        yield url, connection
        await connection.close()
    finally:
        await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        await admin.close()


def multiplied(data, copies, tag="copy"):
    """A bundle of our own writing, with the same payloads on `copies` times as many assets."""
    envelope, heads, events = verify(data).envelope, {}, []
    for event in envelope.events:
        payload = json.loads(bytes(event.payload))
        for copy in range(copies):
            asset_id = f"{event.asset_id}-{tag}{copy}"
            events.append(
                create_event(
                    payload,
                    tenant_id=event.tenant_id,
                    asset_id=asset_id,
                    asset_type=event.asset_type,
                    event_type=event.event_type,
                    occurred_at=event.occurred_at,
                    previous_event_hash=heads.get(asset_id),
                )
            )
            heads[asset_id] = events[-1].event_hash
    return seal(events, Dialect.DEFAULT, tenant_id=envelope.tenant_id, producer_id="bench", after=Cursor())[0]


async def cross_check(dotnet, server):
    async with database(server) as (url, _), open_registry(url) as registry:
        checked = 0
        for seed, dialect in enumerate(Dialect):
            for layout in ([], ["--pretty"]):
                await registry.apply(
                    bundle := verify(dotnet.make(200, "--dialect", dialect, *layout, seed=seed))
                )
            tenant, now = bundle.envelope.tenant_id, time.time_ns()
            packages = Scan(
                now, [shared_item("package", {"name": 'g++ "é" <\U0001f600>', "version": "4:12.2.0+dfsg"})]
            )
            event = next_event(
                HostNode(tenant, registry.site_id, "web-1", now, now, {"package": packages}), None, now
            )
            await registry.extend(tenant, [], lambda _, event=event: [event])
            async for made in exports.export(registry, tenant, Cursor()):
                dotnet.verify(made.data)
                checked += 1
    print(
        f"We accept .NET's bundles in all three dialects, and it accepts our {checked} exports.", flush=True
    )


def verify_seconds(data):
    started = time.perf_counter()
    verify(data)
    return time.perf_counter() - started


async def apply_seconds(data, url):
    started = time.perf_counter()
    result = await apply(verify(data), url)
    elapsed = time.perf_counter() - started
    assert result.appended and not result.skipped
    return elapsed


async def loop_seconds(data, connection):
    """The contract's own way, given its events ready parsed: read the chain, insert, and commit once."""
    events = [(event, bytes(event.payload), event.tombstone) for event in verify(data).envelope.events]
    marks = ", ".join(f"${number + 1}" for number in range(len(EVENT_COLUMNS) - 1))
    started = time.perf_counter()
    async with connection.transaction():
        await connection.execute("SET LOCAL enable_sort = off")  # Or it may plan for an empty table.
        read = await connection.prepare(
            """SELECT event_hash FROM asset_registry_events
               WHERE tenant_id = $1 AND asset_id = $2 ORDER BY position"""
        )
        insert = await connection.prepare(f"INSERT INTO asset_registry_events VALUES ({marks})")
        for sequence, (event, payload, tombstone) in enumerate(events, 1):
            chain = await read.fetch(event.tenant_id, event.asset_id)
            assert event.previous_event_hash == (chain[-1][0] if chain else None)
            texts = [getattr(event, name) for name in EVENT_COLUMNS[4:-2]]
            await insert.fetch(sequence, len(chain) + 1, tombstone, "default", *texts, payload)
    return time.perf_counter() - started


async def fill(connection, tenant, count):
    """Chains of four events with small payloads. Their ids interleave with the bundle's in every index."""
    await connection.execute(
        """INSERT INTO asset_registry_events
           SELECT n + 1, n % 4 + 1, false, 'default', $1::text,
               'gn:' || $1 || ':asset:' || chr(65 + n / 4 % 26) || upper(md5((n / 4)::text)),
               'host', 'asset.updated', '2026-04-30T09:00:00Z', encode(sha256(int4send(n)), 'hex'),
               CASE WHEN n % 4 > 0 THEN encode(sha256(int4send(n - 1)), 'hex') END, '', '', '{}'
           FROM generate_series(0, $2::integer - 1) AS n""",
        tenant,
        count,
    )
    await connection.execute("VACUUM ANALYZE asset_registry_events")
    await connection.execute("CHECKPOINT")


def report(name, ours, theirs, their_name, target):
    is_met = ours / theirs >= target
    print(
        f"{name:<34} {ours:>9,.0f} events/s   {their_name:<12} {theirs:>9,.0f}   "
        f"{ours / theirs:5.2f}x  (target {target:.2g}x: {'met' if is_met else 'MISSED'})",
        flush=True,
    )
    return is_met


async def race(dotnet, server, scale):
    count = max(int(EVENTS * scale), 8)
    small = dotnet.make(count)
    large = multiplied(small, 10)
    met = []
    for data, events, runs in ((small, count, 3), (large, 10 * count, 1)):
        rate = events / min(verify_seconds(data) for _ in range(2 * runs))
        met.append(
            report(f"verify {events:,}", rate, dotnet.events_per_second(data), ".NET", MIN_VERIFY_RATIO)
        )
        ours, loop = [], []
        for _ in range(runs):
            async with database(server) as (url, _):
                ours.append(await apply_seconds(data, url))
            async with database(server) as (_, connection):
                loop.append(await loop_seconds(data, connection))
        name = f"verify and apply {events:,}"
        met.append(report(name, events / min(ours), events / min(loop), "row by row", MIN_APPLY_RATIO))
    return all([*met, *await growth(server, small, large, count, int(STORED_EVENTS * scale))])


async def growth(server, small, large, count, stored):
    """The cases take turns, since the machine's own pace drifts by more than they differ."""
    seconds = defaultdict(list)  # For `count` events.
    async with AsyncExitStack() as databases:  # All are kept to the end, as dropping one forces a checkpoint.
        full, connection = await databases.enter_async_context(database(server))
        await fill(connection, verify(small).envelope.tenant_id, stored)
        for tag in "abcde":
            copy = multiplied(small, 1, tag)  # Renamed, as the large one is. The original is faster.
            seconds["verify"].append(verify_seconds(copy))
            seconds["verify large"].append(verify_seconds(large) / 10)
            seconds["apply onto stored"].append(await apply_seconds(copy, full))
            for case, data, size in (("apply", copy, 1), ("apply large", large, 10)):
                empty, _ = await databases.enter_async_context(database(server))
                seconds[case].append(await apply_seconds(data, empty) / size)
    rate = {case: count / statistics.median(each) for case, each in seconds.items()}
    steady = 1 / MAX_GROWTH
    return [
        report("verify, ten times the bundle", rate["verify large"], rate["verify"], "the small", steady),
        report("apply, ten times the bundle", rate["apply large"], rate["apply"], "the small", steady),
        report(
            f"apply onto {stored:,} events", rate["apply onto stored"], rate["apply"], "onto none", steady
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies every size. Targets bind from 1.")
    scale = parser.parse_args().scale
    server = Settings(Path(os.environ.get("STOCKTAKE_HOME") or default_home())).postgres
    with tempfile.TemporaryDirectory() as scratch:
        dotnet = Dotnet(Path(scratch))
        asyncio.run(cross_check(dotnet, server))
        is_met = asyncio.run(race(dotnet, server, scale))
    sys.exit(0 if is_met or scale < 1 else 1)


if __name__ == "__main__":
    main()
