import threading
from concurrent.futures import ThreadPoolExecutor

from stocktake.stores.clickhouse import schema
from stocktake.streams.topics import ALL
from tests.rebuild.support import current, delete_topics
from tests.registry.making import run_sql
from tests.support.records import query


def test_two_commands_racing_on_empty_servers_both_succeed(servers):
    delete_topics(servers, *ALL)
    query(servers, "DROP DATABASE stocktake")
    run_sql(servers.postgres, "DROP SCHEMA public CASCADE")
    run_sql(servers.postgres, "CREATE SCHEMA public")

    racers = [servers.spawn("migrate") for _ in range(2)]

    assert [racer.wait() for racer in racers] == [0, 0], [racer.log.read_text() for racer in racers]
    assert servers.json("assets") == []


def test_migrations_that_start_at_the_same_instant_all_succeed(servers):
    start = threading.Barrier(4)

    def migrate(_):
        start.wait()
        schema.migrate(servers.clickhouse)
        return current(servers.clickhouse)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(8):
            query(servers, "DROP DATABASE stocktake")
            assert list(pool.map(migrate, range(4))) == [set()] * 4
