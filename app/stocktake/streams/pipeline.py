"""The order in which a worker does things: quarantine, write, and only then commit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Protocol, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential_jitter

from stocktake.errors import UnavailableError
from stocktake.streams.polls import Bounds, Poll
from stocktake.streams.publisher import Outgoing
from stocktake.streams.quarantine import Gap, copy_of
from stocktake.streams.sink import Positions, Refusal, RestartError, Sink
from stocktake.streams.worker_status import WorkerStatus

T = TypeVar("T")

_MIN_WRITE_INTERVAL = 0.2  # Seconds. A steady trickle must not make more parts than a store can merge.
_MAX_BATCH_AGE = 10.0
_IDLE_CHECK_INTERVAL = 2.0


SetAside = Callable[[Sequence[Outgoing]], Awaitable[None]]


class Membership(Protocol):
    """Whoever feeds the pipeline, as far as it concerns the writer."""

    def ends(self) -> Positions: ...

    async def commit_positions(self, positions: Positions) -> bool: ...


@dataclass
class _Batch(Generic[T]):
    accepted: list[T] = field(default_factory=list)
    positions: dict[int, int] = field(default_factory=dict)
    fullness: float = 0
    opened_at: float = field(default_factory=time.monotonic)


class Pipeline(Generic[T]):
    """Fills one batch while the one before it is written."""

    def __init__(self, sink: Sink[T], set_aside: SetAside, status: WorkerStatus) -> None:
        self._sink = sink
        self._set_aside = partial(retrying, status, set_aside)
        self._status = status
        self._batch: _Batch[T] = _Batch()
        self._changed = asyncio.Condition()
        # For each partition, the offset below which all is in a batch, and below which all is in the store.
        self._taken: dict[int, int] = {}
        self._durable = status.positions
        self._uncommitted: dict[int, int] = {}

    async def read_positions(self) -> Positions:
        return await retrying(self._status, self._checked_positions)

    async def choose_starts(self, held: Positions, bounds: Mapping[int, Bounds]) -> Positions:
        """Start from the store's position or the group's commit, whichever is behind."""
        for partition, known in bounds.items():
            stored, taken = held.get(partition, 0), self._taken.get(partition, 0)
            if taken > known.end:
                raise RestartError(f"partition {partition} has lost messages that were read from it")
            if stored > known.end:
                await retrying(self._status, self._sink.forget, partition)
                stored = 0
            self._durable[partition] = max(stored, self._durable.get(partition, 0))
            if (reached := max(stored, taken)) < known.first:
                await self._pass(Gap(self._status.group, partition, reached, known.first))
            start = max(min(stored, known.committed), known.first)
            self._taken[partition] = max(start, self._taken.get(partition, 0))
        return self._taken

    async def take(self, poll: Poll) -> None:
        for partition, (start, _) in poll.spans.items():
            if start > self._taken[partition]:
                raise RestartError(f"messages of partition {partition} were dropped on their way here")
        prepared = await asyncio.to_thread(self._sink.prepare, poll.messages)
        await self._quarantine(prepared.refused)
        async with self._changed:
            if not self._batch.positions:
                self._batch.opened_at = time.monotonic()
            self._batch.accepted += prepared.accepted
            self._batch.fullness += prepared.fullness
            for partition, (_, end) in poll.spans.items():
                self._batch.positions[partition] = self._taken[partition] = max(end, self._taken[partition])
            poll.messages.clear()  # Faust holds on to its last event.
            poll.taken.set()
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._batch.fullness < 1)

    async def write_forever(self, consumer: Membership) -> None:
        while True:
            batch = await self._next_batch(consumer)
            started = time.monotonic()
            await retrying(self._status, self._write, batch)
            for partition, end in batch.positions.items():
                self._durable[partition] = max(end, self._durable.get(partition, 0))
            self._status.note_stored(len(batch.accepted))
            await self._commit(consumer, batch.positions)
            if batch.fullness < 1:
                await asyncio.sleep(started + _MIN_WRITE_INTERVAL - time.monotonic())

    async def _next_batch(self, consumer: Membership) -> _Batch[T]:
        """Wait until a write is due. With nothing to write, return an empty batch now and then."""

        def is_due() -> bool:
            if not self._batch.positions:
                return False
            is_level = all(self._taken.get(partition, 0) >= end for partition, end in consumer.ends().items())
            is_old = time.monotonic() - self._batch.opened_at > _MAX_BATCH_AGE
            return is_level or is_old or self._batch.fullness >= 1

        async with self._changed:
            while not is_due():
                try:
                    async with asyncio.timeout(_IDLE_CHECK_INTERVAL):
                        await self._changed.wait()
                except TimeoutError:
                    break
            batch, self._batch = self._batch, _Batch()
            self._changed.notify_all()
        return batch

    async def _write(self, batch: _Batch[T]) -> None:
        await self._checked_positions()
        if batch.positions:
            await self._sink.write(batch.accepted, batch.positions, self._quarantine)

    async def _checked_positions(self) -> Positions:
        """A store that went back (a restored backup) must be refilled before its position moves on."""
        expected = dict(self._durable)
        held = await self._sink.positions()
        for partition, offset in expected.items():
            if held.get(partition, 0) < offset:
                raise RestartError(f"the store no longer holds partition {partition} up to {offset}")
        return held

    async def _commit(self, consumer: Membership, written: Positions) -> None:
        self._uncommitted |= written
        if await consumer.commit_positions(self._uncommitted):
            self._uncommitted.clear()

    async def _quarantine(self, refusals: Sequence[Refusal]) -> None:
        if refusals:
            await self._set_aside([copy_of(self._sink.topic, refusal) for refusal in refusals])
            self._status.note_refused(refusals)

    async def _pass(self, gap: Gap) -> None:
        """Leave a lasting mark of messages that left the topic unread, and only then move past them."""
        await self._set_aside([gap.mark()])
        self._status.note_gap(gap.partition, gap.start, gap.end)
        self._batch.positions[gap.partition] = self._taken[gap.partition] = gap.end


async def retrying(status: WorkerStatus, attempt: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """Wait out an outage, however long, showing it meanwhile."""
    waiter = object()

    def note(state: RetryCallState) -> None:
        status.note_outage(waiter, str(state.outcome and state.outcome.exception()))

    backoff = wait_exponential_jitter(multiplier=0.2, max=5, jitter=0.2)
    retry = AsyncRetrying(retry=retry_if_exception_type(UnavailableError), wait=backoff, before_sleep=note)
    try:
        return await retry(attempt, *arguments)
    finally:
        status.note_recovery(waiter)
