"""The one path by which records reach the tables."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import pyarrow as pa

from stocktake.inventory.fold import Accepted, newest_of_each_content
from stocktake.inventory.kinds import KINDS
from stocktake.inventory.record import MODES, SNAPSHOT, Reception
from stocktake.inventory.rows import blocks
from stocktake.stores.clickhouse import shards
from stocktake.stores.clickhouse.connection import ClickHouse, external
from stocktake.stores.clickhouse.reads import together
from stocktake.stores.clickhouse.schema import Generation

_NO_RECEPTION = Reception()
_MAX_STAMP_LENGTH = 256  # The stamp has no limit on the wire.

_RECORD_COLUMNS: dict[str, Callable[[Accepted], Any]] = {
    "tenant_id": attrgetter("record.origin.tenant_id"),
    "agent_id": attrgetter("record.origin.agent_id"),
    "kind": lambda each: KINDS[each.record.kind].number,
    "collected_at": attrgetter("collected_at"),
    "position": attrgetter("position"),
    "mode": lambda each: MODES.index(each.record.mode) + 1,
    "record_id": attrgetter("record.record_id"),
    "items": attrgetter("content.listed"),
    "managers": lambda each: each.content.entries.managers(each.content.rows),
    "digest": attrgetter("digest"),
    "month": attrgetter("month"),
    "partition": attrgetter("partition"),
    "offset": attrgetter("offset"),
    "received_at": attrgetter("received_at"),
    "appended_at": attrgetter("appended_at"),
    "hostname": attrgetter("record.origin.host.hostname"),
    "ip": attrgetter("record.origin.host.ip"),
    "os": attrgetter("record.origin.host.os"),
    "architecture": attrgetter("record.origin.host.architecture"),
    "collector": attrgetter("record.collection.collector"),
    "source": attrgetter("record.collection.source"),
    "sequence": attrgetter("record.collection.sequence"),
    "gateway": lambda each: (each.record.reception or _NO_RECEPTION).gateway[:_MAX_STAMP_LENGTH],
    "batch_id": lambda each: (each.record.reception or _NO_RECEPTION).batch_id[:_MAX_STAMP_LENGTH],
}
_UNSIGNED = {"position", "digest", "sequence"}
_SCAN_COLUMNS = (
    "tenant_id",
    "agent_id",
    "kind",
    "position",
    "record_id",
    "items",
    "received_at",
    "hostname",
    "collector",
)


def write(
    store: ClickHouse, target: Generation, accepted: Sequence[Accepted], positions: Mapping[int, int]
) -> None:
    """Store records and then how far they reach. Stopping anywhere, or repeating any of it, is harmless."""

    def write_history() -> None:
        for block in blocks(_new_to_history(store, target, accepted)):
            store.insert(target.sql("catalog${g}"), block.catalog())
            store.insert(target.sql("holdings${g}"), block.holdings())

    def write_items() -> None:
        for block in blocks(newest_of_each_content(accepted)):
            store.insert(target.sql("asset_inventory${g}"), block.items())

    if accepted:
        together(write_history, write_items)  # Neither refers to the other.
        _write_records_and_scans(store, target, accepted)
    if positions:
        rows = [
            (partition, copy, end)
            for partition, end in positions.items()
            for copy in range(shards.POSITION_COPIES)
        ]
        progress = dict(
            zip(("partition", "copy", "next_offset"), map(pa.array, zip(*rows, strict=True)), strict=True)
        )
        store.insert(target.sql("progress${g}"), progress)


def forget_position(store: ClickHouse, target: Generation, partition: int) -> None:
    # Rows cannot be deleted through a Distributed table.
    with shards.shards_of(store, shards.cluster_of(store, target.number)) as servers:
        table = target.sql("progress${g}") + (shards.SHARD_SUFFIX if servers else "")
        statement = f"ALTER TABLE {table} DELETE WHERE partition = %(partition)s SETTINGS mutations_sync = 1"
        for server in servers or [store]:
            server.query(statement, {"partition": partition})


def _new_to_history(store: ClickHouse, target: Generation, accepted: Sequence[Accepted]) -> list[Accepted]:
    """Ask the store each time. A cache would be wrong after a restore."""
    wanted = {
        (each.digest, each.month): each
        for each in accepted
        if each.content.entries.kind.has_history and each.content.listed
    }
    if not wanted:
        return []
    records = (each.record for each in wanted.values())
    asked = {(record.origin.tenant_id, record.kind, record.origin.agent_id) for record in records}
    stored = store.query(
        target.sql("""SELECT DISTINCT digest, toUInt16(month) FROM asset_inventory_records${g}
        WHERE month IN %(months)s AND (tenant_id, kind, agent_id) IN asked"""),
        {"months": tuple({month for _, month in wanted})},
        external_tables=[external("asked", asked, tenant_id="String", kind="String", agent_id="String")],
    )
    return [wanted[key] for key in wanted.keys() - stored]


def _write_records_and_scans(store: ClickHouse, target: Generation, accepted: Sequence[Accepted]) -> None:
    records = {
        name: pa.array(list(map(value, accepted)), pa.uint64() if name in _UNSIGNED else None)
        for name, value in _RECORD_COLUMNS.items()
    }
    store.insert(target.sql("asset_inventory_records${g}"), records)
    if snapshots := [place for place, each in enumerate(accepted) if each.record.mode == SNAPSHOT]:
        scans = {name: records[name] for name in _SCAN_COLUMNS} | {"scanned_at": records["collected_at"]}
        places = pa.array(snapshots)
        store.insert(
            target.sql("asset_inventory_scans${g}"), {name: scans[name].take(places) for name in scans}
        )
