"""Replay a topic into its store, while the store keeps answering and messages keep arriving."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition, errors
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from stocktake.errors import InputError, UnavailableError
from stocktake.stores import postgres
from stocktake.stores.clickhouse import carry, reads, schema
from stocktake.stores.clickhouse.carry import Carrier, Horizon
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.schema import READ, WRITTEN, Generation
from stocktake.streams import progress
from stocktake.streams.broker import reader
from stocktake.streams.inventory_sink import InventorySink
from stocktake.streams.publisher import Publisher
from stocktake.streams.quarantine import Gap, read_entries, read_quarantine
from stocktake.streams.registry_sink import RegistrySink
from stocktake.streams.replay import Replay
from stocktake.streams.sink import Positions, Sink
from stocktake.streams.stretches import reader_at
from stocktake.streams.topics import INVENTORY, QUARANTINES, Topic, check_topics, used_by_worker

_SESSION_SECONDS = 6  # The least that brokers allow by default.
_NEARLY_LEVEL_SECONDS = 3
_MAX_PASSES = 10
_COMMIT_SECONDS = 30

OnProgress = Callable[[int, int], None]  # Messages done, and in all.


@dataclass(frozen=True)
class Outcome:
    replayed: int
    quarantined: int  # Those that were not in quarantine before.
    carried: int = 0
    lost: str | None = None


async def rebuild_inventory(
    broker: str, clickhouse: str, on_progress: OnProgress, *, accept_loss: bool, grace_seconds: float
) -> Outcome:
    """Fill the next generation and switch to it. After a stop at any point, another call carries on."""
    sink = _NextGenerationSink(clickhouse)
    async with _replaying(broker, sink, on_progress) as replay:
        with ClickHouse(clickhouse) as store:
            source, target = await asyncio.to_thread(_choose_generations, store)
            horizons = await _horizons(broker)
            extents = await progress.extents(broker, INVENTORY)
            gaps = [gap for gap in (await read_quarantine(broker, INVENTORY))[1] if gap.group == source.group]
            lost = await asyncio.to_thread(_describe_loss, store, source, horizons, extents, gaps)
            if lost and not accept_loss:
                raise InputError(f"{lost}. Restore a backup, or go on without them with --accept-loss")
            await sink.begin(target, horizons)
            replay.quarantine.has_workers = await _has_members(broker, source.group, target.group)

            started = time.time_ns()
            await replay.to_end()
            # After the replay, so that what left the topic during it is carried too.
            horizons = await _horizons(broker)
            refused = [(*each.refused_at, each.received_at) for each in await read_entries(broker, INVENTORY)]
            carried = await asyncio.to_thread(
                lambda: Carrier(store, source, horizons).carry(target, started, refused)
            )
            if await asyncio.to_thread(schema.greatest, store, WRITTEN) != target.number:
                await _get_nearly_level(replay)
                await _commit(broker, INVENTORY, target.group, replay.positions, patience=_COMMIT_SECONDS)
                await asyncio.to_thread(schema.set_mark, store, target, WRITTEN)
            # Workers look at the mark before each write, so the old tables hold nothing past this end.
            await replay.to_end()
            await asyncio.to_thread(schema.publish, store, target)
            await _commit(broker, INVENTORY, target.group, replay.positions)

            if old := {number for number in schema.existing(store) if number < target.number}:
                await asyncio.sleep(grace_seconds)
            for number in old:
                await asyncio.to_thread(schema.drop_generation, store, Generation(number))
    return Outcome(replay.stored, replay.quarantine.added, carried, lost)


async def rebuild_registry(broker: str, url: str, on_progress: OnProgress) -> Outcome:
    """Apply every bundle on the topic again. The registry only grows, so nothing is replaced or dropped."""
    sink = RegistrySink(url)
    async with _replaying(broker, sink, on_progress) as replay:
        await postgres.migrate(url)
        group = await sink.open()
        replay.quarantine.has_workers = await _has_members(broker, group)
        gone = progress.overtaken(await sink.positions(), await progress.extents(broker, sink.topic))
        # A bundle can continue a chain that came from another sender, and so on another partition.
        await replay.to_end(from_start=True, in_time_order=True)
        await _commit(broker, sink.topic, group, replay.positions)
    lost = f"{gone:,} of the topic's bundles left it before Postgres took them" if gone else None
    return Outcome(replay.stored, replay.quarantine.added, lost=lost)


class _NextGenerationSink(InventorySink):
    """Writes a generation of our choosing, where a worker writes the one that is marked."""

    async def begin(self, target: Generation, horizons: dict[int, Horizon]) -> None:
        self._generation = target
        if not await self._call(schema.is_whole, target):
            await self._call(schema.drop_generation, target)
        await self._call(schema.create_generation, target)
        for partition in await self._call(carry.outdated_partitions, target, horizons):
            await self.forget(partition)

    async def positions(self) -> Positions:
        return await self._call(reads.positions, self._generation)


def _choose_generations(store: ClickHouse) -> tuple[Generation, Generation]:
    schema.create_control_tables(store)
    number = schema.greatest(store, READ)
    if not number:
        # The marks are gone, or the first tables were never finished. If there are two sets, the older is
        # the one that was in use.
        number = min(schema.existing(store), default=1)
        number = min(number, (schema.greatest(store, WRITTEN) or number + 1) - 1) or 1
    return Generation(number), Generation(number + 1)


def _describe_loss(
    store: ClickHouse,
    source: Generation,
    horizons: dict[int, Horizon],
    extents: dict[int, progress.Extent],
    gaps: list[Gap],
) -> str | None:
    """Say what neither the topic nor the old tables can supply."""
    carrier = Carrier(store, source, horizons)
    if carrier.missing:
        left = sum(each.first for each in extents.values())
        if not left and not carrier.predates_topic():
            return None
        what = f"its first {left:,} messages" if left else "the records from before it was made anew"
        tables = ", ".join(table + source.suffix for table in carrier.missing)
        return f"the topic no longer holds {what}, and these tables are gone or damaged: {tables}"
    has_positions = "progress" in schema.intact_tables(store, source)
    if unread := progress.overtaken(reads.positions(store, source) if has_positions else {}, extents, gaps):
        return f"the topic no longer holds its first messages, and the tables lack up to {unread:,} of them"
    return None


async def _horizons(broker: str) -> dict[int, Horizon]:
    now = time.time_ns()
    extents = await progress.extents(broker, INVENTORY)
    # An empty partition holds nothing that the tables have, whatever the broker's clock says.
    horizons = {number: Horizon(each.first, now + 86_400 * 10**9) for number, each in extents.items()}
    if starts := {number: each.first for number, each in extents.items() if each.first < each.end}:
        async with reader_at(broker, INVENTORY, starts) as consumer:
            for partition in consumer.assignment():
                while await consumer.position(partition) < extents[partition.partition].end:
                    if fetched := await consumer.getmany(partition, timeout_ms=500, max_records=1):
                        appended_at = fetched[partition][0].timestamp * 10**6
                        horizons[partition.partition] = Horizon(starts[partition.partition], appended_at)
                        break
    return horizons


async def _get_nearly_level(replay: Replay) -> None:
    """Answers stand still from the handover to the switch, so leave little to replay between the two."""
    for _ in range(_MAX_PASSES):
        started = time.monotonic()
        await replay.to_end()
        if time.monotonic() - started < _NEARLY_LEVEL_SECONDS:
            return


@asynccontextmanager
async def _replaying(broker: str, sink: Sink[Any], on_progress: OnProgress) -> AsyncIterator[Replay]:
    """Membership of a group is the lock: it holds across machines, and lapses if this process dies."""
    await check_topics(broker, used_by_worker(sink.topic))
    group = f"stocktake-rebuild-{sink.name}"
    taken = InputError(f"another rebuild of the {sink.name} is running")
    deadline = time.monotonic() + _SESSION_SECONDS + 2
    while await _has_members(broker, group):
        if time.monotonic() > deadline:
            raise taken
        await asyncio.sleep(0.5)
    async with reader(
        broker,
        QUARANTINES[sink.topic].name,
        group_id=group,
        auto_offset_reset="latest",
        session_timeout_ms=_SESSION_SECONDS * 1000,
        heartbeat_interval_ms=500,
        max_poll_interval_ms=2**31 - 1,
    ):
        if len(await progress.members(broker, group)) > 1:
            raise taken
        async with Publisher(broker) as publisher:
            yield Replay(broker, sink, publisher, on_progress)


# A new broker chooses a coordinator for groups only once it is asked for one.
@retry(
    retry=retry_if_exception_type(UnavailableError),
    wait=wait_fixed(0.3),
    stop=stop_after_delay(15),
    reraise=True,
)
async def _has_members(broker: str, *groups: str) -> bool:
    return any([await progress.members(broker, group) for group in groups])


async def _commit(broker: str, topic: Topic, group: str, positions: Positions, patience: float = 0) -> None:
    """Spare a group's workers the replay. Once it has members, only they may commit."""
    offsets = {TopicPartition(topic.name, number): offset for number, offset in positions.items()}
    deadline = time.monotonic() + patience
    async with reader(broker, group_id=group) as consumer:
        consumer.assign(list(offsets))
        while True:
            try:
                await consumer.commit(offsets)
                return
            except errors.CommitFailedError:
                if not patience:
                    return
                if time.monotonic() > deadline:
                    raise UnavailableError("the broker", f"the group {group} is in use") from None
                await asyncio.sleep(0.5)
