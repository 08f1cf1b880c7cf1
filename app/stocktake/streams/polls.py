"""A run of messages, as a worker and a replay both fetch them."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from stocktake.streams.quarantine import arrival_time
from stocktake.streams.sink import Message, Positions

# aiokafka bounds a poll by count, but a record can be 100 bytes or 4 MiB. So we poll in small steps.
_POLL_BYTES = 24 << 20
_POLL_RECORDS = 8_000
_STEP_RECORDS = 16


@dataclass
class Poll:
    """The value of one Faust event. One event for each message would cost more than storing it."""

    messages: list[Message]
    spans: dict[int, tuple[int, int]]  # For each partition, the offsets that it covers: from, and up to.
    taken: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Bounds:
    """What the broker says about a partition."""

    first: int
    committed: int
    end: int


async def poll_once(kafka: Any, starts: Positions) -> tuple[Poll, Any]:
    """Return what has arrived, and the last record of it."""
    poll, size, last = Poll([], {}), 0, None
    while size < _POLL_BYTES and len(poll.messages) < _POLL_RECORDS:
        wait_ms = 5 if poll.messages else 500
        if not (fetched := await kafka.getmany(timeout_ms=wait_ms, max_records=_STEP_RECORDS)):
            break
        for tp, records in fetched.items():
            for last in records:
                poll.messages.append(message_of(last))
                size += last.serialized_value_size
            poll.spans[tp.partition] = starts.get(tp.partition, 0), records[-1].offset + 1
    return poll, last


def message_of(record: Any) -> Message:
    received_at = arrival_time(appended_at := record.timestamp * 10**6, headers := record.headers)
    return Message(
        record.partition, record.offset, received_at, record.key, record.value, headers, appended_at
    )
