"""What every read of the inventory goes through."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import msgspec

from stocktake.inventory.changes import Entry
from stocktake.inventory.kinds import PACKAGE, Kind
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse.connection import ClickHouse, External, Parameters
from stocktake.stores.clickhouse.schema import READ, Generation, generation
from stocktake.stores.clickhouse.shards import POSITION_COPIES

T = TypeVar("T")
U = TypeVar("U")

Tenants = Sequence[str] | None  # Only these tenants, or all if None.
AssetKey = tuple[str, str]  # Tenant and agent.

# Orders records as `recency` orders scans and items. Taking the greatest tuple is ten times slower.
RANK = "bitShiftLeft(toInt128(toUnixTimestamp64Nano(collected_at)), 64) + position"


class Inventory:
    """Reads one generation throughout, so make one for each request. Threads may share it."""

    def __init__(self, store: ClickHouse) -> None:
        self.store = store
        self.generation = generation(store, READ)
        self.entries: defaultdict[Kind, dict[int, Entry]] = defaultdict(dict)  # Those read so far.

    def query(
        self, sql: str, parameters: Parameters, *tables: External, columnar: bool = False
    ) -> list[tuple[Any, ...]]:
        """Any statement may use `%(retire)s`, the collector that marks a retirement."""
        return self.store.query(
            self.generation.sql(sql),
            {"retire": RETIRE_COLLECTOR, **parameters},
            external_tables=list(tables),
            columnar=columnar,
        )

    def read(self, make: Callable[..., T], sql: str, parameters: Parameters, *tables: External) -> list[T]:
        """Call `make` with each row's values."""
        columns = self.query(sql, parameters, *tables, columnar=True)
        return list(map(make, *columns)) if columns else []

    def read_json(self, of: Any, sql: str, parameters: Parameters, *tables: External) -> list[Any]:
        """Decode a column of JSON. The driver takes ten times as long to read nested values itself."""
        return self.read(_decoder(of), sql, parameters, *tables)


@cache
def _decoder(of: Any) -> Callable[[str], Any]:
    return msgspec.json.Decoder(of, strict=False).decode  # ClickHouse writes 1 for true.


def together(*reads: Callable[[], Any]) -> list[Any]:
    """Run statements at once. Even the smallest query takes milliseconds to plan, and on one core."""
    with ThreadPoolExecutor(len(reads) or 1) as pool:
        return list(pool.map(lambda read: read(), reads))


def read_ahead(read: Callable[[U], T], parts: Iterable[U]) -> Iterator[tuple[U, T]]:
    """Yield each part with what `read` makes of it, while the server works on the next."""
    with ThreadPoolExecutor(1) as pool:
        started = ((part, pool.submit(read, part)) for part in parts)
        current = next(started, None)
        while current:
            (part, reading), current = current, next(started, None)
            yield part, reading.result()


def scope(tenants: Tenants, agents: Sequence[str] | None = None) -> tuple[str, dict[str, Any]]:
    """A condition on tenant_id and agent_id, and its parameters."""
    chosen = {"tenant_id": tenants, "agent_id": agents}
    parameters = {name: list(values) for name, values in chosen.items() if values is not None}
    return " AND ".join(f"{name} IN %({name})s" for name in parameters) or "1", parameters


def horizon(kind: Kind = PACKAGE) -> int:
    """Nothing older counts, whether or not the TTL has removed it yet."""
    return time.time_ns() - kind.retention


def positions(store: ClickHouse, source: Generation) -> dict[int, int]:
    """For each partition, the offset up to which the generation holds it."""
    statement = """SELECT partition, min(reached) FROM (
        SELECT partition, copy, max(next_offset) AS reached FROM progress${g} GROUP BY partition, copy
    ) GROUP BY partition HAVING count() = %(copies)s"""
    return dict(store.query(source.sql(statement), {"copies": POSITION_COPIES}))
