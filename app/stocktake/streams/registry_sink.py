"""The bundle topic's way into Postgres."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stocktake.errors import RefusedError
from stocktake.registry.contract import MAX_TOPIC_BYTES, VerifiedBundle
from stocktake.registry.verify import verify
from stocktake.stores.postgres import deliveries
from stocktake.stores.postgres.connection import connect
from stocktake.stores.postgres.registry import open_registry
from stocktake.streams import topics
from stocktake.streams.sink import Message, Positions, Prepared, Quarantine, Refusal

_BUNDLES_PER_WRITE = 200


class Delivery(NamedTuple):
    message: Message
    bundle: VerifiedBundle


class _Addressed(msgspec.Struct):
    tenant_id: str


class RegistrySink:
    """Each call makes its own connection, so none is left broken by an outage or shared by two tasks."""

    name = "registry"
    topic = topics.BUNDLES

    def __init__(self, url: str) -> None:
        self._url = url

    async def open(self) -> str:
        async with open_registry(self._url) as registry:
            return f"stocktake-registry-{registry.site_id}"

    async def positions(self) -> Positions:
        async with connect(self._url) as connection:
            return await deliveries.positions(connection)

    async def forget(self, partition: int) -> None:
        async with connect(self._url) as connection:
            await deliveries.forget(connection, partition)

    def prepare(self, messages: Sequence[Message]) -> Prepared[Delivery]:
        accepted, refused, size = [], [], 0
        for message in messages:
            data = message.value or b""
            try:
                accepted.append(Delivery(message, verify(data, max_bytes=MAX_TOPIC_BYTES)))
                size += len(data)
            except RefusedError as error:
                refused.append(Refusal(message, error, _tenant_of(data)))
        return Prepared(accepted, refused, max(size / MAX_TOPIC_BYTES, len(accepted) / _BUNDLES_PER_WRITE))

    async def write(self, accepted: Sequence[Delivery], positions: Positions, quarantine: Quarantine) -> None:
        async with open_registry(self._url) as registry:
            for message, bundle in accepted:
                try:
                    await deliveries.apply_delivered(registry, bundle, message.partition, message.offset)
                except RefusedError as error:
                    await quarantine([Refusal(message, error, bundle.envelope.tenant_id)])
            await deliveries.advance(registry.connection, positions)


def _tenant_of(data: bytes) -> str | None:
    try:
        return msgspec.json.decode(data, type=_Addressed).tenant_id
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
