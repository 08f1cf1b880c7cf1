"""Bad records: refused whole, listed, and offered again."""

import asyncio
import random
import time

import pytest

from stocktake.errors import RefusedError, SetupError, UnavailableError
from stocktake.streams import quarantine_index
from stocktake.streams.broker import admin_client
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.quarantine import copy_of, read_entries
from stocktake.streams.sink import Message, Refusal
from stocktake.streams.topics import INVENTORY, INVENTORY_QUARANTINE, QUARANTINE_INDEX, create_topics
from stocktake.times import DAY, SECOND
from tests.faults.scene import metric, wait_until_unready
from tests.rebuild.support import count_messages
from tests.support import wait_until
from tests.support.records import package, publish, settle


def test_bad_records_are_refused_whole_and_their_neighbours_land(scene):
    worker = scene.worker()
    items = [package(f"p{number}") for number in range(10_000)]
    items[7_654]["name"] = ""
    largest = b"\xff" + scene.random.randbytes(INVENTORY.max_message_bytes - 1024)
    cases = {
        "garbage": (b"\xff\xfe", "undecodable", ""),
        "tombstone": (None, "undecodable", ""),
        "largest": (largest, "undecodable", ""),
        "one-item": (scene.record("one-item", items), "contract_violation", "items[7654]"),
        "no-items": (scene.record("no-items", [], mode="delta"), "contract_violation", "items"),
    }
    places = {}
    for name, (value, _, _) in cases.items():
        scene.send([scene.record(name, [package("before")])])
        places[name] = scene.send_bad(name, value)
        scene.send([scene.record(name, [package("after")], mode="delta")])

    scene.check()

    for name, (_, reason, where) in cases.items():
        entry = scene.quarantined()[places[name]]
        assert (entry.topic, entry.reason) == (INVENTORY, reason) and where in entry.detail
    [row] = scene.stack.json("quarantine", "list", "--agent", scene.agent("largest"))
    assert (row["topic"], row["partition"], row["offset"]) == (INVENTORY.name, *places["largest"])
    assert row["size"] == len(largest)
    assert len(scene.stack.json("quarantine", "list", "--tenant", scene.tenant)) == 2
    assert metric(worker, "refused_by_total", agent=scene.agent("garbage")) == 1


def test_a_clock_far_ahead_does_not_pin_the_line_and_a_flood_is_counted(scene):
    worker = scene.worker()
    settle(scene.stack)
    before = metric(worker, "quarantined_total")
    ahead = [scene.record("ahead", [package("pinned")], at=time.time_ns() + 400 * DAY) for _ in range(300)]
    scene.bad |= dict.fromkeys(publish(scene.stack, ahead), scene.agent("ahead"))
    scene.send([scene.record("ahead", [package("true")])])
    scene.send([scene.record("nearly", [package("kept")], at=time.time_ns() + 240 * SECOND)])

    scene.check()

    assert {entry.reason for entry in scene.quarantined().values()} == {"future"}
    assert metric(worker, "quarantined_total") == before + 300
    assert metric(worker, "refused_total", reason="future") == 300


def test_redrive_judges_by_first_arrival_unless_told_and_offers_nothing_twice(scene):
    def redrive(*options):
        done = scene.stack.run("quarantine", "redrive", "--tenant", scene.tenant, *options)
        settle(scene.stack)
        return done.stderr

    scene.worker()
    # Over the limit of five minutes now, and under it a moment later.
    due = time.time_ns() + 4 * SECOND
    early = scene.record("early", [package("a")], at=due + 300 * SECOND)
    place = scene.send_bad("early", early)
    settle(scene.stack)
    [first] = scene.quarantined().values()
    wait_until(lambda: time.time_ns() > due)

    assert "Offered 1 message " in redrive()
    [again] = scene.quarantined().values()
    assert again.as_row() == first.as_row() and again.refused_at > first.refused_at == place

    assert "Offered 1 message " in redrive("--now")
    assert scene.quarantined() == {}
    assert scene.state() == [(scene.agent("early"), "a", "1")]
    assert "Offered 0 messages" in redrive("--now")


def test_an_entry_refused_again_on_a_lower_partition_stays_listed(scene):
    """After partitions are added, a redriven message can land on any of them."""

    async def refuse_on_the_highest_partition():
        message = Message(99, 5, time.time_ns(), scene.agent("moved").encode(), b"\xff", [], 0)
        copy = copy_of(INVENTORY, Refusal(message, RefusedError("undecodable", "", "no"), None))
        async with Publisher(scene.stack.broker) as publisher:
            await publisher.publish(INVENTORY_QUARANTINE, [copy])

    scene.worker()
    asyncio.run(refuse_on_the_highest_partition())
    scene.stack.run("quarantine", "redrive", "--agent", scene.agent("moved"))
    settle(scene.stack)

    assert scene.quarantined()[99, 5].refused_at[0] < 99


