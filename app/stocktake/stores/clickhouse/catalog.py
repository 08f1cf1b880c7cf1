"""The fleet's distinct items. They are every tenant's, so show only those that a host holds."""

from collections.abc import Iterable, Mapping

from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import BUCKET_SHIFT, PACKAGE, Kind
from stocktake.stores.clickhouse.connection import External, Parameters, numbers
from stocktake.stores.clickhouse.reads import Inventory

MOST_REMEMBERED = 100_000  # About 70 MB.


def entries_where(
    inventory: Inventory, kind: Kind, condition: str, parameters: Parameters, *tables: External
) -> dict[int, Entry]:
    names = [field.name for field in kind.shared_fields]
    rows = inventory.query(
        f"""SELECT entry, lower(hex(item_id)), {", ".join(names)} FROM catalog${{g}}
        WHERE kind = %(kind)s AND {condition}""",
        {"kind": kind.name, **parameters},
        *tables,
    )
    return {row[0]: Entry(row[1], dict(zip(names, row[2:], strict=True))) for row in rows}


def entries_numbered(inventory: Inventory, kind: Kind, wanted: Iterable[int]) -> dict[int, Entry]:
    """Hosts repeat each other's entries, so one request reads each only once."""
    wanted = set(wanted)
    if len(known := inventory.entries[kind]) > MOST_REMEMBERED:
        known = inventory.entries[kind] = {}
    if unread := wanted - known.keys():
        known |= entries_where(inventory, kind, "entry IN wanted", {}, numbers("wanted", unread))
    return {number: known[number] for number in wanted}


def ranks(entries: Mapping[int, Entry]) -> dict[int, int]:
    """Each entry's place in the order of the fields."""
    ordered = sorted(entries, key=lambda number: list(entries[number].item.values()))
    return {number: place for place, number in enumerate(ordered)}


def in_buckets(kind: Kind, entries: Mapping[int, Entry]) -> str:
    """A condition that keeps only the rows of holdings in which these entries can be."""
    buckets = {int(entry.item_id[:2], 16) >> BUCKET_SHIFT for entry in entries.values()}
    return f"bucket IN {sorted(buckets)}" if kind is PACKAGE else "1"
