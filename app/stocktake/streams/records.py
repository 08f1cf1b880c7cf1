"""Publish inventory records."""

from collections.abc import Iterable

from stocktake.inventory import wire
from stocktake.inventory.record import Record
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.topics import INVENTORY, check_topics


def outgoing(record: Record, value: bytes | None = None) -> Outgoing:
    """`value` is the record's encoding, if that is at hand."""
    return Outgoing(record.origin.agent_id.encode(), value or wire.encode(record), wire.headers(record))


async def publish_records(url: str, records: Iterable[Record]) -> None:
    """For records that we made ourselves. One agent's keep their order, so a snapshot follows its parts."""
    await check_topics(url, [INVENTORY])
    async with Publisher(url) as publisher:
        await publisher.publish(INVENTORY, map(outgoing, records))
