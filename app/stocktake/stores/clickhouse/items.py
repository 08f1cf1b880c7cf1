"""What assets have now, from the item table."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from stocktake.inventory.kinds import Item, Kind
from stocktake.stores.clickhouse.hosts import scope_of
from stocktake.stores.clickhouse.reads import AssetKey, Inventory
from stocktake.times import format_time


class HeldItem(Struct, gc=False):
    item_id: str
    item: Item  # Every field of the kind; an absent time is None.
    last_seen: int
    is_current: bool = True


def items(
    inventory: Inventory,
    kind: Kind,
    assets: Collection[AssetKey],
    *,
    gone: bool = False,
    only: tuple[str, Mapping[str, str]] = ("1", {}),
) -> list[list[HeldItem]]:
    """Each asset's current items in the order of their fields, and with `gone` those that it once had.

    `only` is a further condition, with its parameters.
    """
    where, parameters = scope_of(assets)
    names = [field.name for field in kind.fields]
    columns = ", ".join(
        f"toUnixTimestamp64Nano({name})" if name == kind.time_field else name for name in names
    )
    rows = inventory.query(
        f"""SELECT tenant_id, agent_id, lower(hex(item_id)), toUnixTimestamp64Nano(last_seen), is_current,
            {columns}
        FROM item_states${{g}} WHERE {where} AND kind = %(kind)s AND (is_current OR %(gone)s) AND {only[0]}
        ORDER BY {columns}""",
        parameters | {"kind": kind.name, "gone": int(gone), **only[1]},
    )
    found: dict[AssetKey, list[HeldItem]] = {key: [] for key in assets}
    for row in rows:
        if (own := found.get(row[:2])) is not None:
            item = dict(zip(names, row[5:], strict=True))
            if kind.time_field:
                item[kind.time_field] = own_time(item[kind.time_field])
            own.append(HeldItem(row[2], item, row[3], bool(row[4])))
    return list(found.values())


def own_time(stored: int) -> str | None:
    return format_time(stored) if stored else None
