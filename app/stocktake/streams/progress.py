"""How far each store is behind its topic, and who is feeding it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment

from stocktake.streams.broker import admin_client, reader
from stocktake.streams.quarantine import Gap
from stocktake.streams.sink import Positions
from stocktake.streams.topics import Topic, partitions_of


@dataclass(frozen=True)
class Extent:
    """The offsets that a partition holds: from `first`, up to `end`."""

    first: int
    end: int


@dataclass(frozen=True)
class Member:
    client: str
    host: str
    partitions: list[int]


async def extents(url: str, topic: Topic) -> dict[int, Extent]:
    async with admin_client(url) as admin:
        partitions = [TopicPartition(topic.name, number) for number in await partitions_of(admin, topic)]
    async with reader(url) as consumer:
        consumer.assign(partitions)
        firsts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
    return {each.partition: Extent(firsts[each], ends[each]) for each in partitions}


def lag(held: Positions, topic: dict[int, Extent]) -> int:
    """Count the messages that the topic has and the store has not."""
    return sum(max(each.end - max(held.get(number, 0), each.first), 0) for number, each in topic.items())


def overtaken(held: Positions, topic: dict[int, Extent], passed: Iterable[Gap] = ()) -> int:
    """Count the messages that left the topic before the store took them, with gaps that it has passed."""
    ahead = [(number, held.get(number, 0), each.first) for number, each in topic.items()]
    count, counted_to = 0, dict[int, int]()
    for number, start, end in sorted([*ahead, *((gap.partition, gap.start, gap.end) for gap in passed)]):
        if end > (start := max(start, counted_to.get(number, 0))):
            count, counted_to[number] = count + end - start, end
    return count


async def members(url: str, group: str) -> list[Member]:
    async with admin_client(url) as admin:
        [response] = await admin.describe_consumer_groups([group])
    decode: Callable[[bytes], Any] = ConsumerProtocolMemberAssignment.decode
    return [
        Member(
            client,
            host.lstrip("/"),
            sorted(tp.partition for tp in decode(share).partitions()) if share else [],
        )
        for _, client, host, _, share in response.groups[0][5]
    ]
