"""Faust's Kafka consumer, changed to deliver runs of messages and to commit only what it is told.

It overrides private names of Faust and aiokafka, which is why both are pinned.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError
from faust.exceptions import ConsumerNotStarted
from faust.transport.drivers.aiokafka import Consumer
from faust.types import TP

from stocktake.streams.polls import Bounds, Poll, poll_once
from stocktake.streams.sink import Positions, RestartError

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_FETCH_WAIT_MS = 50  # Faust hard-codes 1,500, for which idle partitions would hold up a busy one.


class RunConsumer(Consumer):
    logger = logging.getLogger("faust.consumer")  # Or Faust would chatter under our name.
    # Set by the worker: what the store holds, and from that and the broker's bounds, where to read from.
    read_positions: Callable[[], Awaitable[Positions]]
    choose_starts: Callable[[Positions, Mapping[int, Bounds]], Awaitable[Positions]]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._placed_for: object = None
        self._delivered: dict[int, int] = {}
        self._commits: dict[int, int] = {}  # What the broker had for each partition when we last knew.
        self._last_poll: Poll | None = None
        self._asked_ends: dict[TopicPartition, int] = {}

    @property
    def _kafka(self) -> Any:
        thread: Any = self._thread
        return thread._ensure_consumer()

    @property
    def _assignment(self) -> Any:
        """A new object after each rebalance, and None before the first."""
        subscription = self._kafka._subscription.subscription
        return subscription and subscription.assignment

    def ends(self) -> dict[int, int]:
        """The end of each assigned partition, as last heard from the broker."""
        assignment = self._assignment  # Read once, since the consumer's thread replaces it.
        return {
            tp.partition: max(assignment.state_value(tp).highwater or 0, self._asked_ends.get(tp, 0))
            for tp in (assignment.tps if assignment else ())
        }

    async def check_broker(self) -> str | None:
        """Return what keeps us from consuming. Also refresh the ends, for a stalled worker's lag."""
        try:
            kafka = self._kafka
        except ConsumerNotStarted:
            return None

        async def check() -> None:
            if kafka._coordinator:
                # After an error, aiokafka stays out of the group until it is asked, and Faust never asks.
                kafka._coordinator.check_errors()
                async with asyncio.timeout(_ANSWER_SECONDS):
                    self._asked_ends = await kafka.end_offsets(list(kafka.assignment()))

        try:
            await self._in_thread(check())
        except TimeoutError:
            return f"cannot reach the broker: no answer in {_ANSWER_SECONDS} s"
        except KafkaError as error:
            return f"cannot consume from the broker: {error}"
        return None

    async def commit_positions(self, positions: Mapping[int, int]) -> bool:
        """Also call it with none, now and then, since it notices a topic that was made anew or restored."""
        assigned = list(self._kafka.assignment())
        offsets = {tp: positions[tp.partition] for tp in assigned if tp.partition in positions}
        try:
            await self._in_thread(self._require_commits_kept(assigned))
            if offsets:
                await self._in_thread(self._kafka.commit(offsets))
        except (KafkaError, IllegalStateError, TimeoutError) as error:
            if offsets:
                log.info("the commit will be tried again", extra={"cause": repr(error)})
            return False
        self._commits |= {tp.partition: offset for tp, offset in offsets.items()}
        return True

    async def _require_commits_kept(self, assigned: list[TopicPartition]) -> None:
        """Such a topic may have grown past our place in the old one, and then nothing else shows it."""
        expected = dict(self._commits)
        async with asyncio.timeout(_ANSWER_SECONDS):
            kept = await self._kafka._coordinator.fetch_committed_offsets(assigned)
        for tp in assigned:
            if (kept[tp].offset if tp in kept else 0) < expected.get(tp.partition, 0):
                raise RestartError(f"the broker has forgotten how far partition {tp.partition} was read")

    async def leave_group(self) -> None:
        self.flow_active = False
        with suppress(ConsumerNotStarted, KafkaError):
            if coordinator := self._kafka._coordinator:
                await self._in_thread(coordinator.close())

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        self._kafka._fetcher._fetch_max_wait_ms = _FETCH_WAIT_MS
        await super().on_partitions_assigned(assigned, generation_id)

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, Any]]:
        if not self.flow_active:
            await self.wait(self.can_resume_flow.wait(), timeout=timeout)
            return
        try:
            poll, last = await self._poll() if await self._place() else (None, None)
        except (KafkaError, IllegalStateError, AssertionError) as error:
            # aiokafka asserts that partitions are still assigned, which a rebalance can undo at any time.
            # An offset that has left the topic ends up here too, and placing again reports the gap.
            log.warning("the poll will be tried again", extra={"cause": repr(error)})
            self._placed_for = poll = None
            if self._last_poll:  # What is still on its way must not count as a gap.
                await self.wait_first(self._last_poll.taken.wait(), self.suspend_flow.wait())
        if poll is None:
            await asyncio.sleep(0.1)
        elif last is not None:
            tp = TP(last.topic, last.partition)
            self._read_offset.pop(tp, None)  # Or Faust would drop what we rewound to, and track gaps.
            message: Any = self._to_message(tp, last)
            message.key, message.value = None, poll
            self._last_poll = poll
            yield tp, message

    async def perform_seek(self) -> None:
        """Faust would leave a partition that has no commit wherever a dropped fetch left it."""
        self._placed_for = self._last_poll = None

    def _new_offset(self, tp: TP) -> None:
        """An acknowledged event is not yet durable, so Faust's own commits must find nothing to do."""
        self._acked.pop(tp, None)
        self._acked_index.pop(tp, None)

    async def _place(self) -> bool:
        """After each assignment, move to where the store says. Return whether there is anything to read."""
        kafka, assignment = self._kafka, self._assignment
        if not (partitions := list(assignment.tps if assignment else ())):
            return False
        if self._placed_for is not assignment:
            # The store first: another worker could take it past bounds that were read before an outage.
            held = await self.read_positions()
            bounds = await self._in_thread(_bounds(kafka, partitions))
            self._commits = {number: each.committed for number, each in bounds.items()} | self._commits
            self._delivered = dict(await self.choose_starts(held, bounds))

            async def seek() -> None:
                for tp in partitions:
                    kafka.seek(tp, self._delivered[tp.partition])

            await self._in_thread(seek())
            self._placed_for = assignment
        return True

    async def _poll(self) -> tuple[Poll, Any]:
        async def poll_if_still_placed() -> tuple[Poll, Any]:
            if (assignment := self._assignment) is self._placed_for:
                found = await poll_once(self._kafka, self._delivered)
                if self._assignment is assignment:
                    return found
            return Poll([], {}), None

        found: tuple[Poll, Any] = await self._in_thread(poll_if_still_placed())
        self._delivered |= {partition: end for partition, (_, end) in found[0].spans.items()}
        return found

    async def _in_thread(self, work: Awaitable[Any]) -> Any:
        thread: Any = self._thread

        async def run() -> Any:
            return await work

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), thread.thread_loop))


async def _bounds(kafka: Any, partitions: list[TopicPartition]) -> dict[int, Bounds]:
    firsts, ends = await kafka.beginning_offsets(partitions), await kafka.end_offsets(partitions)
    return {tp.partition: Bounds(firsts[tp], await kafka.committed(tp) or 0, ends[tp]) for tp in partitions}
