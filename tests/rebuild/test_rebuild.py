import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from stocktake.inventory import wire
from stocktake.inventory.fold import Folder
from stocktake.stores.clickhouse import carry, schema, writes
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.streams import progress
from stocktake.streams.backdated import publish_backdated
from stocktake.streams.quarantine import read_entries, redrive
from stocktake.streams.rebuild import rebuild_inventory
from stocktake.streams.sink import Message
from stocktake.streams.topics import BUNDLE_QUARANTINE, BUNDLES, INVENTORY, INVENTORY_QUARANTINE
from stocktake.times import DAY
from tests.rebuild.support import count_messages, current, everything, history, make_anew, rebuild, trim
from tests.registry.making import bundle, chain, run_sql, stored_state
from tests.support import wait_until
from tests.support.records import as_json, package, publish, query, record, settle
from tests.support.reference import current_packages

AGENTS = [f"host-{number}" for number in range(12)]


def rebuild_here(site):
    work = rebuild_inventory(
        site.broker, site.clickhouse, lambda *_: None, accept_loss=False, grace_seconds=0
    )
    return asyncio.run(work)


def generations(site):
    return [name for (name,) in query(site, "SHOW TABLES LIKE 'holdings%'")]


def test_a_rebuild_gives_the_workers_rows_and_undoes_damage(site):
    publish(site, records := history(AGENTS))
    site.worker("inventory")
    settle(site)
    site.end_spawned()
    before = everything(site.clickhouse)
    changes = site.json("changes")
    query(site, "ALTER TABLE asset_inventory_g1 UPDATE version = 'wrong' WHERE 1 SETTINGS mutations_sync = 1")

    done = rebuild(site)

    assert done.stderr == "Rebuilt the inventory: replayed 48 records.\n"
    assert everything(site.clickhouse) == before
    assert current(site.clickhouse) == current_packages(records)
    assert site.json("changes") == changes and len(changes) == 7 * len(AGENTS)
    assert generations(site) == ["holdings_g2"]


def test_it_works_whatever_is_gone(site):
    publish(site, history(AGENTS))
    rebuild_here(site)
    before = everything(site.clickhouse)

    for damage in (
        "DROP TABLE asset_inventory_g2",
        "ALTER TABLE holdings_g3 DROP COLUMN times",
        "DROP TABLE generations",
        "DROP DATABASE stocktake",
    ):
        query(site, damage)
        rebuild_here(site)
        assert everything(site.clickhouse) == before, damage
        assert len(generations(site)) == 1


def test_answers_stay_whole_while_workers_write_and_readers_read(site):
    publish(site, records := history(AGENTS))
    site.worker("inventory")
    settle(site)
    stop = threading.Event()

    def keep_sending():
        for version in count():
            scans = [
                record("acme", each, [package("bash"), package("live", f"{version}")]) for each in AGENTS
            ]
            publish(site, scans)
            records.extend(scans)
            if stop.wait(0.1):
                return

    def keep_reading():
        newest = {}
        while not stop.wait(0.02):
            rows = current(site.clickhouse)
            assert {agent for agent, name, _ in rows if name == "bash"} == set(AGENTS)
            seen = {agent: int(version) for agent, name, version in rows if name == "live"}
            assert all(seen[agent] >= version for agent, version in newest.items())
            newest = seen
        return newest

    with ThreadPoolExecutor() as pool:
        sending, reading = pool.submit(keep_sending), pool.submit(keep_reading)
        try:
            site.run("rebuild", "--grace", "2s")
            wait_until(lambda: asyncio.run(progress.members(site.broker, "inventory-projector-g2")))
        finally:
            stop.set()
    sending.result()
    settle(site)

    assert reading.result()
    assert current(site.clickhouse) == current_packages(records)
    assert query(site, "SELECT count() FROM asset_inventory_records") == [(len(records),)]
    assert generations(site) == ["holdings_g2"]


def test_a_rebuild_that_is_ahead_of_a_worker_leaves_it_to_quarantine(site):
    worker = site.worker("inventory")
    wait_until(lambda: asyncio.run(progress.members(site.broker, "inventory-projector")))
    worker.send_signal(signal.SIGSTOP)
    try:
        publish(site, [("junk", b"{not a record"), *history(["fine"])])
        rebuilding = site.spawn("rebuild", "--grace", "2s")
        wait_until(lambda: len(generations(site)) == 2)
        time.sleep(1)  # For it to reach the bad record. The outcome must be the same if it has not.
    finally:
        worker.send_signal(signal.SIGCONT)

    assert rebuilding.wait() == 0, rebuilding.log.read_text()
    assert count_messages(site, INVENTORY_QUARANTINE) == 1


