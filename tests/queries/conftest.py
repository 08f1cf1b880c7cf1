import time
from itertools import count
from types import SimpleNamespace

import pytest

from stocktake.inventory.fold import Accepted, Folder
from stocktake.stores.clickhouse import schema, writes
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory
from tests.support.records import as_json, as_protobuf

TABLES = ("catalog", "holdings", "asset_inventory", "asset_inventory_records", "asset_inventory_scans")


class Tables:
    """A database of its own, with merges stopped, filled by the worker's write path."""

    def __init__(self, stack, url, store):
        self.stack, self.url, self.store = stack, url, store
        self.inventory = Inventory(store)
        self._offsets = count()
        self._for_each_table("SYSTEM STOP MERGES {}")

    def deliver(self, records, *, received_at=None, protobuf=lambda record: False):
        arrivals = [
            SimpleNamespace(
                value=as_protobuf(record) if protobuf(record) else as_json(record),
                partition=0,
                offset=next(self._offsets),
                received_at=received_at or time.time_ns(),
                appended_at=time.time_ns(),
            )
            for record in records
        ]
        accepted, _ = Folder().fold(arrivals)
        assert all(isinstance(each, Accepted) for each in accepted), accepted
        writes.write(self.store, self.inventory.generation, accepted, {})

    def merge(self):
        self._for_each_table("SYSTEM START MERGES {}")
        self._for_each_table("OPTIMIZE TABLE {} FINAL")

    def run(self, *args, **options):
        return self.stack.run(*args, env={"STOCKTAKE_CLICKHOUSE": self.url}, **options)

    def json(self, *args):
        return self.stack.json(*args, env={"STOCKTAKE_CLICKHOUSE": self.url})

    def _for_each_table(self, statement):
        for table in TABLES:
            self.store.query(statement.format(table + self.inventory.generation.suffix))


@pytest.fixture
def tables(stack, tenant):
    database = tenant.replace("-", "_")
    url = f"{stack.clickhouse.rpartition('/')[0]}/{database}"
    schema.migrate(url)
    with ClickHouse(url) as store:
        yield Tables(stack, url, store)
        store.query(f"DROP DATABASE {database}")
