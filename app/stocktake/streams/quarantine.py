"""Refused messages: kept whole with their reason and position, listed, and offered again."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition

from stocktake.errors import UnavailableError
from stocktake.streams import topics
from stocktake.streams.broker import admin_client, reader
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.sink import Message, Refusal
from stocktake.streams.topics import Topic
from stocktake.times import format_time

QUARANTINES = {topics.INVENTORY: topics.INVENTORY_QUARANTINE, topics.BUNDLES: topics.BUNDLE_QUARANTINE}

_MAX_DETAIL_BYTES = 4096
_STALLED_MS = 30_000
_LEFT_AT_SOURCE = "left-at-source"
# On a redriven message: where and when it first arrived, and whether that time is the one to judge it by.
_FIRST_PLACE = "first-place"
JUDGED_AT = "judged-at"
# On a mark in the quarantine topic: the refusal that was offered again.
_REDRIVEN = "redriven"
# On another mark there: offsets of the source topic that were gone before a group read them.
_GAP = "gap"


@dataclass(frozen=True, order=True)
class Gap:
    group: str
    partition: int
    start: int
    end: int

    def mark(self) -> Outgoing:
        return Outgoing(None, b"", {_GAP: f"{self.group}:{self.partition}:{self.start}:{self.end}"})


@dataclass(frozen=True)
class Entry:
    """Identified by where it first arrived, however often it was refused."""

    topic: Topic
    partition: int
    offset: int
    received_at: int
    reason: str
    detail: str
    agent_id: str
    tenant_id: str | None
    size: int
    refused_at: tuple[int, int]  # The partition and offset of its latest refusal on the source topic.
    copy_at: tuple[int, int]  # Where that refusal's copy is in the quarantine topic.

    @property
    def id(self) -> str:
        return f"{self.partition}:{self.offset}"

    def as_row(self) -> dict[str, Any]:
        return {
            "topic": self.topic.name,
            "partition": self.partition,
            "offset": self.offset,
            "received_at": format_time(self.received_at),
            "tenant_id": self.tenant_id,
            "agent_id": self.agent_id,
            "reason": self.reason,
            "detail": self.detail,
            "size": self.size,
        }


def arrival_time(appended_ms: int, headers: Sequence[tuple[str, bytes | None]]) -> int:
    """The time to judge a message by. A header can only make it earlier, so excuses no future date."""
    appended_at = appended_ms * 10**6
    for name, value in headers:
        if name == JUDGED_AT and value and value.isdigit() and len(value) < 20:
            return min(int(value), appended_at)
    return appended_at


def copy_of(source: Topic, refusal: Refusal) -> Outgoing:
    message, error, tenant_id = refusal
    partition, offset, received_at = _first_place(message)
    headers = {
        "quarantine-reason": str(error.reason),
        "quarantine-detail": str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore"),
        "source-topic": source.name,
        "source-partition": str(partition),
        "source-offset": str(offset),
        "source-time": str(received_at),
        "refused-at": f"{message.partition}:{message.offset}",
    }
    value = message.value
    if len(value or b"") > source.max_message_bytes:
        # It got past the topic's limit by compressing well, and a copy that failed would stall the partition.
        value, headers[_LEFT_AT_SOURCE] = b"", "true"
        headers["quarantine-detail"] += " (too large to copy: it is only on its own topic)"
    return Outgoing(message.key, value, headers | ({"tenant-id": tenant_id[:256]} if tenant_id else {}))


async def read_entries(url: str, source: Topic) -> list[Entry]:
    """Return what is still refused, oldest first, without the messages' bytes."""
    return (await read_quarantine(url, source))[0]


