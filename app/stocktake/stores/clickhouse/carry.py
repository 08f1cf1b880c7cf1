"""Bring over from one generation to the next whatever a replay cannot, because the topic has lost it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stocktake.stores.clickhouse import schema
from stocktake.stores.clickhouse.connection import ClickHouse, External, external
from stocktake.stores.clickhouse.schema import Generation
from stocktake.times import SECOND

_RECORDS = "asset_inventory_records"
# A scan without its items or its holdings would say that a host has nothing, so it comes only with both.
# Workers write the old tables meanwhile. In this order, no record comes without its holdings and entries.
_HISTORY = ("holdings", "catalog", _RECORDS)
_CURRENT = ("asset_inventory", "asset_inventory_scans")


class Horizon(NamedTuple):
    """Where a partition now begins. The time tells a topic that was made anew from the one before."""

    offset: int
    appended_at: int


class Carrier:
    def __init__(self, store: ClickHouse, source: Generation, horizons: Mapping[int, Horizon]) -> None:
        self._store, self._source, self._horizons = store, source, horizons
        self._intact = schema.intact_tables(store, source)
        self._never_replayed = "0"
        self._tables: list[External] = []

    @property
    def missing(self) -> list[str]:
        return [table for table in (*_HISTORY, *_CURRENT) if table not in self._intact]

    def predates_topic(self) -> bool:
        """Whether the tables that are left show records that are not on the topic."""
        return any(self._count(table) for table in (_RECORDS, *_CURRENT) if table in self._intact)

    def carry(self, target: Generation, replayed_until: int, refused: Iterable[tuple[int, int, int]]) -> int:
        """Copy the rows, and return for how many records. Doing it again changes nothing.

        `refused` is the partition, offset and time of receipt of what is in quarantine, and so not lost.
        """
        self._tables = [external("refused", refused, partition="UInt32", offset="UInt64", at="Int64")]
        # A broker that was restored has lost messages from the middle, which only the replay can show.
        place = "cityHash64(partition, offset, appended_at)"
        self._never_replayed = f"""toUnixTimestamp64Nano(appended_at) < {replayed_until}
            AND {place} NOT IN (SELECT {place} FROM {_RECORDS}{target.suffix})
            AND (partition, offset, toUnixTimestamp64Nano(received_at)) NOT IN refused"""
        records = self._count(_RECORDS) if self._intact.issuperset(_HISTORY) else 0
        # The records come last, since all else is chosen by those that are still missing.
        tables = [*(() if self.missing else _CURRENT), *(_HISTORY if records else ())]
        for table in tables:
            old, new = table + self._source.suffix, table + target.suffix
            names = ", ".join(f"`{name}`" for name in sorted(self._stored(old) & self._stored(new)))
            wanted = self._gone(table)
            if table == _RECORDS:
                has_holdings = f"(digest, month) IN (SELECT digest, month FROM holdings{target.suffix})"
                wanted += f" AND (items = 0 OR kind = 'process' OR {has_holdings})"
            statement = f"INSERT INTO {new} ({names}) SELECT {names} FROM {old} FINAL WHERE {wanted}"
            self._store.query(statement, external_tables=self._tables)
        return records

    def _count(self, table: str) -> int:
        query = f"SELECT count() FROM {table}{self._source.suffix} FINAL WHERE {self._gone(table)}"
        return int(self._store.query(query, external_tables=self._tables)[0][0])

    def _gone(self, table: str) -> str:
        """The condition on a table's rows that a replay would not write them."""
        if table == _RECORDS:
            held = " OR ".join(
                f"(partition = {number} AND offset >= {offset} "
                f"AND toUnixTimestamp64Nano(appended_at) >= {at})"
                for number, (offset, at) in self._horizons.items()
            )
            return f"(NOT ({held}) OR ({self._never_replayed}))"
        if table == "catalog":
            return f"entry IN (SELECT arrayJoin(entries) {self._rows_gone('holdings')})"
        if table == "holdings":
            return f"(digest, month) IN (SELECT digest, month {self._rows_gone(_RECORDS)})"
        # These rows have no partition. They go by their record, and failing that by the second they came in.
        second = "bitShiftRight(position, 31)"
        earliest = min(each.appended_at for each in self._horizons.values()) // SECOND
        trimmed = (
            max((each.appended_at for each in self._horizons.values() if each.offset), default=0) // SECOND
        )
        if _RECORDS not in self._intact:
            return f"{second} < {max(earliest, trimmed + 1)}"
        key = "cityHash64(tenant_id, agent_id, position)"
        by_record = f"{second} < {earliest} OR {key} IN (SELECT {key} {self._rows_gone(_RECORDS)})"
        outlives_record = f"scanned_at < now() - INTERVAL 12 MONTH AND {second} <= {trimmed}"
        return by_record if table == "asset_inventory" else f"{by_record} OR ({outlives_record})"

    def _rows_gone(self, table: str) -> str:
        return f"FROM {table}{self._source.suffix} WHERE {self._gone(table)}"

    def _stored(self, table: str) -> set[str]:
        rows = self._store.query(
            """SELECT name FROM system.columns
            WHERE database = currentDatabase() AND table = %(table)s AND default_kind != 'MATERIALIZED'""",
            {"table": table},
        )
        return {name for (name,) in rows}


def outdated_partitions(store: ClickHouse, target: Generation, horizons: Mapping[int, Horizon]) -> list[int]:
    """Those of which a generation holds nothing that is on the topic, so that its position means nothing."""
    newest = store.query(
        f"""SELECT partition, toUnixTimestamp64Nano(max(appended_at))
        FROM {_RECORDS}{target.suffix} GROUP BY partition"""
    )
    return [number for number, at in newest if number in horizons and at < horizons[number].appended_at]
