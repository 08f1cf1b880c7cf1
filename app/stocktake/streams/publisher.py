"""Publish messages, and know when the broker holds them."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaProducer, errors

from stocktake.errors import UnavailableError
from stocktake.streams import topics
from stocktake.streams.broker import broker_errors, connection_options

MAX_VALUE_BYTES = 64 << 20  # Before compression. A topic's own limit applies after it.

_ACKNOWLEDGE_SECONDS = 30.0
_OUT_OF_STEP = (errors.OutOfOrderSequenceNumber, errors.UnknownProducerId, errors.ProducerFenced)


class Outgoing(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Mapping[str, str]


class Position(NamedTuple):
    partition: int
    offset: int


class Publisher:
    """An idempotent producer that waits for all in-sync replicas. Messages of one key keep their order."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._producer: Any = None
        self._restarting = asyncio.Lock()

    async def __aenter__(self) -> Self:
        producer = AIOKafkaProducer(
            **connection_options(self._url),
            enable_idempotence=True,
            compression_type="zstd",
            max_batch_size=512 << 10,
            max_request_size=MAX_VALUE_BYTES + (8 << 20),
        )
        try:
            with broker_errors():
                await producer.start()
        except BaseException:
            await _stop(producer)
            raise
        self._producer = producer
        return self

    async def __aexit__(self, *_: object) -> None:
        await _stop(self._producer)

    async def publish(
        self, topic: topics.Topic, messages: Iterable[Outgoing], *, timeout: float = _ACKNOWLEDGE_SECONDS
    ) -> list[Position]:
        """Return once every message is acknowledged. After an error, any of them may still be written."""
        producer = self._producer
        receipts: list[asyncio.Future[Position]] = []
        with broker_errors():
            try:
                async with asyncio.timeout(timeout):
                    for key, value, headers in messages:
                        encoded = [(name, text.encode()) for name, text in headers.items()]
                        # A message with neither key nor value cannot be sent.
                        value = b"" if key is None and value is None else value
                        receipts.append(await producer.send(topic.name, value, key, headers=encoded))
                    return [Position((done := await receipt).partition, done.offset) for receipt in receipts]
            except _OUT_OF_STEP:
                # After one refused batch, aiokafka's sequence numbers never match the broker's again.
                async with self._restarting:
                    if self._producer is producer:
                        await self.__aenter__()
                        await _stop(producer)
                raise
            except TimeoutError:
                raise UnavailableError("the broker", f"no acknowledgement in {timeout:.0f} s") from None
            finally:
                for receipt in receipts:  # Or asyncio would report each failure once more.
                    receipt.add_done_callback(lambda future: future.cancelled() or future.exception())


async def _stop(producer: Any) -> None:
    # Stopping waits to deliver what timed out, for as long as the broker is away.
    with suppress(TimeoutError):
        await asyncio.wait_for(producer.stop(), 2)
