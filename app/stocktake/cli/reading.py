"""What the commands that read the inventory share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stocktake.cli.output import Row
from stocktake.inventory.kinds import KINDS, Kind
from stocktake.settings import Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory, Tenants


@contextmanager
def inventory_of(settings: Settings) -> Iterator[Inventory]:
    with ClickHouse(settings.clickhouse) as store:
        yield Inventory(store)


def tenants(tenant: str | None) -> Tenants:
    return None if tenant is None else [tenant]


def kind_named(name: str | None) -> Kind | None:
    return KINDS[name] if name else None


def who_columns(rows: Sequence[Row], *, with_tenant: bool = True) -> list[str]:
    """The columns that name the rows' assets in a table, less those that would tell nothing."""
    several_tenants = with_tenant and len({row["tenant_id"] for row in rows}) > 1
    own_names = any(row["hostname"] != row["agent_id"] for row in rows)
    return ["tenant_id"] * several_tenants + ["agent_id"] + ["hostname"] * own_names