def test_a_listing_fetches_only_the_copies_that_have_no_note(own_stack, monkeypatch):
    def copies(*offsets):
        messages = [Message(0, offset, 1, b"web-1", b"\xff" * offset, [], 1) for offset in offsets]
        return [
            copy_of(INVENTORY, Refusal(each, RefusedError("undecodable", "", "no"), None))
            for each in messages
        ]

    async def write():
        async with Publisher(own_stack.broker) as publisher:
            await quarantine_index.set_aside(publisher, INVENTORY_QUARANTINE, copies(*range(1, 301)))
            await publisher.publish(INVENTORY_QUARANTINE, copies(301, 302))  # As if it crashed here.
            await quarantine_index.set_aside(publisher, INVENTORY_QUARANTINE, copies(303))

    async def start_anew():
        async with admin_client(own_stack.broker) as admin:
            await admin.delete_topics([INVENTORY_QUARANTINE.name])
            while INVENTORY_QUARANTINE.name in await admin.list_topics():
                await asyncio.sleep(0.05)
        await create_topics(own_stack.broker)
        async with Publisher(own_stack.broker) as publisher:
            await publisher.publish(INVENTORY_QUARANTINE, copies(400))

    def listed():
        return [
            (entry.offset, entry.size) for entry in asyncio.run(read_entries(own_stack.broker, INVENTORY))
        ]

    fetched, note_of = [], quarantine_index._note_of_record
    monkeypatch.setattr(
        quarantine_index, "_note_of_record", lambda copy: fetched.append(copy) or note_of(copy)
    )
    asyncio.run(write())
    assert listed() == [(offset, offset) for offset in range(1, 304)]
    assert [len(copy.value) for copy in fetched] == [301, 302]
    asyncio.run(start_anew())
    assert listed() == [(400, 400)]


def test_a_refused_message_that_only_fits_compressed_is_still_copied_whole(scene):
    scene.worker()
    roomy = b"\xff" * (2 * INVENTORY_QUARANTINE.max_message_bytes)
    place = scene.send_bad("roomy", roomy)
    scene.check()

    assert scene.quarantined()[place].size == len(roomy)
    assert (
        "Offered 1 message "
        in scene.stack.run("quarantine", "redrive", "--agent", scene.agent("roomy")).stderr
    )


def test_a_message_too_large_for_any_copy_is_listed_and_never_called_redriven(scene):
    message = Message(
        98, 5, time.time_ns(), scene.agent("huge").encode(), scene.random.randbytes(7 << 20), [], 0
    )
    copy = copy_of(INVENTORY, Refusal(message, RefusedError("undecodable", "", "no"), None))

    async def refuse():
        async with Publisher(scene.stack.broker) as publisher:
            await quarantine_index.set_aside(publisher, INVENTORY_QUARANTINE, [copy])

    asyncio.run(refuse())
    done = scene.stack.run("quarantine", "redrive", "--agent", scene.agent("huge"), check=False)

    assert done.returncode == 1 and "Offered 0 messages" in done.stderr and "too large" in done.stderr
    assert "only on its own topic" in scene.quarantined()[98, 5].detail


async def test_a_producer_goes_on_after_the_broker_refuses_one_batch(harmed_stack):
    def message(value):
        return [Outgoing(b"web-1", value, {})]

    async with Publisher(harmed_stack.broker) as publisher:
        [first] = await publisher.publish(INVENTORY_QUARANTINE, message(b"before"))
        with pytest.raises(SetupError):
            await publisher.publish(INVENTORY_QUARANTINE, message(random.Random(0).randbytes(7 << 20)))
        with pytest.raises(UnavailableError):  # Its numbering is now out of step.
            await publisher.publish(INVENTORY_QUARANTINE, message(b"after"))
        [last] = await publisher.publish(INVENTORY_QUARANTINE, message(b"after"))
    assert last.offset == first.offset + 1


@pytest.mark.slow
def test_a_worker_goes_on_without_the_index_and_copies_nothing_twice(scene):
    scene.worker()
    before = count_messages(scene.stack, INVENTORY_QUARANTINE)
    scene.delete_topic(QUARANTINE_INDEX)
    try:
        scene.send_bad("bad", b"\xff")
        settle(scene.stack)
    finally:
        asyncio.run(create_topics(scene.stack.broker))
    assert count_messages(scene.stack, INVENTORY_QUARANTINE) == before + 1
    scene.check()


@pytest.mark.slow
def test_the_offset_waits_while_the_quarantine_topic_is_missing(scene):
    worker = scene.worker()
    scene.send_bad("bad", b"\xff")
    scene.check()
    scene.bad.clear()
    scene.delete_topic(INVENTORY_QUARANTINE)
    try:
        partition, offset = scene.send_bad("bad", b"\xfe")
        scene.send()
        wait_until_unready(worker, "the broker")
        assert scene.committed()[partition] <= offset
        refusal = scene.stack.run("worker", "inventory", check=False)
        assert refusal.returncode == 3 and f"{INVENTORY_QUARANTINE.name} does not exist" in refusal.stderr
    finally:
        asyncio.run(create_topics(scene.stack.broker))
    scene.check()
    assert len(worker.log.read_text().splitlines()) < 200
