"""From the topic's values to what the store writes, doing the work for a repeated scan only once."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

from msgspec import Struct, structs
from xxhash import xxh3_128_digest

from stocktake.errors import RefusedError
from stocktake.inventory import wire
from stocktake.inventory.contents import Content, check_count, decode_contents
from stocktake.inventory.record import Record, check_envelope, check_not_future
from stocktake.times import DAY, SECOND, month_of_day

_CACHE_BYTES = 256 << 20  # About 9,000 hosts of 2,000 packages.
_BYTES_PER_ROW = 13
_BYTES_PER_CONTENT = 600
_LONG_EXPIRED = 450 * DAY  # Older records share one month, so that they cannot make countless partitions.


class Arrival(Protocol):
    """A value on the topic."""

    @property
    def value(self) -> bytes | None: ...
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def received_at(self) -> int: ...
    @property
    def appended_at(self) -> int: ...


class Accepted(Struct, gc=False):
    record: Record  # Without its items' bytes.
    collected_at: int
    content: Content
    digest: int  # Of the asset, the kind and the items as sent.
    size: int  # Of the items as sent.
    partition: int
    offset: int
    received_at: int
    appended_at: int
    position: int  # Rises along the topic, even where an agent moved to a partition with lower offsets.
    month: int  # The first day of the one that it was collected in, counted from 1970.


class Decoded(NamedTuple):
    rows: int
    size: int  # In memory.


class Folder:
    """Remembers what bytes decode to. That depends on no store, so it is never out of date."""

    def __init__(self) -> None:
        self._contents: dict[bytes, Content] = {}
        self._cached_bytes = 0

    def fold(self, arrivals: Sequence[Arrival]) -> tuple[list[Accepted | RefusedError], Decoded]:
        """Judge each arrival. Also say how much had to be decoded."""
        if self._cached_bytes > _CACHE_BYTES:
            self._contents, self._cached_bytes = {}, 0
        opened = [_open(arrival) for arrival in arrivals]
        # The mode is in the key because the same items can be a fine snapshot and a refused delta.
        unseen = {
            (key, record.mode): record
            for record, _, key in (each for each in opened if isinstance(each, tuple))
            if key not in self._contents
        }
        decoded = dict(zip(unseen, decode_contents(list(unseen.values())), strict=True))
        fresh = {key: content for (key, _), content in decoded.items() if isinstance(content, Content)}
        self._contents |= fresh
        self._cached_bytes += (added := _measure(fresh.values())).size

        outcomes: list[Accepted | RefusedError] = []
        for arrival, each in zip(arrivals, opened, strict=True):
            if isinstance(each, RefusedError):
                outcomes.append(each)
            else:
                record, collected_at, key = each
                content = decoded.get((key, record.mode)) or self._contents[key]
                outcomes.append(_accept(arrival, record, collected_at, key, content))
        return outcomes, added


def newest_of_each_content(accepted: Iterable[Accepted]) -> list[Accepted]:
    """Of records with the same items, the newest replaces every row that the others would write."""
    ordered = sorted(accepted, key=attrgetter("collected_at", "position"))
    return list({(each.record.origin.agent_id, each.digest): each for each in ordered}.values())


def _open(arrival: Arrival) -> tuple[Record, int, bytes] | RefusedError:
    try:
        record = wire.decode(arrival.value)
        collected_at = check_envelope(record)
        check_not_future(collected_at, arrival.received_at)
    except RefusedError as refusal:
        return refusal.with_traceback(None)
    origin = record.origin
    owner = f"{origin.agent_id} {record.kind} {record.encoding.name} {origin.tenant_id}"
    # SHA-256 over all the items took a fifth of a worker's time. A sender can make XXH3 collide, but the
    # owner is hashed with care, so only with its own scans, which it could falsify anyway.
    return record, collected_at, hashlib.sha256(xxh3_128_digest(record.items) + owner.encode()).digest()


def _accept(
    arrival: Arrival, record: Record, collected_at: int, key: bytes, content: Content | RefusedError
) -> Accepted | RefusedError:
    if isinstance(content, RefusedError):
        return content
    try:
        check_count(record, content.listed)
    except RefusedError as refusal:
        return refusal.with_traceback(None)
    envelope, digest = structs.replace(record, items=b""), int.from_bytes(key[:8])
    return Accepted(
        envelope,
        collected_at,
        content,
        digest,
        len(record.items),
        arrival.partition,
        arrival.offset,
        arrival.received_at,
        arrival.appended_at,
        position=arrival.appended_at // SECOND << 31 | arrival.offset & (2**31 - 1),
        month=month_of_day(max(collected_at, arrival.received_at - _LONG_EXPIRED) // DAY),
    )


def _measure(contents: Collection[Content]) -> Decoded:
    rows = sum(len(content.rows) for content in contents)
    shared = sum(entries.table.nbytes for entries in {content.entries for content in contents})
    return Decoded(rows, _BYTES_PER_ROW * rows + _BYTES_PER_CONTENT * len(contents) + shared)
