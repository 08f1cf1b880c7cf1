"""The shortcuts that keep a year of records from being read must not change an answer."""

import random
import time

import pytest

from stocktake.inventory.question import Question
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse.assets import assets
from stocktake.stores.clickhouse.history import changes
from stocktake.stores.clickhouse.search import find
from stocktake.stores.clickhouse.trust import assess
from stocktake.times import DAY, month_of_day
from tests.support.records import package, record

NOW = time.time_ns()
AGENTS = [f"host-{number:02}" for number in range(60)]
PACKAGES = [package(f"p{number}") for number in range(30)]


def random_scans(rng, agent):
    """Return its records, and (time, size) for each full scan since its last retirement."""
    records, scans = [], []
    last, every = rng.choice([0, 0, 0, 5, 40]), rng.choice([1, 1, 3, 7, 20])
    parts, size = rng.choice([1, 1, 3]), 10
    for days_ago in reversed(range(last, last + rng.choice([3, 30, 60]), every)):
        at, chance = NOW - days_ago * DAY, rng.random()
        if chance < 0.03:
            records.append(record("acme", agent, [], at=at, collection={"collector": RETIRE_COLLECTOR}))
            scans = []
        elif chance < 0.1:
            records.append(record("acme", agent, PACKAGES[:1], at=at, mode="delta"))
        else:
            if chance < 0.2 or (days_ago == last and chance < 0.5):
                parts, size = rng.choice([(1, 0), (1, 4), (1, 5), (1, 10), (1, 10), (3, 10)])
            for part in range(parts):
                mode = rng.choice(["snapshot", "delta"]) if part else "snapshot"
                records.append(record("acme", agent, PACKAGES[part * size :][:size], at=at, mode=mode))
            scans.append((at, parts * size))
    return records, scans


def expected_flag(scans):
    *earlier, (at, remaining) = scans or [(0, 0)]
    peak = max((size for then, size in earlier if then >= at - 7 * DAY or then == earlier[-1][0]), default=0)
    return [f"package scan shrank from {peak} to {remaining}"] if remaining * 2 < peak else []


@pytest.mark.parametrize("seed", range(3))
def test_shrinking_is_flagged_in_the_fleet_as_for_named_assets(tables, seed):
    rng = random.Random(seed)
    fleet = {agent: random_scans(rng, agent) for agent in AGENTS}
    records = [each for own, _ in fleet.values() for each in own]
    tables.deliver(records)
    tables.deliver(rng.sample(records, 30))

    expected = {agent: expected_flag(scans) for agent, (_, scans) in fleet.items()}
    assert 5 < sum(map(len, expected.values())) < 40
    for agents in (None, AGENTS):
        assert {
            each.asset.agent_id: [flag.detail for flag in each.flags if flag.code == "shrunk"]
            for each in assess(tables.inventory, None, agents, retired=True)
        } == expected


def test_assets_are_named_from_the_projection(tables, monkeypatch):
    tables.deliver([record("acme", "a", PACKAGES, at=NOW - days_ago * DAY) for days_ago in range(40)])
    query, plan = tables.store.query, []

    def explained(sql, *arguments, **options):
        plan.extend(line for (line,) in query(f"EXPLAIN {sql}", *arguments))
        return query(sql, *arguments, **options)

    monkeypatch.setattr(tables.store, "query", explained)
    assert [asset.last_seen for asset in assets(tables.inventory)] == [NOW]
    assert any("ReadFromMergeTree (senders)" in line for line in plan)


def test_a_scan_that_repeats_a_delta_still_shows_what_left(tables):
    tables.deliver(
        [
            record("acme", "a", PACKAGES[:2], at=NOW - 30 * DAY),
            record("acme", "a", PACKAGES[:1], at=NOW - 2 * DAY, mode="delta"),
            record("acme", "a", PACKAGES[:1], at=NOW),
        ]
    )
    [change] = changes(tables.inventory, None, NOW - DAY)
    assert (change.difference.change, change.difference.item["name"]) == ("removed", "p1")


@pytest.mark.parametrize("offset", [-1, 0])
def test_scans_at_the_turn_of_a_month_are_compared(tables, offset):
    earlier, later = (month_of_day(NOW // DAY - days_ago) * DAY + offset for days_ago in (100, 10))
    tables.deliver(
        [record("acme", "a", PACKAGES[:2], at=earlier), record("acme", "a", PACKAGES[1:3], at=later)]
    )
    found = [change.difference for change in changes(tables.inventory, None, later)]
    assert [(each.change, each.item["name"]) for each in found] == [("removed", "p0"), ("added", "p2")]


def test_an_operator_can_delete_records_despite_the_projection(tables):
    tables.deliver([record("acme", agent, PACKAGES) for agent in "ab"])
    tables.merge()
    for table in ("asset_inventory_scans", "asset_inventory_records"):
        tables.inventory.query(f"DELETE FROM {table}${{g}} WHERE agent_id = 'a'", {})
    assert [asset.agent_id for asset in assets(tables.inventory)] == ["b"]


def test_a_search_counts_every_listed_asset_whose_records_have_expired(tables):
    tables.deliver(
        [
            record("acme", "only-deltas", PACKAGES, at=NOW - 365 * DAY - 1, mode="delta"),
            record("acme", "stuck-clock", PACKAGES, at=NOW - 900 * DAY),
        ]
    )
    tables.merge()
    answer = find(tables.inventory, None, Question("p0", seen_within=DAY))
    assert [host.agent_id for host in answer.unknown] == ["only-deltas", "stuck-clock"]
    assert not answer.matches
