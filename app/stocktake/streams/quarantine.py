"""Refused messages: kept whole with their reason and position, listed, and offered again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from aiokafka import TopicPartition
from aiokafka.codec import zstd_encode
from msgspec import Struct

from stocktake.batching import batches
from stocktake.errors import UnavailableError
from stocktake.streams.broker import reader
from stocktake.streams.publisher import MAX_VALUE_BYTES, Outgoing, Publisher
from stocktake.streams.quarantine_index import Note, NoteReader, read_offsets, set_aside
from stocktake.streams.sink import Message, Refusal
from stocktake.streams.topics import QUARANTINES, Topic
from stocktake.times import format_time

ENTRY_FIELDS = (
    "topic",
    "partition",
    "offset",
    "received_at",
    "tenant_id",
    "agent_id",
    "reason",
    "detail",
    "size",
)

_MAX_DETAIL_BYTES = 4096
_BYTES_AT_ONCE = 16 << 20
_LEAST_BYTES = 16 << 10  # What each entry counts for, so that a batch has at most a thousand.
_ROOM_FOR_HEADERS = 512  # Those of a redrive, and the batch's own.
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


class Entry(Struct, frozen=True, gc=False):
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
        row = {name: getattr(self, name) for name in ENTRY_FIELDS}
        return row | {"topic": self.topic.name, "received_at": format_time(self.received_at)}


def arrival_time(appended_at: int, headers: Sequence[tuple[str, bytes | None]]) -> int:
    """The time to judge a message by. A header can only make it earlier, so excuses no future date."""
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
    if not _fits(value := message.value, source.max_message_bytes):  # It would stall the partition.
        value, headers[_LEFT_AT_SOURCE] = b"", "true"
        headers["quarantine-detail"] += " (too large to copy: it is only on its own topic)"
    return Outgoing(message.key, value, headers | ({"tenant-id": tenant_id[:256]} if tenant_id else {}))


async def read_entries(url: str, source: Topic) -> list[Entry]:
    """Return what is still refused, oldest first, without the messages' bytes."""
    return (await read_quarantine(url, source))[0]


async def read_quarantine(url: str, source: Topic) -> tuple[list[Entry], list[Gap]]:
    refusals: dict[str, Entry] = {}  # A replay copies one refusal again.
    redriven, gaps = set(), []
    for note in await NoteReader(url, QUARANTINES[source]).read_new():
        if _REDRIVEN in note.headers:
            redriven.add(note.headers[_REDRIVEN])
        elif _GAP in note.headers:
            group, *offsets = note.headers[_GAP].rsplit(":", 3)
            gaps.append(Gap(group, *map(int, offsets)))
        elif is_copy(note.headers):
            entry = _entry(source, note)
            refusals[_refusal_id(entry)] = entry
    # With the time, since a topic that was made anew uses its offsets again.
    waiting = {
        (entry.received_at, entry.partition, entry.offset): entry
        for refusal, entry in refusals.items()
        if refusal not in redriven
    }
    return [waiting[place] for place in sorted(waiting)], gaps


async def redrive(url: str, entries: Sequence[Entry], *, now: bool, on_sent: Callable[[int], None]) -> int:
    """Offer entries to their topic again, in order. One refused again comes back as the same entry.

    Return how many were offered. The rest are too large for the topic, and stay listed.
    """
    offered = 0
    async with reader(url) as consumer, Publisher(url) as publisher:
        for some in _batches(entries):
            source, offers, marks = some[0].topic, [], []
            copies = await _copies(consumer, QUARANTINES[source], [entry.copy_at for entry in some])
            for entry in some:
                if not (copy := copies.get(entry.copy_at)):
                    raise UnavailableError("the broker", f"the quarantine no longer holds {entry.id}")
                room = source.max_message_bytes - _ROOM_FOR_HEADERS
                if _LEFT_AT_SOURCE in dict(copy.headers) or not _fits(copy.value, room):
                    continue
                headers = {_FIRST_PLACE: f"{entry.id}:{entry.received_at}"}
                if not now:
                    headers[JUDGED_AT] = str(entry.received_at)
                offers.append(Outgoing(copy.key, copy.value, headers))
                marks.append(Outgoing(copy.key, b"", {_REDRIVEN: _refusal_id(entry)}))
            await publisher.publish(source, offers)
            await set_aside(publisher, QUARANTINES[source], marks)
            offered += len(offers)
            on_sent(len(some))
    return offered


def is_copy(headers: Mapping[str, str]) -> bool:
    return "source-offset" in headers


def refused_at(headers: Mapping[str, str]) -> str:
    """The specification's own projector writes only the first place."""
    return headers.get("refused-at") or f"{headers['source-partition']}:{headers['source-offset']}"


def _fits(value: bytes | None, room: int) -> bool:
    """A topic limits what a message takes once compressed, and ours may compress it less well."""
    if value is None or len(value) <= room:
        return True
    return len(value) <= MAX_VALUE_BYTES and len(zstd_encode(value)) <= room


def _batches(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    for _, of_topic in groupby(entries, key=lambda entry: entry.topic.name):
        yield from batches(of_topic, _BYTES_AT_ONCE, lambda entry: entry.size + _LEAST_BYTES)


async def _copies(
    consumer: Any, quarantine: Topic, places: list[tuple[int, int]]
) -> dict[tuple[int, int], Any]:
    found = {}
    for number, alike in groupby(sorted(places), key=lambda place: place[0]):
        async for copy in read_offsets(
            consumer, TopicPartition(quarantine.name, number), [each[1] for each in alike]
        ):
            found[number, copy.offset] = copy
    return found


def _refusal_id(entry: Entry) -> str:
    return f"{entry.refused_at[0]}:{entry.refused_at[1]}:{entry.received_at}"


def _first_place(message: Message) -> tuple[int, int, int]:
    parts = (dict(message.headers).get(_FIRST_PLACE) or b"").split(b":")
    if len(parts) == 3 and all(part.isdigit() and len(part) < 20 for part in parts):
        return int(parts[0]), int(parts[1]), int(parts[2])
    return message.partition, message.offset, message.received_at


def _entry(source: Topic, note: Note) -> Entry:
    headers = note.headers
    refused_partition, _, refused_offset = refused_at(headers).partition(":")
    return Entry(
        source,
        int(headers["source-partition"]),
        int(headers["source-offset"]),
        int(headers.get("source-time") or headers["appended-at"]),
        headers["quarantine-reason"],
        headers["quarantine-detail"],
        note.key,
        headers.get("tenant-id"),
        note.size,
        (int(refused_partition), int(refused_offset)),
        (note.partition, note.offset),
    )
