"""Stores and a broker that are down, slow, refusing or set up wrongly."""

import asyncio
import json
import re
import ssl
import time
from contextlib import closing
from http.client import HTTPSConnection
from urllib.parse import urlsplit

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from stocktake.errors import UnavailableError
from stocktake.streams import progress
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.topics import INVENTORY, create_topics
from tests.faults.proxy import END_OF_STREAM
from tests.faults.scene import (
    ITEMS,
    PROGRESS,
    SCANS,
    frozen,
    metric,
    page,
    wait_until_ready,
    wait_until_unready,
)
from tests.support import wait_until
from tests.support.records import as_json, package, settle


def test_clickhouse_stopped_for_a_while(scene):
    worker = scene.worker()
    scene.send()
    settle(scene.stack)

    with scene.stack.stopped("clickhouse"):
        late = scene.spawn_worker()
        scene.send()
        wait_until_unready(worker, "ClickHouse")
        scene.send()
        wait_until(lambda: metric(worker, "lag") == 120)
        assert metric(worker, "stalled") == 1
        wait_until_unready(late, "ClickHouse")
        assert page(worker, "/healthz")[0] == page(late, "/healthz")[0] == 200
        shown = scene.stack.run("status", "--format", "json", check=False)

    assert shown.returncode == 3 and "cannot reach ClickHouse" in shown.stderr
    assert {row["worker"]: row["lag"] is None for row in json.loads(shown.stdout)} == {
        "inventory": True,
        "registry": False,
    }
    scene.check()
    wait_until_ready(worker)
    wait_until_ready(late)


def test_a_store_that_is_read_only_or_refuses_parts_is_waited_for(scene):
    worker = scene.worker()
    scene.check()
    scene.sql("ALTER TABLE asset_inventory_scans_g1 MODIFY SETTING parts_to_throw_insert = 1")
    try:
        scene.send()
        wait_until_unready(worker, "Too many parts")
        scene.check_order()
    finally:
        scene.sql("ALTER TABLE asset_inventory_scans_g1 RESET SETTING parts_to_throw_insert")
    scene.check()

    # Only a replicated table gives this code, so the proxy does.
    refusals = [scene.proxy.refuse(SCANS, 242, "Table is in readonly mode") for _ in range(3)]
    scene.send()
    refusals[-1].wait()
    scene.check()
    assert "readonly mode" in worker.log.read_text()


@pytest.mark.slow
def test_a_slow_store_stops_the_reading_and_shows_the_lag(scene):
    worker = scene.worker()
    settle(scene.stack)
    trap = scene.proxy.stall(ITEMS)
    scene.send([scene.record("slow", [package("first")])])
    trap.wait()
    small = scene.record("small", [package("only")])
    backlog = 80_000  # A batch of 20,000, and at most four polls of 8,000 around it, may be in memory.
    scene.send([small] * backlog, encode=as_json)

    wait_until(lambda: metric(worker, "lag") == backlog + 1)

    read = wait_until(
        lambda: _settled(lambda: json.loads(page(worker, "/stats")[1])["Sensor0"]["topic_read_offsets"])
    )
    partition, last = max(scene.good, key=lambda place: (scene.good[place] is small, place.offset))
    assert read[INVENTORY.name][str(partition)] <= last - 20_000
    trap.release()
    scene.check()


def test_an_insert_whose_reply_is_lost_is_repeated_without_effect(scene):
    worker = scene.worker()
    settle(scene.stack)
    for point, table in ((ITEMS, "asset_inventory"), (SCANS, "asset_inventory_scans")):
        lost, again = scene.proxy.lose_reply(point, END_OF_STREAM), scene.proxy.stall(point)
        before = scene.count(table)
        scene.send([scene.record(table, [package("a"), package("b")])])
        lost.wait()
        again.wait()
        landed = scene.count(table)
        again.release()
        settle(scene.stack)
        assert scene.count(table) == landed > before
    lost = scene.proxy.lose_reply(PROGRESS, END_OF_STREAM)
    scene.send()
    lost.wait()
    scene.check()
    assert scene.count("asset_inventory_records") == len(scene.good)
    assert "cannot reach ClickHouse" in worker.log.read_text()


@pytest.mark.slow
def test_a_paused_broker_acknowledges_nothing_and_a_killed_one_loses_nothing(scene):
    worker = scene.worker()
    unsure = scene.record("unsure", [package("a")])

    async def publish_while_paused():
        async with Publisher(scene.stack.broker) as publisher:
            with frozen(scene.stack.pid("broker")):
                with pytest.raises(UnavailableError):
                    message = Outgoing(scene.agent("unsure").encode(), as_json(unsure), {})
                    await publisher.publish(INVENTORY, [message], timeout=2)
                await asyncio.to_thread(wait_until_unready, worker, "the broker")

    asyncio.run(publish_while_paused())
    scene.send([unsure])
    with scene.load():
        wait_until(lambda: len(scene.good) > 100)
        scene.kill_server("broker")
        sent = len(scene.good)
        wait_until(lambda: len(scene.good) > sent, 120)
    scene.check()
    wait_until_ready(worker)


