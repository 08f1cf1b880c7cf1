"""Feed a sink from its topic in this process, by the worker's own pipeline but outside its group."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stocktake.streams import progress
from stocktake.streams.pipeline import Pipeline
from stocktake.streams.polls import Bounds, Poll
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.quarantine import is_copy, refused_at
from stocktake.streams.quarantine_index import NoteReader, set_aside
from stocktake.streams.sink import Positions, Refusal, Sink
from stocktake.streams.stretches import read_stretch
from stocktake.streams.topics import QUARANTINES, Topic
from stocktake.streams.worker_status import WorkerStatus

_WORKERS_TURN_SECONDS = 15


class Replay(WorkerStatus):
    """Each `to_end` goes on from where the last one stopped. Its counts are those of a worker's status."""

    def __init__(
        self, url: str, sink: Sink[Any], publisher: Publisher, on_progress: Callable[[int, int], None]
    ) -> None:
        super().__init__(sink.name)
        self._url, self._sink, self._on_progress = url, sink, on_progress
        self._extents: dict[int, progress.Extent] = {}
        self._stored_more = asyncio.Event()
        self.quarantine = _QuarantineOnce(url, publisher, QUARANTINES[sink.topic])

    async def to_end(self, *, from_start: bool = False, in_time_order: bool = False) -> None:
        """Return once the store holds all that the topic held when this was called."""
        self._extents = await progress.extents(self._url, self._sink.topic)
        pipeline = Pipeline(self._sink, self.quarantine.set_aside, self)
        bounds = {
            number: Bounds(each.first, 0 if from_start else sys.maxsize, each.end)
            for number, each in self._extents.items()
        }
        starts = dict(await pipeline.choose_starts(await pipeline.read_positions(), bounds))
        if from_start:  # Or a store that is already level would end the replay before its last write.
            self.positions.update(starts)
        self.note_stored(0)
        ends = {number: each.end for number, each in self._extents.items()}
        polls = read_stretch(self._url, self._sink.topic, starts, ends, in_time_order=in_time_order)

        async def feed() -> None:
            # The store must also learn where the partitions begin that have nothing to read.
            await pipeline.take(Poll([], {number: (start, start) for number, start in starts.items()}))
            async for poll in polls:
                await pipeline.take(poll)
            while any(self.positions.get(number, 0) < end for number, end in ends.items()):
                self._stored_more.clear()
                await self._stored_more.wait()

        writing = pipeline.write_forever(_NoGroup(ends))
        tasks = [asyncio.create_task(feed()), asyncio.create_task(writing)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await polls.aclose()

    def note_stored(self, count: int) -> None:
        super().note_stored(count)
        total = progress.lag({}, self._extents)
        self._on_progress(total - progress.lag(self.positions, self._extents), total)
        self._stored_more.set()

    def note_refused(self, refusals: Sequence[Refusal]) -> None:
        """Most were reported when they first came."""

    def note_gap(self, partition: int, start: int, first: int) -> None:
        """Whoever starts a replay sees to what the topic has lost."""


class _NoGroup:
    """Stands where the pipeline expects a member of a group."""

    def __init__(self, ends: Positions) -> None:
        self._ends = ends

    def ends(self) -> Positions:
        return self._ends

    async def commit_positions(self, positions: Positions) -> bool:
        return True


class _QuarantineOnce:
    """Leaves out each copy that the quarantine topic already has, whether or not it was redriven since."""

    def __init__(self, url: str, publisher: Publisher, topic: Topic) -> None:
        self._publisher, self._topic, self._notes = publisher, topic, NoteReader(url, topic)
        self._known: set[tuple[str, str | None]] = set()
        self.added = 0
        self.has_workers = False

    async def set_aside(self, messages: Sequence[Outgoing]) -> None:
        # A mark of a gap is left out too: it is a worker's, and a rebuild reports its own losses.
        fresh = self._unknown(each for each in messages if is_copy(each.headers))
        # Running workers are about to refuse the same messages, and would not look for our copies.
        deadline = time.monotonic() + _WORKERS_TURN_SECONDS * self.has_workers
        while fresh:
            if await self._catch_up():
                deadline = time.monotonic() + _WORKERS_TURN_SECONDS * self.has_workers
            if (fresh := self._unknown(fresh)) and time.monotonic() >= deadline:
                self.has_workers = False  # They are stuck, or past these, so wait for them no more.
                break
            await asyncio.sleep(0.2 * bool(fresh))
        await set_aside(self._publisher, self._topic, fresh)
        self.added += len(fresh)

    def _unknown(self, copies: Iterable[Outgoing]) -> list[Outgoing]:
        def is_known(place: str, at: str | None) -> bool:
            return (place, at) in self._known or (place, None) in self._known

        return [copy for copy in copies if not is_known(*_identity(copy.headers))]

    async def _catch_up(self) -> bool:
        known = len(self._known)
        self._known.update(
            _identity(note.headers) for note in await self._notes.read_new() if is_copy(note.headers)
        )
        return len(self._known) > known


def _identity(headers: Mapping[str, str]) -> tuple[str, str | None]:
    """With the time, since a new topic uses its offsets again. The specification's projector writes none."""
    return refused_at(headers), headers.get("source-time")
