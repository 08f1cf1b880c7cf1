"""Faust's Kafka consumer, changed to deliver runs of messages and to commit only what it is told.

It overrides private names of Faust and aiokafka, which is why both are pinned.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError
from faust.transport.drivers.aiokafka import Consumer
from faust.types import TP

from stocktake.streams.quarantine import arrival_time
from stocktake.streams.sink import Message

log = logging.getLogger(__name__)

# Faust bounds a poll by count, but a record can be 100 bytes or 4 MiB. So we poll in small steps.
_POLL_BYTES = 24 << 20
_POLL_RECORDS = 8_000
_STEP_RECORDS = 16
_FETCH_WAIT_MS = 50  # Faust hard-codes 1,500, for which idle partitions would hold up a busy one.


@dataclass
class Poll:
    """The value of one Faust event. One event for each message would cost more than storing it."""

    messages: list[Message]
    spans: dict[int, tuple[int, int]]  # For each partition, the offsets that it covers: from, and up to.


@dataclass(frozen=True)
class Bounds:
    """What the broker says about a partition."""

    first: int
    committed: int
    end: int


class RunConsumer(Consumer):
    logger = logging.getLogger("faust.consumer")  # Or Faust would chatter under our name.
    # Set by the worker: given the bounds of newly assigned partitions, the offset to read each from.
    choose_starts: Callable[[Mapping[int, Bounds]], Awaitable[Mapping[int, int]]]
    _placed_for: object = None

    @property
    def _kafka(self) -> Any:
        thread: Any = self._thread
        return thread._ensure_consumer()

    def ends(self) -> dict[int, int]:
        """The end of each assigned partition, as last heard from the broker."""
        return {tp.partition: self._kafka.highwater(tp) or 0 for tp in self._kafka.assignment()}

    def raise_group_errors(self) -> None:
        """aiokafka keeps a fatal group error until it is asked for, and Faust never asks."""
        self._kafka._coordinator.check_errors()

    async def commit_positions(self, positions: Mapping[int, int]) -> bool:
        offsets = {
            tp: positions[tp.partition] for tp in self._kafka.assignment() if tp.partition in positions
        }
        try:
            if offsets:
                await self._in_thread(self._kafka.commit(offsets))
        except (KafkaError, IllegalStateError) as error:
            log.info("the commit will be tried again", extra={"cause": repr(error)})
            return False
        return True

    async def leave_group(self) -> None:
        self.flow_active = False
        await self._in_thread(self._kafka._coordinator.close())

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, Any]]:
        if not self.flow_active:
            await self.wait(self.can_resume_flow, timeout=timeout)
            return
        try:
            poll, last = await self._poll() if await self._place() else (None, None)
        except (KafkaError, IllegalStateError, AssertionError) as error:
            # aiokafka asserts that partitions are still assigned, which a rebalance can undo at any time.
            log.warning("the poll will be tried again", extra={"cause": repr(error)})
            self._placed_for = poll = None
        if poll is None:
            await asyncio.sleep(0.1)
        elif last is not None:
            tp = TP(last.topic, last.partition)
            self._read_offset.pop(tp, None)  # Or Faust would drop what we rewound to, and track gaps.
            message = self._to_message(tp, last)
            message.key, message.value = None, poll
            yield tp, message

    async def perform_seek(self) -> None:
        """Faust would leave a partition that has no commit wherever a dropped fetch left it."""
        self._placed_for = None

    def _new_offset(self, tp: TP) -> None:
        """An acknowledged event is not yet durable, so Faust's own commits must find nothing to do."""
        self._acked.pop(tp, None)
        self._acked_index.pop(tp, None)

    def on_buffer_full(self, tp: TP) -> None:
        """Wait on the full queue. Faust would pause the partition for a second."""

    async def _place(self) -> bool:
        """After each assignment, move to where the store says. Return whether there is anything to read."""
        kafka = self._kafka
        assignment = kafka._subscription.subscription.assignment
        if not (partitions := list(kafka.assignment())):
            return False
        if self._placed_for is not assignment:
            starts = await self.choose_starts(await self._in_thread(_bounds(kafka, partitions)))

            async def seek() -> None:
                kafka._fetcher._fetch_max_wait_ms = _FETCH_WAIT_MS
                for tp in partitions:
                    kafka.seek(tp, starts[tp.partition])

            await self._in_thread(seek())
            self._placed_for = assignment
        return True

    async def _poll(self) -> tuple[Poll, Any]:
        async def poll_if_still_placed() -> tuple[Poll, Any]:
            kafka = self._kafka
            assignment = kafka._subscription.subscription.assignment
            if assignment is self._placed_for:
                found = await _poll(kafka)
                if kafka._subscription.subscription.assignment is assignment:
                    return found
            return Poll([], {}), None

        found: tuple[Poll, Any] = await self._in_thread(poll_if_still_placed())
        return found

    async def _in_thread(self, work: Awaitable[Any]) -> Any:
        thread: Any = self._thread

        async def run() -> Any:
            return await work

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), thread.thread_loop))


async def _bounds(kafka: Any, partitions: list[TopicPartition]) -> dict[int, Bounds]:
    firsts, ends = await kafka.beginning_offsets(partitions), await kafka.end_offsets(partitions)
    return {tp.partition: Bounds(firsts[tp], await kafka.committed(tp) or 0, ends[tp]) for tp in partitions}


async def _poll(kafka: Any) -> tuple[Poll, Any]:
    """Return what has arrived, and the last record of it."""
    starts = {tp: await kafka.position(tp) for tp in kafka.assignment()}
    poll, size, last = Poll([], {}), 0, None
    while size < _POLL_BYTES and len(poll.messages) < _POLL_RECORDS:
        wait_ms = 5 if poll.messages else 500
        if not (fetched := await kafka.getmany(timeout_ms=wait_ms, max_records=_STEP_RECORDS)):
            break
        for tp, records in fetched.items():
            for last in records:
                received_at = arrival_time(last.timestamp, last.headers)
                poll.messages.append(
                    Message(tp.partition, last.offset, received_at, last.key, last.value, last.headers)
                )
                size += last.serialized_value_size
            poll.spans[tp.partition] = starts.get(tp, 0), records[-1].offset + 1
    return poll, last
