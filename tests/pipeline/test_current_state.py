"""Records through the real broker, worker and ClickHouse."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stocktake.inventory.kinds import KINDS, Type
from stocktake.times import DAY, HOUR
from tests.support.records import as_json, as_protobuf, package, publish, query, record, settle
from tests.support.reference import current_packages

NOW = time.time_ns() - HOUR


def current(stack, tenant):
    found = query(
        stack, "SELECT agent_id, name, version FROM current_packages WHERE tenant_id = %(t)s", t=tenant
    )
    assert len(found) == len(set(found))
    return set(found)


def random_history(rng, tenant, agent):
    """Few times, names and versions, so that ties, variants and repeats are common."""
    history = []
    for _ in range(rng.randint(1, 8)):
        items = [package(rng.choice("abcd"), rng.choice("123")) for _ in range(rng.randint(0, 5))]
        if history and rng.random() < 0.3:
            items = rng.choice(history)["items"]
        mode = rng.choice(["snapshot", "delta"]) if items else "snapshot"
        history.append(record(tenant, agent, items, mode=mode, at=NOW + rng.randrange(5)))
    return history + rng.choices(history, k=3)


@pytest.mark.parametrize("seed", range(3))
def test_late_repeated_shuffled_tied_and_empty_records_give_the_references_items(workers, tenant, seed):
    rng = random.Random(seed)
    delivered = [each for number in range(150) for each in random_history(rng, tenant, f"host-{number}")]
    rng.shuffle(delivered)
    for start in range(0, len(delivered), 300):
        publish(
            workers, delivered[start : start + 300], lambda value: rng.choice([as_json, as_protobuf])(value)
        )
        settle(workers)
        assert current(workers, tenant) == current_packages(delivered[: start + 300])
    query(workers, "OPTIMIZE TABLE asset_inventory_g1 FINAL")
    assert current(workers, tenant) == current_packages(delivered)


def sample(field):
    return {
        Type.TEXT: f"{field.name[:8]} é'\\\0" + "x" * (field.max_bytes - 16),
        Type.UINT32: 2**32 - 1,
        Type.UINT64: 2**64 - 1,
        Type.TIME: "1969-12-31T23:59:59.123456789Z",
        Type.ENUM: (field.choices or [""])[-1],
        Type.TEXT_LIST: ["wheel", "adm"],
        Type.ADDRESS_LIST: ["10.0.0.1/8", "::1"],
    }[field.type]


def test_every_field_of_every_kind_comes_back_the_same_from_both_encodings(workers, tenant):
    items = {name: {field.name: sample(field) for field in kind.fields} for name, kind in KINDS.items()}
    for encode in (as_json, as_protobuf):
        publish(
            workers,
            [record(tenant, encode.__name__, [item], kind=kind, at=NOW) for kind, item in items.items()],
            encode,
        )
    settle(workers)
    for agent in ("as_json", "as_protobuf"):
        shown = workers.json("show", agent, "--tenant", tenant)
        assert {row["kind"]: {name: row[name] for name in items[row["kind"]]} for row in shown} == items
    views = query(
        workers, "SELECT name FROM system.tables WHERE database = currentDatabase() AND name LIKE 'current%'"
    )
    counts = {
        view: query(workers, f"SELECT count() FROM {view} WHERE tenant_id = %(t)s", t=tenant)
        for (view,) in views
    }
    assert counts.pop("current_items") == [(16,)]
    assert list(counts.values()) == [[(2,)]] * 8


def test_the_specifications_own_query_works(workers, tenant):
    scans = [[package("curl", "1"), package("gone")], [package("curl", "2")]]
    publish(workers, [record(tenant, "a", items, at=NOW + step) for step, items in enumerate(scans)])
    settle(workers)
    found = query(
        workers,
        """SELECT item_id, version FROM asset_inventory FINAL WHERE tenant_id = %(t)s AND kind = 'package'
        AND last_seen >= (SELECT max(scanned_at) FROM asset_inventory_scans FINAL WHERE tenant_id = %(t)s)""",
        t=tenant,
    )
    assert found == [("a232cc002c99c96b02cdad3672325f0a1d273eafea3b0f62ec289103d37ce1d7", "2")]
    assert query(
        workers, "SELECT sum(items) FROM asset_inventory_records WHERE tenant_id = %(t)s", t=tenant
    ) == [(3,)]


def test_an_expired_scan_reads_as_unknown_and_deltas_alone_as_never_scanned(workers, tenant):
    publish(
        workers,
        [
            record(tenant, "a", [package("old")], at=NOW - 366 * DAY),
            record(tenant, "a", [package("older")], at=-(10**18)),
            record(tenant, "a", [{"name": "init", "pid": 1}], kind="process", at=NOW - 31 * DAY),
            record(tenant, "a", [{"name": "sshd"}], kind="service", at=NOW - 364 * DAY),
            record(tenant, "a", [{"name": "root"}], kind="user", mode="delta"),
        ],
    )
    settle(workers)
    assert [row["name"] for row in workers.json("show", "a", "--tenant", tenant)] == ["sshd", "root"]
    shown = workers.run("show", "a", "--tenant", tenant).stdout
    assert "package: unknown" in shown
    assert "process: unknown" in shown
    assert "user: 1 item, never fully scanned" in shown


def test_a_host_never_reads_as_empty_while_it_is_rescanned(workers, tenant):
    def rescan(steps):
        for step in steps:
            publish(workers, [record(tenant, "a", [package(f"p{step}")], at=NOW + step)])
            settle(workers)

    rescan([0])
    seen = []
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(rescan, range(1, 8))
        while not writing.done():
            seen.append(current(workers, tenant))
        writing.result()
    assert all(seen)
    assert len(set().union(*seen)) > 1


def test_inserts_are_synced(workers):
    tables = query(
        workers,
        "SELECT engine_full FROM system.tables WHERE database = currentDatabase() AND engine != 'View'",
    )
    assert tables
    assert all("fsync_after_insert = 1, fsync_part_directory = 1" in engine for (engine,) in tables)


def test_a_query_about_one_host_reads_only_that_host(workers, tenant):
    publish(workers, [record(tenant, "a", [package("curl")])])
    settle(workers)
    plan = query(
        workers, "EXPLAIN indexes = 1 SELECT * FROM current_packages WHERE tenant_id = %(t)s", t=tenant
    )
    conditions = [line for (line,) in plan if "Condition:" in line]
    assert len(conditions) == 3
    assert all(tenant in condition for condition in conditions)
