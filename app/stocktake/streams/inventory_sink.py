"""The inventory topic's way into ClickHouse."""

import asyncio
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, TypeVar

from stocktake.errors import RefusedError
from stocktake.inventory import wire
from stocktake.inventory.fold import Accepted, Folder
from stocktake.stores.clickhouse import reads, schema, writes
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.schema import Generation
from stocktake.streams import topics
from stocktake.streams.sink import Message, Positions, Prepared, Quarantine, Refusal, RestartError

T = TypeVar("T")

# Any of these fills a write. Where most rows repeat earlier scans, this is a backlog of rescans: the batch
# then waits to grow old, so that only the last scan of each host is written.
_NEW_ROWS_PER_WRITE = 750_000
_NEW_BYTES_PER_WRITE = 96 << 20
_RECORDS_PER_WRITE = 20_000


class InventorySink:
    name = "inventory"
    topic = topics.INVENTORY

    def __init__(self, url: str) -> None:
        self._store = ClickHouse(url)
        self._store_lock = Lock()
        self._folder = Folder()
        self._generation = Generation(0)

    async def open(self) -> str:
        self._generation = await self._call(schema.generation, schema.WRITTEN)
        await self._call(schema.check_schema, self._generation)
        return self._generation.group

    async def positions(self) -> Positions:
        if await self._call(schema.generation, schema.WRITTEN) != self._generation:
            raise RestartError("a rebuild has moved writing to new tables")
        return await self._call(reads.positions, self._generation)

    async def forget(self, partition: int) -> None:
        await self._call(writes.forget_position, self._generation, partition)

    def prepare(self, messages: Sequence[Message]) -> Prepared[Accepted]:
        outcomes, new = self._folder.fold(messages)
        accepted = [outcome for outcome in outcomes if isinstance(outcome, Accepted)]
        refused = [
            Refusal(message, outcome, _tenant_of(message))
            for message, outcome in zip(messages, outcomes, strict=True)
            if isinstance(outcome, RefusedError)
        ]
        repeated = sum(len(each.content.rows) for each in accepted) - new.rows
        shares = (
            (new.rows - repeated) / _NEW_ROWS_PER_WRITE,
            new.size / _NEW_BYTES_PER_WRITE,
            len(accepted) / _RECORDS_PER_WRITE,
        )
        return Prepared(accepted, refused, max(shares))

    async def write(self, accepted: Sequence[Accepted], positions: Positions, quarantine: Quarantine) -> None:
        await self._call(writes.write, self._generation, accepted, positions)

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        def locked() -> T:
            with self._store_lock:
                return function(self._store, *arguments)

        return await asyncio.to_thread(locked)


def _tenant_of(message: Message) -> str | None:
    try:
        return wire.decode(message.value).origin.tenant_id
    except RefusedError:
        return None