@pytest.mark.slow
def test_the_gateway_acknowledges_only_what_the_broker_holds(scene, tmp_path):
    credentials, gateway = scene.enroll("host", tmp_path), scene.gateway()
    tls = ssl.create_default_context(cafile=credentials / "ca.crt")
    tls.load_cert_chain(credentials / "agent.crt", credentials / "agent.key")

    def post(name):
        """Each is a delta with a package of its own, so the loss of any would show."""
        sent = scene.record("host", [package(name)], mode="delta")
        body = as_json({"batch_id": f"batch-{name}", "protocol_version": 1, "records": [sent]})
        with closing(HTTPSConnection(urlsplit(gateway.agents_url).netloc, context=tls, timeout=90)) as link:
            link.request("POST", "/v1/inventory", body, {"Content-Type": "application/json"})
            answer = link.getresponse()
        if answer.status == 200:
            scene.unplaced.append(sent)
        return answer.status, answer.getheader("Retry-After") is not None

    assert post("first") == (200, False)
    with frozen(scene.stack.pid("broker")):
        assert post("second") == (503, True)
    wait_until(lambda: post("second") == (200, False))
    scene.kill_server("broker")
    wait_until(lambda: post("third") == (200, False), 120)

    scene.worker()
    scene.check()


def test_a_wrong_schema_or_password_stops_the_worker_and_quarantines_nothing(scene):
    worker = scene.worker()
    settle(scene.stack)
    scene.sql("ALTER TABLE asset_inventory_scans_g1 RENAME COLUMN hostname TO renamed")
    try:
        scene.send()
        assert worker.wait(60) == 3
        assert "hostname" in worker.log.read_text()
        assert "asset_inventory_scans_g1.hostname" in _refusal_to_start(scene)
    finally:
        scene.sql("ALTER TABLE asset_inventory_scans_g1 RENAME COLUMN renamed TO hostname")
    wrong = re.sub(r":\w+@", ":not-the-password@", scene.stack.clickhouse)
    refusal = _refusal_to_start(scene, STOCKTAKE_CLICKHOUSE=wrong)
    assert "refused this user" in refusal and "not-the-password" not in refusal
    scene.check_order()
    scene.worker()
    scene.check()


def test_a_worker_names_the_topic_setting_that_is_wrong(scene):
    def configure(config):
        scene.admin("alter_configs", [ConfigResource(ConfigResourceType.TOPIC, INVENTORY.name, config)])

    configure({**INVENTORY.config, "message.timestamp.type": "CreateTime"})
    try:
        assert f"{INVENTORY.name} has message.timestamp.type=CreateTime" in _refusal_to_start(scene)
    finally:
        configure({**INVENTORY.config, "flush.messages": "1"})


def test_a_retention_gap_is_reported_and_stays_in_status(scene):
    def overtaken():
        return scene.stack.json("status")[0]["overtaken"]

    worker = scene.worker()
    scene.check()
    worker.terminate()
    worker.wait()
    before = overtaken()
    _lose(scene, scene.send())
    assert overtaken() == before + 60

    worker = scene.worker()
    scene.send()
    scene.check()

    assert metric(worker, "skipped_total") == 60
    assert "left the topic unread" in page(worker, "/")[1]
    assert f"{before + 60} messages left {INVENTORY.name} unread" in scene.stack.run("status").stderr


@pytest.mark.slow
def test_a_gap_that_opens_under_a_running_worker_is_reported(scene):
    worker = scene.worker()
    scene.check()
    with frozen(worker.pid):
        time.sleep(1)  # The broker answers the fetch in flight, with nothing.
        _lose(scene, scene.send())
        scene.send()
    scene.check()
    assert metric(worker, "skipped_total") == 60


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(600, 60), (60, 1500)], ids=["shorter", "longer"])
def test_a_topic_that_is_made_anew_is_read_from_its_start(scene, before, after):
    scene.delete_topic(INVENTORY)
    asyncio.run(create_topics(scene.stack.broker))
    worker = scene.worker()
    scene.send(scene.records(before))
    scene.check()
    with frozen(worker.pid):
        scene.delete_topic(INVENTORY)
        asyncio.run(create_topics(scene.stack.broker))
        scene.unplaced, scene.good = list(scene.good.values()), {}
        places = scene.send(scene.records(after))
    wait_until(lambda: scene.count("asset_inventory_records") == len(scene.unplaced) + after, 60)
    assert min(offset for _, offset in places) == 0
    scene.check()


def _lose(scene, places):
    """Trim the topic to its end, as retention would."""
    extents = asyncio.run(progress.extents(scene.stack.broker, INVENTORY))
    ends = {TopicPartition(INVENTORY.name, n): RecordsToDelete(each.end) for n, each in extents.items()}
    scene.admin("delete_records", ends)
    for place in places:
        del scene.good[place]


def _refusal_to_start(scene, **env):
    done = scene.stack.run("worker", "inventory", env=env, check=False, timeout=120)
    assert done.returncode == 3 and "Traceback" not in done.stderr
    return done.stderr


def _settled(read):
    first = read()
    time.sleep(2)
    return first == read() and first
