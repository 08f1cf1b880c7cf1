"""Write to a quarantine topic, and read what it holds without reading the copies.

A copy can be megabytes, and the topic never forgets. So each write is followed by a note of its headers on
a small topic. Offsets without a note, after a crash or from another program, are read in full.
"""

import logging
from bisect import bisect_left
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec
from aiokafka import TopicPartition
from msgspec import Struct

from stocktake.batching import batches
from stocktake.errors import SetupError, UnavailableError
from stocktake.streams.broker import admin_client, reader
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.topics import QUARANTINE_INDEX, Topic, partitions_of

_NOTES_PER_MESSAGE = 200  # Each is at most 6 KB.
_NOTE_SECONDS = 3
_STALLED_MS = 30_000

log = logging.getLogger(__name__)


class Note(Struct, array_like=True, gc=False):
    """A message of a quarantine topic, without its value."""

    partition: int
    offset: int
    key: str
    size: int
    headers: dict[str, str]


_read_notes = msgspec.msgpack.Decoder(list[Note]).decode


async def set_aside(publisher: Publisher, quarantine: Topic, messages: Sequence[Outgoing]) -> None:
    places = await publisher.publish(quarantine, messages)
    notes = [
        _note(place.partition, place.offset, *message)
        for place, message in zip(places, messages, strict=True)
    ]
    key = quarantine.name.encode()
    pages = (Outgoing(key, msgspec.msgpack.encode(page), {}) for page in batches(notes, _NOTES_PER_MESSAGE))
    try:
        await publisher.publish(QUARANTINE_INDEX, pages, timeout=_NOTE_SECONDS)
    except (UnavailableError, SetupError) as error:  # The copies are safe, and a retry would repeat them.
        log.warning(
            f"cannot write {QUARANTINE_INDEX.name}, so listings will be slower", extra={"cause": str(error)}
        )


class NoteReader:
    def __init__(self, url: str, quarantine: Topic) -> None:
        self._url, self._quarantine = url, quarantine
        self._read: dict[TopicPartition, int] = {}

    async def read_new(self) -> list[Note]:
        """Return a note of each message that has come since the last call, by partition and offset."""
        async with admin_client(self._url) as admin:
            copies, index = [
                [TopicPartition(topic.name, number) for number in await partitions_of(admin, topic)]
                for topic in (self._quarantine, QUARANTINE_INDEX)
            ]
        async with reader(self._url) as consumer:
            consumer.assign(partitions := index + copies)
            ends = await consumer.end_offsets(partitions)
            firsts = await consumer.offsets_for_times(dict.fromkeys(partitions, 0))
            unread = {
                each: range(max(first.offset, self._read.get(each, 0)), ends[each]) if first else range(0)
                for each, first in firsts.items()
            }
            # A topic that was made anew uses its offsets again, so older notes are of other messages.
            begun = {each.partition: firsts[each].timestamp for each in copies if unread[each]}
            notes: dict[tuple[int, int], Note] = {}
            for partition in index if begun else ():
                async for page in read_offsets(consumer, partition, unread[partition]):
                    if page.key == self._quarantine.name.encode():
                        notes |= {
                            (note.partition, note.offset): note
                            for note in _read_notes(page.value)
                            if note.partition in begun and page.timestamp >= begun[note.partition]
                        }
            found = []
            for partition in copies:
                number = partition.partition
                unnoted = [offset for offset in unread[partition] if (number, offset) not in notes]
                async for copy in read_offsets(consumer, partition, unnoted):
                    notes[number, copy.offset] = _note_of_record(copy)
                found += [note for offset in unread[partition] if (note := notes.get((number, offset)))]
        self._read = ends
        return found


async def read_offsets(
    consumer: Any, partition: TopicPartition, offsets: Sequence[int]
) -> AsyncIterator[Any]:
    """Yield the messages at some rising offsets, seeking past the stretches between them."""
    position = None
    for wanted in offsets:
        if position is None:
            consumer.assign([partition])
        if position is None or position < wanted:
            consumer.seek(partition, wanted)
        elif position > wanted:
            continue
        if not (fetched := await consumer.getmany(timeout_ms=_STALLED_MS, max_records=16)):
            raise UnavailableError("the broker", f"it stopped delivering {partition.topic}")
        for record in fetched[partition]:
            position = record.offset + 1
            if (place := bisect_left(offsets, record.offset)) < len(offsets) and offsets[
                place
            ] == record.offset:
                yield record


def _note(
    partition: int, offset: int, key: bytes | None, value: bytes | None, headers: Mapping[str, str]
) -> Note:
    return Note(
        partition, offset, (key or b"")[:256].decode(errors="replace"), len(value or b""), dict(headers)
    )


def _note_of_record(record: Any) -> Note:
    headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
    headers["appended-at"] = str(record.timestamp * 10**6)
    return _note(record.partition, record.offset, record.key, record.value, headers)