def test_what_left_the_topic_is_carried_over_and_nothing_else(site):
    places = publish(site, history(AGENTS))
    publish(site, history(["kept"]))
    rebuild_here(site)
    before = everything(site.clickhouse)
    trim(site, places[:30])
    damage = "UPDATE name = 'wrong' WHERE agent_id = 'kept' SETTINGS mutations_sync = 1"
    query(site, f"ALTER TABLE asset_inventory_g2 {damage}")

    done = rebuild(site)

    assert "replayed 22 records, carried over 30 that the topic no longer holds" in done.stderr
    assert everything(site.clickhouse) == before


def test_a_scan_that_was_repeated_over_months_is_carried_over_in_each(site):
    now = time.time_ns()
    versions = {130: "1", 100: "2", 70: "1", 35: "1", 0: "1"}
    scans = [
        record("acme", "a", [package("curl", each)], at=now - days * DAY) for days, each in versions.items()
    ]
    places = publish(site, scans)
    rebuild_here(site)
    before = everything(site.clickhouse)
    trim(site, places)

    assert rebuild_here(site).carried == 5
    assert everything(site.clickhouse) == before
    assert [row["after"] for row in site.json("changes", "--since", "200d")] == ["2", "1"]


def test_records_that_count_as_received_before_the_topic_began_are_not_taken_for_gone(site):
    asyncio.run(publish_backdated(site.broker, [wire.decode(as_json(each)) for each in history(AGENTS)]))
    rebuild_here(site)
    before = everything(site.clickhouse)
    query(site, "ALTER TABLE asset_inventory_g2 UPDATE name = 'wrong' WHERE 1 SETTINGS mutations_sync = 1")

    assert rebuild_here(site).carried == 0
    assert everything(site.clickhouse) == before


def test_what_a_restored_broker_lost_from_the_middle_is_carried_over(site):
    [(partition, offset), *_] = publish(site, history(["kept"]))
    rebuild_here(site)
    # Stored from offsets that the broker has since given to other messages.
    now = time.time_ns()
    lost = [
        Message(partition, offset + 1, now, None, as_json(each), [], now) for each in history(["lost"])[:1]
    ]
    with ClickHouse(site.clickhouse) as store:
        writes.write(store, schema.Generation(2), Folder().fold(lost)[0], {})
    before = everything(site.clickhouse)

    assert rebuild_here(site).carried == 1
    assert everything(site.clickhouse) == before


def test_a_stored_record_that_the_replay_now_refuses_is_not_carried_over(site, monkeypatch):
    publish(site, [record("acme", "ahead", [package("a")], at=time.time_ns() + DAY)])
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("stocktake.inventory.record.MAX_CLOCK_SKEW", 2 * DAY)
        rebuild_here(site)
    assert current(site.clickhouse)

    outcome = rebuild_here(site)

    assert (outcome.quarantined, outcome.carried, current(site.clickhouse)) == (1, 0, set())


def test_a_topic_made_anew_loses_nothing(site):
    without_holdings = [
        record("acme", "other", [], kind="user"),
        record("acme", "other", [{"pid": 1, "name": "init"}], kind="process"),
    ]
    publish(site, (old := history(AGENTS)) + without_holdings)
    rebuild_here(site)
    before = everything(site.clickhouse)
    make_anew(site, INVENTORY)
    assert rebuild_here(site).carried == len(old) + 2
    assert everything(site.clickhouse) == before

    publish(site, new := history(AGENTS[:6], days_ago=range(6, 0, -1)))  # Past the old offsets.
    outcome = rebuild_here(site)

    assert (outcome.replayed, outcome.carried) == (len(new), len(old) + 2)
    assert current(site.clickhouse) == current_packages(old + new)


def test_it_stops_and_says_what_would_be_lost(site):
    places = publish(site, history(["gone"]))
    publish(site, kept := history(["kept"]))
    trim(site, places)
    unread = rebuild(site, check=False)
    query(site, "DROP TABLE asset_inventory_g1")
    dropped = rebuild(site, check=False)

    assert (unread.returncode, dropped.returncode) == (1, 1)
    assert "the tables lack up to 4 of them" in unread.stderr
    assert "its first 4 messages" in dropped.stderr and "asset_inventory_g1" in dropped.stderr
    assert generations(site) == ["holdings_g1"]
    assert "Lost: " in rebuild(site, "--accept-loss").stderr
    assert current(site.clickhouse) == current_packages(kept)


