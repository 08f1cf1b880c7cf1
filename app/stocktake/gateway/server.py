"""Run a gateway: its two listeners, its roster, and a shutdown that finishes what was begun."""

import asyncio
import logging
import resource
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from stocktake.errors import SetupError
from stocktake.gateway.intake import Intake, warm_up
from stocktake.gateway.routes import Gateway
from stocktake.operations import operations_routes
from stocktake.streams.publisher import Publisher
from stocktake.streams.roster import Roster
from stocktake.streams.topics import AGENTS, BUNDLES, INVENTORY, check_topics

Address = tuple[str, int]

_HANDSHAKE_SECONDS = 15
_IDLE_SECONDS = 15  # For aiohttp a connection is idle until a request's headers are whole.
_DRAIN_SECONDS = 20
_MAX_FILES = 8192  # An open connection takes 256 KiB before it has said who it is.

log = logging.getLogger(__name__)


async def run_gateway(
    broker: str, tls: ssl.SSLContext, listen: Address, operations: Address, gateway_id: str
) -> None:
    """Serve until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    _limit_open_files()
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
        status = await stack.enter_async_context(_listening(pages, operations))
        log.info("listening", extra={"address": _show(address), "operations": _show(_address(status))})
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


@asynccontextmanager
async def serving(gateway: Gateway, tls: ssl.SSLContext, address: Address) -> AsyncIterator[Address]:
    async with _listening(
        gateway.routes(), address, ssl=tls, ssl_handshake_timeout=_HANDSHAKE_SECONDS
    ) as server:
        try:
            yield _address(server)
        finally:
            # Before aiohttp's own shutdown, which stops reading the bodies that are still arriving.
            server.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(gateway.capacity.drain(), _DRAIN_SECONDS)


@asynccontextmanager
async def _listening(
    routes: list[web.RouteDef], address: Address, **tls: Any
) -> AsyncIterator[asyncio.Server]:
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(
        application,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_IDLE_SECONDS,
        max_headers=32,
        read_bufsize=64 << 10,
        shutdown_timeout=1,
    )
    await runner.setup()
    assert runner.server
    try:
        server = await asyncio.get_running_loop().create_server(runner.server, *address, backlog=2048, **tls)
    except OSError as error:
        raise SetupError(f"cannot listen on {_show(address)}: {error.strerror}") from None
    try:
        yield server
    finally:
        server.close()
        await runner.cleanup()


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=2)


def _limit_open_files() -> None:
    """This is the bound on connections. The usual 1,024 is too few for a fleet, and a million too many."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = _MAX_FILES if hard == resource.RLIM_INFINITY else min(_MAX_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _address(server: asyncio.Server) -> Address:
    host, port, *_ = server.sockets[0].getsockname()
    return host, port


def _show(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
