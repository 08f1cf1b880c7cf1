"""Publish made-up history as if each record had arrived when it was collected."""

from collections.abc import Iterable

from stocktake.inventory.record import Record
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.quarantine import JUDGED_AT
from stocktake.streams.records import outgoing
from stocktake.streams.topics import INVENTORY


async def publish_backdated(url: str, records: Iterable[Record]) -> None:
    """Silence goes by arrival, so without this a host that stopped last week would have been heard today."""

    def backdate(record: Record) -> Outgoing:
        key, value, headers = outgoing(record)
        return Outgoing(key, value, {**headers, JUDGED_AT: str(record.collected_at)})

    async with Publisher(url) as publisher:
        await publisher.publish(INVENTORY, map(backdate, records))
