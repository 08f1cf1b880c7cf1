"""Read a stretch of a topic, outside any group."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import TopicPartition, errors

from stocktake.errors import UnavailableError
from stocktake.streams.broker import reader
from stocktake.streams.polls import Poll, message_of, poll_once
from stocktake.streams.sink import Positions
from stocktake.streams.topics import Topic

_STALLED_SECONDS = 60
_FETCH_BYTES = 2 << 20
_BYTES_IN_TIME_ORDER = 8 << 20


async def read_stretch(
    url: str, topic: Topic, starts: Positions, ends: Positions, *, in_time_order: bool = False
) -> AsyncGenerator[Poll, None]:
    """Read up to `ends` or a little further, fetching the next poll while the last is used."""
    unread = {number: start for number, start in starts.items() if start < ends[number]}
    if not unread:
        return
    async with reader_at(url, topic, unread) as consumer:
        heads: dict[int, Any] = {}

        async def next_poll() -> Poll:
            async with asyncio.timeout(_STALLED_SECONDS):
                while True:
                    poll = await (_earliest(consumer, heads, ends) if in_time_order else _any(consumer))
                    if poll.spans:
                        return poll

        coming = asyncio.create_task(next_poll())
        try:
            while unread:
                poll = await coming
                for number, (_, end) in poll.spans.items():
                    if end >= ends[number] and unread.pop(number, None) is not None:
                        consumer.pause(TopicPartition(topic.name, number))
                if unread:
                    coming = asyncio.create_task(next_poll())
                yield poll
        except TimeoutError:
            raise UnavailableError("the broker", f"it stopped delivering {topic.name}") from None
        except errors.OffsetOutOfRangeError:
            raise UnavailableError("the broker", f"{topic.name} lost messages as they were read") from None
        finally:
            coming.cancel()


async def _any(consumer: Any) -> Poll:
    starts = {each.partition: await consumer.position(each) for each in consumer.assignment()}
    poll, _ = await poll_once(consumer, starts)
    for each in consumer.assignment():  # A transaction's marker moves the position but is no message.
        if (position := await consumer.position(each)) > starts[each.partition]:
            poll.spans[each.partition] = starts[each.partition], position
    return poll


async def _earliest(consumer: Any, heads: dict[int, Any], ends: Positions) -> Poll:
    """Merge the partitions in the order of arrival. `heads` keeps each one's next message between calls."""
    poll, size = Poll([], {}), 0
    while size < _BYTES_IN_TIME_ORDER:
        for each in consumer.assignment():
            while (
                each.partition not in heads
                and (start := await consumer.position(each)) < ends[each.partition]
            ):
                if fetched := await consumer.getmany(each, timeout_ms=500, max_records=1):
                    heads[each.partition] = start, fetched[each][0]
                elif (position := await consumer.position(each)) >= ends[each.partition]:
                    poll.spans[each.partition] = poll.spans.get(each.partition, (start,))[0], position
        if not heads:
            break
        start, record = heads.pop(min(heads, key=lambda number: heads[number][1].timestamp))
        poll.messages.append(message_of(record))
        poll.spans[record.partition] = poll.spans.get(record.partition, (start,))[0], record.offset + 1
        size += len(record.value or b"") + 1000
    return poll


@asynccontextmanager
async def reader_at(url: str, topic: Topic, starts: Positions) -> AsyncIterator[Any]:
    """A reader that fails, and does not skip ahead, if retention overtakes it."""
    async with reader(url, auto_offset_reset="none", max_partition_fetch_bytes=_FETCH_BYTES) as consumer:
        consumer.assign([TopicPartition(topic.name, number) for number in starts])
        for number, start in starts.items():
            consumer.seek(TopicPartition(topic.name, number), start)
        yield consumer