@pytest.mark.parametrize("table", ["catalog", "holdings", "asset_inventory_records", "asset_inventory"])
def test_a_host_whose_scan_was_lost_is_not_said_to_have_nothing(site, table):
    places = publish(site, [record("acme", "gone", [package("curl")])])
    publish(site, [record("acme", "kept", [package("vim")])])
    rebuild_here(site)
    trim(site, places)
    query(site, f"DROP TABLE {table}_g2")

    rebuild(site, "--accept-loss")

    assert [row["agent_id"] for row in site.json("find", "curl", "--missing")] == ["kept"]


def test_nothing_is_quarantined_twice_or_brought_back_after_a_redrive(site):
    early = record("acme", "fast-clock", [package("bash")], at=time.time_ns() + DAY)
    publish(site, [("junk", b"{not a record"), early, *history(["fine"])])
    assert rebuild_here(site).quarantined == 2
    entries = asyncio.run(read_entries(site.broker, INVENTORY))
    asyncio.run(redrive(site.broker, entries[:1], now=False, on_sent=lambda _: None))
    assert rebuild_here(site).quarantined == 1  # The redriven copy is refused in its turn.
    before = count_messages(site, INVENTORY_QUARANTINE), asyncio.run(read_entries(site.broker, INVENTORY))

    assert rebuild_here(site).quarantined == 0
    site.worker("inventory")  # It starts where the rebuild stopped.
    publish(site, history(["fine", "junk", "fast-clock"]))
    settle(site)

    after = count_messages(site, INVENTORY_QUARANTINE), asyncio.run(read_entries(site.broker, INVENTORY))
    assert after == before and len(after[1]) == 2


@pytest.mark.parametrize(
    ("owner", "step"), [(carry.Carrier, "carry"), (schema, "publish"), (schema, "drop_generation")]
)
def test_an_interrupted_rebuild_carries_on(site, monkeypatch, owner, step):
    places = publish(site, history(AGENTS))
    rebuild_here(site)
    trim(site, places[:12])
    before = everything(site.clickhouse)
    original = getattr(owner, step)

    def interrupted(first, generation, *_):
        if step == "drop_generation" and generation.number == 3:  # Clearing the way for the new tables.
            return original(first, generation)
        raise RuntimeError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(owner, step, interrupted)
        rebuild_here(site)
    schema.migrate(site.clickhouse)
    assert everything(site.clickhouse) == before
    outcome = rebuild_here(site)

    assert outcome.replayed == (36 if step == "drop_generation" else 0)
    assert everything(site.clickhouse) == before
    assert len(generations(site)) == 1


@pytest.mark.slow
def test_a_second_rebuild_is_refused_until_the_first_is_dead(site):
    publish(site, records := history(AGENTS))
    first = site.spawn("rebuild", "--grace", "1h")
    wait_until(lambda: current(site.clickhouse))

    second = rebuild(site, check=False)
    first.kill()
    rebuild(site)

    assert (second.returncode, second.stderr) == (1, "error: another rebuild of the inventory is running\n")
    assert current(site.clickhouse) == current_packages(records)
    assert generations(site) == ["holdings_g3"]


def test_bundles_are_replayed_in_the_order_they_came_across_partitions(servers):
    for number, event in enumerate(chain("acme", "asset", 8)):
        publish(servers, [(f"sender-{number}", bundle([event]))], topic=BUNDLES)
    publish(servers, [("junk", b"not a bundle")], topic=BUNDLES)
    first = servers.run("rebuild", "--registry")
    before = asyncio.run(stored_state(servers.postgres, "acme"))
    run_sql(servers.postgres, "DROP SCHEMA public CASCADE")
    run_sql(servers.postgres, "CREATE SCHEMA public")

    servers.run("rebuild", "--registry")

    assert first.stderr == "Rebuilt the registry: replayed 8 bundles, quarantined 1.\n"
    assert asyncio.run(stored_state(servers.postgres, "acme")) == before and before[0] == 8
    assert count_messages(servers, BUNDLE_QUARANTINE) == 1

    again = servers.run("rebuild", "--registry")  # The store is level from the start.
    assert "replayed 8 bundles" in again.stderr