async def read_quarantine(url: str, source: Topic) -> tuple[list[Entry], list[Gap]]:
    refusals: dict[str, Entry] = {}  # A replay copies one refusal again.
    redriven, gaps = set(), []
    async for record in _read_to_end(url, QUARANTINES[source]):
        headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
        if _REDRIVEN in headers:
            redriven.add(headers[_REDRIVEN])
        elif _GAP in headers:
            group, *offsets = headers[_GAP].rsplit(":", 3)
            gaps.append(Gap(group, *map(int, offsets)))
        elif "source-offset" in headers:
            entry = _entry(source, record, headers)
            refusals[_refusal_id(entry)] = entry
    # With the time, since a topic that was made anew uses its offsets again.
    waiting = {
        (entry.received_at, entry.partition, entry.offset): entry
        for refusal, entry in refusals.items()
        if refusal not in redriven
    }
    return [waiting[place] for place in sorted(waiting)], gaps


async def redrive(url: str, entries: Sequence[Entry], *, now: bool, on_sent: Callable[[], None]) -> None:
    """Offer entries to their topic again, in order. One refused again comes back as the same entry."""
    async with reader(url) as consumer, Publisher(url) as publisher:
        for entry in entries:
            quarantine = QUARANTINES[entry.topic]
            partition = TopicPartition(quarantine.name, entry.copy_at[0])
            consumer.assign([partition])
            consumer.seek(partition, entry.copy_at[1])
            copy = (await _next_records(consumer, [partition], max_records=1))[0]
            if copy.offset != entry.copy_at[1]:
                raise UnavailableError("the broker", f"{quarantine.name} no longer holds {entry.id}")
            if _LEFT_AT_SOURCE in dict(copy.headers):
                continue
            headers = {_FIRST_PLACE: f"{entry.id}:{entry.received_at}"}
            if not now:
                headers[JUDGED_AT] = str(entry.received_at)
            await publisher.publish(entry.topic, [Outgoing(copy.key, copy.value, headers)])
            await publisher.publish(quarantine, [Outgoing(copy.key, b"", {_REDRIVEN: _refusal_id(entry)})])
            on_sent()


def _refusal_id(entry: Entry) -> str:
    return f"{entry.refused_at[0]}:{entry.refused_at[1]}:{entry.received_at}"


def _first_place(message: Message) -> tuple[int, int, int]:
    parts = (dict(message.headers).get(_FIRST_PLACE) or b"").split(b":")
    if len(parts) == 3 and all(part.isdigit() and len(part) < 20 for part in parts):
        return int(parts[0]), int(parts[1]), int(parts[2])
    return message.partition, message.offset, message.received_at


def _entry(source: Topic, record: Any, headers: dict[str, str]) -> Entry:
    partition, offset = int(headers["source-partition"]), int(headers["source-offset"])
    # The specification's own projector writes neither the time nor the place of the latest refusal.
    refused_partition, _, refused_offset = headers.get("refused-at", f"{partition}:{offset}").partition(":")
    return Entry(
        source,
        partition,
        offset,
        int(headers.get("source-time", record.timestamp * 10**6)),
        headers["quarantine-reason"],
        headers["quarantine-detail"],
        (record.key or b"")[:256].decode(errors="replace"),
        headers.get("tenant-id"),
        len(record.value or b""),
        (int(refused_partition), int(refused_offset)),
        (record.partition, record.offset),
    )


async def _read_to_end(url: str, topic: Topic) -> AsyncIterator[Any]:
    async with admin_client(url) as admin:
        partitions = [
            TopicPartition(topic.name, number) for number in await topics.partitions_of(admin, topic)
        ]
    async with reader(url) as consumer:
        consumer.assign(partitions)
        ends = await consumer.end_offsets(partitions)
        while unread := [
            each for each in partitions if ends[each] and await consumer.position(each) < ends[each]
        ]:
            for record in await _next_records(consumer, unread, max_records=16):
                yield record


async def _next_records(consumer: Any, partitions: list[Any], max_records: int) -> list[Any]:
    fetched = await consumer.getmany(*partitions, timeout_ms=_STALLED_MS, max_records=max_records)
    if not fetched:
        raise UnavailableError("the broker", "it stopped delivering the quarantine topic")
    return [record for records in fetched.values() for record in records]
