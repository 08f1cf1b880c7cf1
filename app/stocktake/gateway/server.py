"""Run a gateway: its two listeners, its roster, and a shutdown that finishes what was begun."""

import asyncio
import logging
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from stocktake.gateway.intake import Intake, warm_up
from stocktake.gateway.listening import Address, address_of, limit_open_files, listening, show_address
from stocktake.gateway.routes import Gateway
from stocktake.operations import operations_routes
from stocktake.streams.publisher import Publisher
from stocktake.streams.roster import Roster
from stocktake.streams.topics import AGENTS, BUNDLES, INVENTORY, check_topics

_DRAIN_SECONDS = 20

log = logging.getLogger(__name__)


async def run_gateway(
    broker: str, tls: ssl.SSLContext, listen: Address, operations: Address, gateway_id: str
) -> None:
    """Serve until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    limit_open_files()
    warm_up()
    await check_topics(broker, [AGENTS, INVENTORY, BUNDLES])
    async with AsyncExitStack() as stack:
        gateway = Gateway(Roster(), await stack.enter_async_context(Publisher(broker)), Intake(gateway_id))
        tasks = [
            asyncio.create_task(work)
            for work in (gateway.roster.follow(broker), gateway.intake.run(), stop.wait())
        ]
        stack.push_async_callback(_cancel, tasks)

        def why_not_ready() -> str | None:
            return "stopping" if stop.is_set() else None if gateway.roster.is_fresh else "roster_stale"

        while not (gateway.roster.is_fresh or any(task.done() for task in tasks)):
            await asyncio.sleep(0.02)
        pages = operations_routes(why_not_ready, gateway.metrics.registry)
        address = await stack.enter_async_context(serving(gateway, tls, listen))
        status = await stack.enter_async_context(listening(pages, operations))
        log.info(
            "listening",
            extra={"address": show_address(address), "operations": show_address(address_of(status))},
        )
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


@asynccontextmanager
async def serving(gateway: Gateway, tls: ssl.SSLContext, address: Address) -> AsyncIterator[Address]:
    async with listening(gateway.routes(), address, tls) as server:
        try:
            yield address_of(server)
        finally:
            # Before aiohttp's own shutdown, which stops reading the bodies that are still arriving.
            server.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(gateway.capacity.drain(), _DRAIN_SECONDS)


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=2)
