"""The client, the spool and the agent's loop."""

import asyncio
import time
from random import Random

import pytest

from stocktake.errors import InputError, UnavailableError
from stocktake.gateway import capacity, endpoint
from stocktake.gateway.client import BusyError, GatewayClient
from stocktake.gateway.endpoint import Endpoint
from stocktake.gateway.gate import RateLimiter
from stocktake.gateway.spool import Spool
from stocktake.inventory import wire
from stocktake.inventory.compose import compose
from stocktake.inventory.kinds import KINDS
from stocktake.inventory.record import Origin
from stocktake.local.home import free_port
from stocktake.sources.host import Scan
from tests.gateway.harness import scan, until
from tests.support.records import as_json, as_protobuf, package


def records(values, encode=as_json):
    return [wire.decode(encode(value)) for value in values]


def composed(kind, items, at, agent_id="a"):
    return compose(KINDS[kind], items, origin=Origin("t", agent_id), collected_at=at, collector="test")


class Machine:
    def __init__(self, agent, spool):
        self.items = {"package": [package("curl")], "hardware": [{"cpu_mhz": 1000}]}
        self.url, self.warnings = agent.site.url, []
        self.endpoint = Endpoint(
            lambda: GatewayClient(self.url, agent.credentials), self.collect, spool, self.warnings.append
        )

    def collect(self, agent_id, at):
        return [
            Scan(KINDS[kind], composed(kind, items, at, agent_id), len(items), [])
            for kind, items in self.items.items()
        ]

    async def run(self):
        return (await self.endpoint.run_once()).sent


@pytest.fixture
def machine(agent, tmp_path):
    with Spool(tmp_path / "spool", 8 << 20) as spool:
        yield Machine(agent, spool)


async def stored(site):
    return [wire.decode(message.value) for message in await site.published()]


async def test_the_client_sends_the_good_records_in_order_and_names_the_bad(site, agent):
    values = [scan(record_id=f"record-{number:03}") for number in range(150)]
    values[3]["items"] = [package("")]
    values[140]["origin"] = {"agent_id": "another-host"}

    async with agent.client() as client:
        refusals = await client.send_records(records(values[:100]) + records(values[100:], as_protobuf))

    named = {place: refusal.where for place, refusal in enumerate(refusals) if refusal}
    assert named == {3: "items[0].package.name", 140: "origin.agent_id"}
    expected = [value["record_id"] for place, value in enumerate(values) if place not in named]
    assert [record.record_id for record in await stored(site)] == expected


async def test_the_client_splits_a_batch_that_is_too_large(site, agent, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_BODY_BYTES", 1000)
    values = [scan()] * 5 + [scan([package("big")] * 50)] + [scan()] * 5

    async with agent.client() as client:
        refusals = await client.send_records(records(values))

    assert [each and each.reason for each in refusals] == [None] * 5 + ["batch_body_too_large"] + [None] * 5
    assert len(await stored(site)) == 10


async def test_the_client_waits_as_told_but_not_for_ever(site, agent):
    site.gateway.limiter = RateLimiter(burst=0)
    async with agent.client(patience=0.5) as client:
        with pytest.raises(BusyError):
            await client.send_records(records([scan()]))

    async with agent.client() as client:
        sending = asyncio.create_task(client.send_records(records([scan()])))
        refused = site.gateway.metrics.registry.get_sample_value
        await until(lambda: refused("stocktake_gateway_rejections_total", {"code": "rate_limited"}) > 1)
        site.gateway.limiter = RateLimiter()
        assert await sending == [None]


async def test_a_kind_is_sent_when_it_has_changed_or_is_a_day_old(machine, monkeypatch):
    assert await machine.run() == 2
    machine.items["hardware"] = [{"cpu_mhz": 3000}]
    assert await machine.run() == 0
    machine.items["package"].append(package("vim"))
    assert await machine.run() == 1
    machine.items["package"].reverse()
    assert await machine.run() == 0
    monkeypatch.setattr(endpoint, "DAY", 1)
    assert await machine.run() == 2


async def test_unacknowledged_scans_outlive_a_restart(site, agent, tmp_path):
    with Spool(tmp_path / "spool", 1 << 20) as spool:
        machine = Machine(agent, spool)
        machine.url = f"https://127.0.0.1:{free_port()}"
        for name in ("first", "second"):
            machine.items = {"package": [package(name)]}
            with pytest.raises(UnavailableError):
                await machine.run()

    with Spool(tmp_path / "spool", 1 << 20) as spool:
        machine = Machine(agent, spool)
        machine.items = {"package": [package("second")]}
        assert await machine.run() == 2
        assert spool.waiting() == []
    first, second = await stored(site)
    assert b"first" in first.items and b"second" in second.items


async def test_a_snapshot_is_held_back_if_another_part_of_its_scan_is_refused(site, machine):
    machine.items = {"package": [package("x" * 257), *(package(f"p{n}") for n in range(10_500))]}
    assert await machine.run() == 0
    assert "items[0].package.name" in machine.warnings[0]
    assert await site.published() == []

    del machine.items["package"][0]
    assert await machine.run() == 1
    assert [record.mode for record in await stored(site)] == ["delta", "snapshot"]


async def test_a_damaged_scan_is_dropped_and_the_rest_are_sent(machine, tmp_path):
    (tmp_path / "spool" / f"{1:020}-user.jsonl.gz").write_text('{"record_id":')

    assert await machine.run() == 2
    assert len(machine.warnings) == 1


def test_a_full_spool_drops_history_before_the_newest_scan_of_a_kind(tmp_path):
    now = time.time_ns()
    with Spool(tmp_path, 3000) as spool:
        spool.add(composed("kernel", [{"name": "Linux"}], now), "kernel")
        for number in range(1, 30):
            spool.add(composed("package", [package(f"p{number}")], now + number), str(number))

        scans = [spool.read(path)[0] for path in spool.waiting()]
        assert sum(path.stat().st_size for path in spool.waiting()) <= 3000
        assert (scans[0].kind, scans[-1].collected_at) == ("kernel", now + 29)

        spool.add(
            composed("user", [{"name": "u", "home": Random(0).randbytes(2300).hex()}], now + 30), "user"
        )
        assert {kind: latest.digest for kind, latest in spool.latest.items() if latest.digest} == {
            "user": "user"
        }
        with pytest.raises(InputError, match="another agent"), Spool(tmp_path, 3000):
            pass


def test_frequent_scans_of_one_kind_do_not_push_out_the_history_of_another(tmp_path):
    with Spool(tmp_path, 8000) as spool:
        for at in (1, 2):
            spool.add(composed("package", [package(f"p{at}")] * 200, at), str(at))
        for at in range(3, 60):
            spool.add(composed("process", [{"pid": at, "name": "sh"}], at), str(at))

        kept = [spool.read(path)[0].collected_at for path in spool.waiting()]
        assert (kept[:2], kept[-1], 3 in kept) == ([1, 2], 59, False)
