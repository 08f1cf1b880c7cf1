"""Ways to lose things, and to compare answers before and after."""

import asyncio
import time

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.streams import progress
from stocktake.streams.broker import admin_client
from stocktake.streams.topics import INVENTORY, create_topics
from stocktake.times import DAY
from tests.support import wait_until
from tests.support.records import package, record

_ANSWERS = (
    "SELECT * FROM current_items",
    "SELECT * FROM asset_inventory",
    "SELECT * FROM asset_inventory_scans",
    "SELECT * FROM asset_inventory_records",
    "SELECT * FROM catalog_g{} FINAL",
    "SELECT * FROM holdings_g{} FINAL",
)


def history(agents, days_ago=(9, 8, 7)):
    """For each agent a scan a day, with an upgrade and a swap in each, and then a delta."""
    now = time.time_ns()
    scans = [
        record(
            "acme",
            agent,
            [package("bash"), package("curl", f"{20 - day}"), package(f"only-{agent}-{day}")],
            at=now - day * DAY,
        )
        for day in days_ago
        for agent in agents
    ]
    later = now - min(days_ago) * DAY + 1
    return scans + [record("acme", agent, [package("vim")], mode="delta", at=later) for agent in agents]


def everything(url):
    """Every row that readers can reach."""
    with ClickHouse(url) as store:
        [(number,)] = store.query("SELECT max(number) FROM generations WHERE mark = 'read'")
        return [sorted(store.query(sql.format(number)), key=repr) for sql in _ANSWERS]


def current(url):
    with ClickHouse(url) as store:
        return set(store.query("SELECT agent_id, name, version FROM current_packages"))


def rebuild(stack, *arguments, **options):
    return stack.run("rebuild", "--grace", "0s", *arguments, **options)


def extents(stack, topic=INVENTORY):
    return asyncio.run(progress.extents(stack.broker, topic))


def count_messages(stack, topic):
    return sum(each.end for each in extents(stack, topic).values())


def trim(stack, places):
    """Delete these messages and all before them, as retention would."""
    cuts = {TopicPartition(INVENTORY.name, number): RecordsToDelete(offset + 1) for number, offset in places}

    async def run():
        async with admin_client(stack.broker) as admin:
            await admin.delete_records(cuts)

    asyncio.run(run())


def delete_topics(stack, *topics):
    async def call(method, *arguments):
        async with admin_client(stack.broker) as admin:
            return await getattr(admin, method)(*arguments)

    names = [topic.name for topic in topics]
    asyncio.run(call("delete_topics", names))
    wait_until(lambda: not set(names) & set(asyncio.run(call("list_topics"))))


def make_anew(stack, *topics):
    delete_topics(stack, *topics)
    asyncio.run(create_topics(stack.broker, topics))
