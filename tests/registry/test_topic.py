import asyncio
import json

import pytest

from stocktake.errors import UnavailableError
from stocktake.stores.postgres import deliveries
from stocktake.stores.postgres.connection import connect
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.quarantine import read_entries
from stocktake.streams.registry_sink import RegistrySink
from stocktake.streams.sink import Message
from stocktake.streams.topics import BUNDLES
from tests.registry.making import CASES, VECTORS, bundle, chain, run_sql, stored_state
from tests.support import wait_until


async def test_every_vector_has_its_stated_outcome_through_the_topic(workers):
    sent = [(case, step) for case in CASES for step in case["steps"]]
    messages = [
        Outgoing(case["name"].encode(), (VECTORS / step["file"]).read_bytes(), {}) for case, step in sent
    ]
    async with Publisher(workers.broker) as publisher:
        places = await publisher.publish(BUNDLES, messages)

    async with connect(workers.postgres) as connection, asyncio.timeout(180):
        for partition, offset in places:
            while (await deliveries.positions(connection)).get(partition, 0) <= offset:
                await asyncio.sleep(0.1)
        counts = [await deliveries.counts(connection, *place) for place in places]
    reasons = {
        (each.partition, each.offset): each.reason for each in await read_entries(workers.broker, BUNDLES)
    }

    for (_, step), place, counted in zip(sent, places, counts, strict=True):
        if step["outcome"] == "applied":
            assert (counted, reasons.get(place)) == ((step["appended"], step["skipped"]), None), step["file"]
        else:
            assert (counted, reasons.get(place)) == (None, step["code"].replace("-", "_")), step["file"]
    for case in CASES:
        last = case["steps"][-1]
        assert await stored_state(workers.postgres, case["tenant_id"]) == (
            last["stored_events"],
            last["states"],
        )


def test_a_bundle_that_came_early_goes_through_when_redriven(workers, tenant, save):
    first, second = (save(f"{n}.json", bundle([each])) for n, each in enumerate(chain(tenant, "a", 2)))

    early = workers.run("bundle", "publish", second, "--wait", "--format", "json", check=False)
    [applied] = workers.json("bundle", "publish", first, "--wait")
    workers.run("quarantine", "redrive", "--tenant", tenant)

    assert (early.returncode, json.loads(early.stdout)[0]["reason"]) == (1, "missing_predecessor")
    assert (applied["outcome"], applied["appended"]) == ("applied", 1)
    wait_until(lambda: asyncio.run(stored_state(workers.postgres, tenant))[0] == 2)
    assert workers.json("quarantine", "list", "--tenant", tenant) == []


async def test_a_write_repeated_after_a_lost_reply_changes_nothing(database):
    sink, refused = RegistrySink(database), []
    accepted = sink.prepare([Message(0, 7, 0, b"k", bundle(chain("t", "a", 3)), [], 0)]).accepted

    async def quarantine(refusals):
        refused.extend(refusals)

    for _ in range(2):
        await sink.write(accepted, {0: 8}, quarantine)

    assert (refused, await sink.positions(), (await stored_state(database, "t"))[0]) == ([], {0: 8}, 3)


async def test_no_position_passes_a_refusal_that_could_not_be_quarantined(database):
    sink, (first, _, third) = RegistrySink(database), chain("t", "a", 3)
    messages = [
        Message(0, offset, 0, b"k", bundle([each]), [], 0) for offset, each in enumerate([first, third])
    ]

    async def broken(refusals):
        raise UnavailableError("the broker", "it is down")

    with pytest.raises(UnavailableError):
        await sink.write(sink.prepare(messages).accepted, {0: 2}, broken)

    assert await sink.positions() == {0: 1}


@pytest.mark.slow
def test_postgres_being_down_quarantines_nothing(own_stack, save):
    worker = own_stack.worker("registry")
    with own_stack.stopped("postgres"):
        own_stack.run("bundle", "publish", save("a.json", bundle(chain("t", "a", 3))))
        wait_until(lambda: "cannot reach Postgres" in worker.log.read_text())

    wait_until(lambda: len(run_sql(own_stack.postgres, "SELECT FROM asset_registry_events")) == 3)
    assert own_stack.json("quarantine", "list") == []
