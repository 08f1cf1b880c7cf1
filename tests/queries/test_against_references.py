"""Random fleets, delivered shuffled and repeated, against the current view and a plain replay."""

import json
import random
import time
from collections import Counter
from itertools import groupby, pairwise

import pytest

from stocktake.inventory.kinds import PACKAGE
from stocktake.inventory.question import Question
from stocktake.inventory.versions import Range
from stocktake.stores.clickhouse import history, hosts
from stocktake.stores.clickhouse.assets import asset_named
from stocktake.stores.clickhouse.history import changes
from stocktake.stores.clickhouse.host import view
from stocktake.stores.clickhouse.overview import DailyChanges
from stocktake.stores.clickhouse.search import find
from stocktake.stores.exporting import export_items
from stocktake.times import DAY, format_time, parse_time
from tests.support.records import package, record
from tests.support.reference import current_packages

NOW = time.time_ns()
AGENTS = [f"host-{number}" for number in range(12)]
# More names than there are buckets, so that steady and changing packages share one.
STEADY = [package(f"steady-{number}") for number in range(100)]


def random_items(rng):
    items = []
    for name in rng.sample(["openssl", "libssl3", "curl", "kernel", "six"], rng.randint(1, 5)):
        versions = rng.sample("123", rng.randint(1, 3) if name == "kernel" else 1)
        fields = {"source": rng.choice(["openssl", "openssl", "renamed"])} if name == "libssl3" else {}
        fields |= {"manager": "pypi"} if name == "six" else {}
        fields |= {"installed_at": format_time(NOW - rng.randint(500, 501) * DAY)}
        items += [package(name, version, **fields) for version in versions]
    return items


def random_delivery(rng):
    records = []
    for agent in AGENTS:
        snapshots = [random_items(rng) + STEADY for _ in range(3)] + [[]] * (rng.random() < 0.3)
        delta_share = rng.choice([0, 0, 0.3, 0.6, 1])
        for _ in range(rng.randint(1, 12)):
            at = NOW - rng.randint(1, 14) * 5 * DAY  # Few enough times for ties, over three months.
            if rng.random() < delta_share:
                records.append(record("acme", agent, random_items(rng), mode="delta", at=at))
            else:
                records.append(record("acme", agent, rng.choice(snapshots), at=at))
    records += rng.choices(records, k=len(records) // 2)
    rng.shuffle(records)
    return records


def time_of(each):
    return parse_time(each["collected_at"])


def states(records, agent):
    """(time, fully scanned by then, {(name, version): source}) after each scan."""
    own = sorted((each for each in records if each["origin"]["agent_id"] == agent), key=time_of)
    held, scanned = {}, False
    for at, tied in groupby(own, key=time_of):
        parts = list(tied)
        if any(part["mode"] == "snapshot" for part in parts):
            held, scanned = {}, True
        for part in parts:
            named = {item["name"] for item in part["items"]}
            held = {key: source for key, source in held.items() if key[0] not in named}
            held |= {(item["name"], item["version"]): item.get("source", "") for item in part["items"]}
        yield at, scanned, held


def expected_changes(records, since):
    """Each change as the items that left (-) and came (+)."""
    return Counter(
        (agent, at, sign, *key, source)
        for agent in AGENTS
        for (_, scanned, before), (at, _, after) in pairwise(states(records, agent))
        if scanned and at >= since
        for sign, items in (("-", before.items() - after.items()), ("+", after.items() - before.items()))
        for key, source in items
    )


def check_find(tables, records):
    columns = "agent_id, name, version FROM current_packages"
    for question, condition in [
        (Question("*"), "1"),
        (Question("OpenSSL"), "name = 'openssl' OR source = 'openssl'"),
        (
            Question("openssl", Range.parse("<3")),
            "(name = 'openssl' OR source = 'openssl') AND version < '3'",
        ),
        (Question("kern*", Range.parse(">=2")), "name = 'kernel' AND version >= '2'"),
    ]:
        answer = find(tables.inventory, None, question)
        found = [
            (each.host.agent_id, each.entry.item["name"], each.entry.item["version"])
            for each in answer.matches
        ]
        assert found == sorted(tables.store.query(f"SELECT {columns} WHERE {condition}"))
        assert found and all(one.key < other.key for one, other in pairwise(answer.matches))
    scanned = {each["origin"]["agent_id"] for each in records if each["mode"] == "snapshot"}
    assert {host.agent_id for host in answer.searched} == scanned
    assert {host.agent_id for host in answer.unknown} == set(AGENTS) - scanned
    assert answer.managers == dict(
        tables.store.query(
            """SELECT manager, uniqExact(agent_id) FROM current_packages
            WHERE scanned_at IS NOT NULL GROUP BY manager"""
        )
    )
    exported = map(json.loads, "".join(export_items(tables.inventory, None, "jsonl")).splitlines())
    assert [(row["agent_id"], row["name"], row["version"]) for row in exported] == sorted(
        current_packages(records)
    )


def check_changes(tables, records):
    for since in (0, NOW - 35 * DAY, NOW - 7 * DAY):
        found = changes(tables.inventory, None, since)
        assert Counter(
            (change.host.agent_id, change.step.at, sign, item["name"], item["version"], item["source"])
            for change in found
            for sign, item in (("-", change.difference.before), ("+", change.difference.after))
            if item
        ) == expected_changes(records, since)
        assert all(one.key < other.key for one, other in pairwise(found))
    assert expected_changes(records, 0)


def check_daily_counts(tables, daily):
    listed = Counter(
        (format_time(change.step.at)[:10], change.difference.change)
        for change in changes(tables.inventory, None, (NOW // DAY - 49) * DAY)
    )
    days = daily.count(tables.inventory, None, 50)
    assert (
        Counter({(day.day, change): getattr(day, change) for day in days for change in day._fields[1:]})
        == listed
    )


def check_past_states(tables, records, rng):
    for agent in rng.sample(AGENTS, 4):
        asset, past_states = asset_named(tables.inventory, agent), list(states(records, agent))
        assert view(tables.inventory, asset, PACKAGE, at=past_states[0][0] - 1).state is None
        at, scanned, held = rng.choice(past_states)
        past = view(tables.inventory, asset, PACKAGE, at=at + rng.randint(0, 1))
        assert past.is_known == scanned
        assert [(each.item["name"], each.item["version"]) for each in past.items] == sorted(held)
        baseline = min((at for at, scanned, _ in past_states if scanned), default=NOW)
        for each in past.items:
            first = min(
                at for at, _, held in past_states if any(name == each.item["name"] for name, _ in held)
            )
            assert past.first_seen(each).item == (first, first <= baseline)


@pytest.mark.parametrize("seed", range(5))
def test_answers_agree_with_references_before_and_after_merges(tables, seed, monkeypatch):
    if seed % 2:  # As for a large fleet.
        monkeypatch.setattr(history, "_STEPS_WORTH_TWO_PASSES", 0)
        monkeypatch.setattr(history, "_STEPS_PER_QUERY", 20)
        monkeypatch.setattr(hosts, "_MOST_LISTED", 1)
    rng = random.Random(seed)
    records = random_delivery(rng)
    daily = DailyChanges()
    for start in range(0, len(records), 25):
        tables.deliver(records[start : start + 25], protobuf=lambda _: rng.random() < 0.3)
        check_daily_counts(tables, daily)  # What it remembers must survive scans that arrive late.
    for _ in range(2):
        check_find(tables, records)
        check_changes(tables, records)
        check_past_states(tables, records, rng)
        tables.merge()
