"""The last event that this site appended to each tenant's registry."""

from collections.abc import Iterable
from typing import NamedTuple

from stocktake.stores.clickhouse.connection import external
from stocktake.stores.clickhouse.reads import Inventory, Tenants, scope


class Mark(NamedTuple):
    tenant_id: str
    asset_id: str
    event_hash: str


def read(inventory: Inventory, site_id: str, tenants: Tenants) -> list[Mark]:
    where, parameters = scope(tenants)
    return inventory.read(
        Mark,
        f"""SELECT tenant_id, asset_id, event_hash FROM last_recorded FINAL
        WHERE site_id = %(site)s AND {where} AND event_hash != '' ORDER BY tenant_id""",
        parameters | {"site": site_id},
    )


def write(inventory: Inventory, site_id: str, marks: Iterable[Mark]) -> None:
    inventory.query(
        "INSERT INTO last_recorded SELECT %(site)s, *, now64(9) FROM marks",
        {"site": site_id},
        external("marks", marks, **dict.fromkeys(Mark._fields, "String")),
    )
