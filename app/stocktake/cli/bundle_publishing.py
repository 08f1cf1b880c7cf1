"""Put bundles on the topic, and learn what became of them."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from stocktake.cli.bundle_files import BundleFiles
from stocktake.errors import RefusedError, UnavailableError
from stocktake.registry.contract import MEDIA_TYPE
from stocktake.settings import Settings
from stocktake.streams.publisher import Outgoing, Position, Publisher
from stocktake.streams.quarantine import read_entries
from stocktake.streams.topics import BUNDLES, check_topics

_POLL_SECONDS = 0.1
_MAX_KEY_BYTES = 1024

Row = dict[str, Any]


async def through_gateway(url: str, credentials: Path, files: BundleFiles, rows: list[Row]) -> None:
    from stocktake.gateway.client import GatewayClient

    async with GatewayClient(url, credentials) as client:
        for file in files:
            try:
                await client.send_bundle(file.load()[0])
            except RefusedError as error:
                files.refuse(file.path, error)
            else:
                rows.append(file.summary | {"outcome": "published"})


async def through_broker(
    settings: Settings, files: BundleFiles, rows: list[Row], agent: str | None, wait_seconds: float | None
) -> None:
    async with AsyncExitStack() as stack:
        outcome = None if wait_seconds is None else await _Outcomes.open(settings, stack, wait_seconds)
        await check_topics(settings.broker, [BUNDLES])
        publisher = await stack.enter_async_context(Publisher(settings.broker))
        for file in files:
            key = (agent or file.summary["producer_id"]).encode()[:_MAX_KEY_BYTES]
            message = Outgoing(key, file.load()[0], {"content-type": MEDIA_TYPE})
            [position] = await publisher.publish(BUNDLES, [message])
            rows.append(row := file.summary | position._asdict() | {"outcome": "published"})
            if outcome:  # Waiting for each in turn also keeps the order across partitions.
                row |= await outcome.at(position)
                if row["outcome"] == "refused":
                    files.refuse(file.path, row["detail"])


class _Outcomes:
    """Reads the store's position, which passes a bundle only once it is applied or quarantined."""

    def __init__(self, broker_url: str, connection: Any, seconds: float) -> None:
        self._broker_url, self._connection, self._seconds = broker_url, connection, seconds

    @classmethod
    async def open(cls, settings: Settings, stack: AsyncExitStack, seconds: float) -> "_Outcomes":
        from stocktake.stores.postgres.registry import open_registry

        registry = await stack.enter_async_context(open_registry(settings.postgres))
        return cls(settings.broker, registry.connection, seconds)

    async def at(self, position: Position) -> Row:
        from stocktake.stores.postgres import deliveries

        try:
            async with asyncio.timeout(self._seconds):
                while (await deliveries.positions(self._connection)).get(
                    position.partition, 0
                ) <= position.offset:
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            cause = f"no outcome in {self._seconds:.0f} s. The bundle stays on the topic until one runs"
            raise UnavailableError("a registry worker", cause) from None
        if counts := await deliveries.counts(self._connection, *position):
            return {"outcome": "applied", "appended": counts[0], "skipped": counts[1]}
        for entry in reversed(await read_entries(self._broker_url, BUNDLES)):
            if (entry.partition, entry.offset) == position:
                return {"outcome": "refused", "reason": entry.reason, "detail": entry.detail}
        return {
            "outcome": "refused",
            "reason": None,
            "detail": "it was quarantined, and has since been redriven",
        }
