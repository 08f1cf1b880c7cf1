"""What a worker needs from the store behind a topic."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from stocktake.errors import RefusedError
from stocktake.streams.topics import Topic

T = TypeVar("T")

# For each partition, the offset after the last message that is stored or quarantined.
Positions = Mapping[int, int]


class Message(Struct, gc=False):
    partition: int
    offset: int
    received_at: int  # When the broker appended it; for a redriven message, when it first did.
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]
    appended_at: int  # When the broker appended this very message.


class Refusal(NamedTuple):
    message: Message
    error: RefusedError
    tenant_id: str | None  # Where the message could be read far enough to tell.


class Prepared(NamedTuple, Generic[T]):
    accepted: list[T]
    refused: list[Refusal]
    fullness: float  # The share of one write that this makes up. A write starts once shares add up to 1.


# Returns once the copies are durable, waiting out any outage of the broker.
Quarantine = Callable[[Sequence[Refusal]], Awaitable[None]]


class RestartError(Exception):
    """What the worker believes about its store no longer holds. It starts afresh, from what is durable."""


class Sink(Protocol[T]):
    """Any coroutine may raise `UnavailableError`, and is then called again with the same arguments."""

    name: str
    topic: Topic

    async def open(self) -> str:
        """Check the schema, and return the name of the consumer group that feeds this store."""

    async def positions(self) -> Positions:
        """How far the store holds each partition. It can be called during a write."""

    async def forget(self, partition: int) -> None:
        """Drop a position that lies past the end of a topic that was made anew."""

    def prepare(self, messages: Sequence[Message]) -> Prepared[T]:
        """Decode and check, with no I/O. It runs in a thread, while earlier messages are written."""

    async def write(self, accepted: Sequence[T], positions: Positions, quarantine: Quarantine) -> None:
        """Make `accepted` durable and then record `positions`, which never move back. Must be idempotent.

        What only the store can refuse goes to `quarantine` before any position passes it.
        """
