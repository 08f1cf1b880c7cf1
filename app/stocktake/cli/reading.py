"""What the commands that read the inventory share."""

from collections.abc import Iterator
from contextlib import contextmanager

from stocktake.settings import Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory, Tenants


@contextmanager
def inventory_of(settings: Settings) -> Iterator[Inventory]:
    with ClickHouse(settings.clickhouse) as store:
        yield Inventory(store)


def tenants(tenant: str | None) -> Tenants:
    return None if tenant is None else [tenant]
