"""Workers that are stopped, killed, frozen and added."""

import asyncio
import time

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.admin import NewPartitions
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from stocktake.streams import progress
from stocktake.streams.broker import connection_options
from stocktake.streams.topics import INVENTORY
from stocktake.times import parse_time
from tests.faults.scene import GROUP, ITEMS, PROGRESS, SCANS, frozen, metric, page, wait_until_ready
from tests.support import wait_until
from tests.support.records import package, settle

FAUST_COMMIT_SECONDS = 2.8


def test_late_shuffled_and_repeated_records_leave_the_reference_state(scene):
    scene.worker()
    history = scene.records(240) * 2
    scene.random.shuffle(history)
    assert [each["collected_at"] for each in history] != sorted(each["collected_at"] for each in history)
    newest = {}
    for start in range(0, len(history), 120):
        scene.send(part := history[start : start + 120])
        settle(scene.stack)
        for each in part:
            if each["mode"] == "snapshot":
                agent = each["origin"]["agent_id"]
                newest[agent] = max(newest.get(agent, 0), parse_time(each["collected_at"]))
        lines = scene.sql(
            "SELECT agent_id, toUnixTimestamp64Nano(scanned_at) FROM asset_inventory_scans"
            " WHERE tenant_id = %(tenant)s"
        )
        assert dict(lines) == newest

    now = time.time_ns()
    scene.send([scene.record("tie", [package("both", v), package(f"only-{v}")], at=now) for v in "21"])
    scene.check()
    tied = "SELECT name, version FROM current_packages WHERE agent_id = concat(%(tenant)s, '-tie') ORDER BY 1"
    assert scene.sql(tied) == [("both", "1"), ("only-1", "1"), ("only-2", "1")]


def test_sigterm_in_mid_batch_commits_nothing_and_leaves_the_group(scene):
    worker = scene.worker()
    settle(scene.stack)
    trap = scene.proxy.stall(ITEMS)
    scene.send()
    trap.wait()
    time.sleep(2 * FAUST_COMMIT_SECONDS)  # Faust has acknowledged the batch, and would commit it by now.

    worker.terminate()

    assert worker.wait(30) == 0  # The insert is still held, and the driver would wait for 120 s.
    assert scene.shares() == {}
    committed = scene.committed()
    assert all(committed.get(partition, 0) <= offset for partition, offset in scene.good)
    scene.worker()
    scene.check()


@pytest.mark.parametrize(
    ("point", "has_items", "has_scans"),
    [
        pytest.param(ITEMS, False, False, id="before-items", marks=pytest.mark.slow),
        pytest.param(SCANS, True, False, id="before-scans"),
        pytest.param(PROGRESS, True, True, id="before-commit", marks=pytest.mark.slow),
    ],
)
def test_kill_9_in_mid_batch_loses_nothing(scene, point, has_items, has_scans):
    worker = scene.worker()
    settle(scene.stack)
    trap = scene.proxy.stall(point)
    scene.send(scene.records(30))
    trap.wait()

    worker.kill()
    worker.wait()
    trap.release(forward=False)

    assert bool(scene.count("asset_inventory")) == has_items
    assert bool(scene.count("asset_inventory_scans")) == has_scans
    scene.check_order()
    scene.worker()
    scene.check()


@pytest.mark.slow
def test_a_frozen_worker_writes_harmlessly_when_it_wakes_and_rejoins(scene):
    sleeper = scene.worker()
    settle(scene.stack)
    trap = scene.proxy.stall(ITEMS)
    scene.send()
    trap.wait()

    with frozen(sleeper.pid):
        other = scene.worker()
        scene.wait_for_sharing(other)
        scene.send()
        scene.check()
        stale = scene.proxy.stall(PROGRESS)
        trap.release()

    stale.wait()
    stale.release()
    scene.wait_for_sharing(sleeper, other)
    before = metric(sleeper, "stored_total")
    scene.send()
    scene.check()
    wait_until(lambda: metric(sleeper, "stored_total") > before)


@pytest.mark.slow
def test_workers_join_and_leave_under_load(scene):
    with scene.load():
        first = scene.worker()
        for _ in range(2):
            second = scene.worker()
            scene.wait_for_sharing(first, second)
            wait_until(lambda second=second: metric(second, "stored_total"))
            scene.check_order()
            first.terminate()
            assert first.wait(30) == 0
            scene.check_order()
            first = second
    scene.check()


@pytest.mark.slow
def test_added_partitions_are_taken_up_and_hosts_that_move_stay_right(scene):
    scene.worker()
    before = {each["origin"]["agent_id"]: place.partition for place, each in _sent(scene)}
    count = len(asyncio.run(progress.extents(scene.stack.broker, INVENTORY)))

    scene.admin("create_partitions", {INVENTORY.name: NewPartitions(count + 2)})
    wait_until(lambda: len(asyncio.run(progress.extents(scene.stack.broker, INVENTORY))) > count)

    after = {each["origin"]["agent_id"]: place.partition for place, each in _sent(scene)}
    assert after != before and max(after.values()) >= count
    scene.check()


@pytest.mark.slow
def test_a_worker_that_its_group_rejects_says_so_and_joins_once_it_can(scene):
    """Another program in the group, with another way to share partitions, is a fatal error to aiokafka."""

    async def occupy_the_group():
        options = connection_options(scene.stack.broker) | {"enable_auto_commit": False}
        options |= {"group_id": GROUP, "partition_assignment_strategy": [RangePartitionAssignor]}
        async with AIOKafkaConsumer(INVENTORY.name, **options):
            worker = scene.spawn_worker()
            await asyncio.to_thread(wait_until, lambda: "Inconsistent" in page(worker, "/readyz")[1])
        return worker

    worker = asyncio.run(occupy_the_group())

    wait_until_ready(worker)
    scene.check()


def _sent(scene):
    records = scene.records()
    return zip(scene.send(records), records, strict=True)
