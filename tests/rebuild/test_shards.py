"""Two ClickHouse servers as one cluster."""

import time
from contextlib import ExitStack

import pytest

from stocktake.local import clickhouse
from stocktake.local.home import HOST, USER, free_port
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.times import DAY, format_time
from tests.rebuild.support import current, everything, history, rebuild, trim
from tests.support import wait_until
from tests.support.records import publish, record, settle
from tests.support.reference import current_packages
from tests.support.stack import Stack, serving

PASSWORD = "shard-password"
AGENTS = [f"host-{number}" for number in range(12)]


class _Shard(ExitStack):
    def __init__(self, home, port, config):
        super().__init__()
        self.url = clickhouse.url(port, PASSWORD)
        self._serving = lambda: serving(clickhouse.prepare(home / "server", port, PASSWORD, config), home)

    def start(self):
        self.enter_context(self._serving())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The two shards of the cluster `fleet`."""
    ports = [first := free_port(), free_port({first})]
    login = f"<user>{USER}</user><password>{PASSWORD}</password>"
    nodes = [f"<replica><host>{HOST}</host><port>{port}</port>{login}</replica>" for port in ports]
    config = f"""<remote_servers>
        <fleet><shard>{"</shard><shard>".join(nodes)}</shard></fleet>
        <mirrored><shard>{"".join(nodes)}</shard></mirrored>
    </remote_servers>"""
    shards = [_Shard(tmp_path_factory.mktemp("shard"), port, config) for port in ports]
    with shards[0], shards[1]:
        for shard in shards:
            shard.start()
        yield shards


@pytest.fixture
def cluster(shards):
    return [shard.url for shard in shards]


@pytest.fixture
def sharded(site, cluster, tmp_path):
    """The site's broker with the cluster's first server, which has no tables yet."""
    for url in cluster:
        with ClickHouse(url, enter_database=False) as server:
            server.query("DROP DATABASE IF EXISTS stocktake")
    stack = Stack(tmp_path, {"broker": site.broker, "clickhouse": cluster[0], "postgres": site.postgres})
    yield stack
    stack.end_spawned()


def ask(url, sql):
    with ClickHouse(url) as store:
        return store.query(sql)


def agents_on_each(cluster, generation):
    sql = f"SELECT DISTINCT agent_id FROM asset_inventory_g{generation}_shard"
    return [{agent for (agent,) in ask(url, sql)} for url in cluster]


def other_kinds():
    """Half of the agents lose all their users."""
    now, users = time.time_ns(), [{"name": name} for name in ("ann", "bob", "eve")]
    return [
        record("acme", agent, items, kind=kind, at=now - days_ago * DAY)
        for number, agent in enumerate(AGENTS)
        for kind, days_ago, items in (
            ("user", 9, users),
            ("user", 1, users * (number % 2)),
            ("operating_system", 70, [{"name": "Debian", "version": "12"}]),
            ("operating_system", 1, [{"name": "Debian", "version": "12"}]),
            ("process", 1, [{"name": "sh", "pid": 7, "started_at": format_time(now - 2 * DAY)}]),
        )
    ]


def test_shards_answer_as_one_server_does_before_and_after_a_rebuild(site, sharded, cluster):
    places = publish(site, records := history(AGENTS))
    publish(site, other_kinds())
    sharded.run("migrate", "--cluster", "fleet")
    sharded.run("migrate")
    sharded.worker("inventory")
    settle(sharded)
    sharded.end_spawned()
    rebuild(site)
    left, right = agents_on_each(cluster, 1)
    assert left and right and sorted([*left, *right]) == sorted(AGENTS)
    assert current(sharded.clickhouse) == current_packages(records)
    assert everything(sharded.clickhouse) == everything(site.clickhouse)

    trim(site, places[:20])
    assert "carried over 20" in rebuild(sharded).stderr

    assert everything(sharded.clickhouse) == everything(site.clickhouse)
    assert agents_on_each(cluster, 2) == [left, right]
    assert [ask(url, "SHOW TABLES LIKE '%g1%'") for url in cluster] == [[], []]
    for question in (
        ["assets"],
        ["assets", "--flagged", "--seen-within", "1d"],
        ["show", min(left), "--kind", "package"],
        ["show", min(right), "--kind", "package"],
        ["show", min(right), "--kind", "package", "--at", "8d"],
        ["find", "curl"],
        ["find", "only-*"],
        ["find", "only-host-1-7", "--missing"],
        ["find", "curl", "--first-seen", "--seen-within", "1d"],
        ["find", "curl", "--os", "debian 12", "--manager", "dpkg", "--summary"],
        ["find", "sh", "--kind", "process"],
        ["show", min(left), "--retired"],
        ["diff", min(left), min(right)],
        ["changes", "--since", "30d"],
        ["changes", "--since", "30d", "--until", "2d", "--seen-within", "1d", "--tenant", "acme"],
    ):
        assert sharded.json(*question) == site.json(*question) != [], question
    exported, expected = (each.run("export", "--seen-within", "1d").stdout for each in (sharded, site))
    assert exported == expected and "curl" in exported


@pytest.mark.slow
def test_a_rebuild_moves_one_servers_tables_onto_shards_and_refills_a_lost_shard(site, sharded, cluster):
    publish(site, records := history(AGENTS))
    sharded.run("migrate")
    sharded.run("migrate", "--cluster", "fleet")
    rebuild(sharded)
    assert all(agents_on_each(cluster, 2))

    ask(cluster[1], "DROP DATABASE stocktake")
    rebuild(sharded)

    assert current(sharded.clickhouse) == current_packages(records)


def test_a_worker_waits_for_a_shard_that_is_down(site, sharded, shards):
    sharded.run("migrate", "--cluster", "fleet")
    worker = sharded.worker("inventory")
    shards[1].close()
    try:
        publish(site, records := history(AGENTS))
        wait_until(lambda: "cannot reach ClickHouse" in worker.log.read_text() or worker.poll() is not None)
        assert worker.poll() is None, worker.log.read_text()
        assert sharded.run("assets", check=False).returncode == 3
        assert ask(sharded.clickhouse, "SELECT sum(next_offset) FROM progress_g1_shard") == [(0,)]
    finally:
        shards[1].start()
    settle(sharded)

    assert current(sharded.clickhouse) == current_packages(records)


def test_a_cluster_that_cannot_work_is_refused(sharded, cluster):
    def refusal(*arguments, url=cluster[0]):
        done = sharded.run("migrate", *arguments, env={"STOCKTAKE_CLICKHOUSE": url}, check=False)
        assert done.returncode == 3, done.stderr
        return done.stderr

    assert "no cluster named flet" in refusal("--cluster", "flet")
    assert "has replicas" in refusal("--cluster", "mirrored")
    assert "must name the first shard" in refusal("--cluster", "fleet", url=cluster[1])
    sharded.run("migrate", "--cluster", "fleet")
    assert "is a shard" in refusal(url=cluster[1])


def test_a_worker_refills_a_second_shard_that_went_back(site, sharded, cluster):
    publish(site, records := history(AGENTS))
    sharded.run("migrate", "--cluster", "fleet")
    worker = sharded.worker("inventory")
    settle(sharded)

    tables = [name for (name,) in ask(cluster[1], "SHOW TABLES NOT LIKE 'item_states%'")]
    for table in sorted(tables, key=lambda name: name.startswith("progress")):
        ask(cluster[1], f"TRUNCATE TABLE {table}")
    wait_until(lambda: "no longer holds" in worker.log.read_text())
    settle(sharded)

    assert current(sharded.clickhouse) == current_packages(records)
