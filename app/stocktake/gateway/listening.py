"""An HTTP listener whose connections are bounded in number, memory and idle time."""

import asyncio
import resource
import ssl
from asyncio import constants, sslproto
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from stocktake.errors import SetupError

Address = tuple[str, int]

_HANDSHAKE_SECONDS = 15
_IDLE_SECONDS = 15  # For aiohttp a connection is idle until a request's headers are whole.
_MAX_FILES = 8192
_BUFFER_BYTES = 32 << 10


@asynccontextmanager
async def listening(
    routes: list[web.RouteDef], address: Address, tls: ssl.SSLContext | None = None
) -> AsyncIterator[asyncio.Server]:
    if tls:
        _shrink_tls_buffers()
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(
        application,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_IDLE_SECONDS,
        max_headers=32,
        read_bufsize=_BUFFER_BYTES // 2,
        shutdown_timeout=1,
    )
    await runner.setup()
    assert runner.server
    try:
        server = await asyncio.get_running_loop().create_server(
            runner.server,
            *address,
            backlog=2048,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if tls else None,
        )
    except OSError as error:
        raise SetupError(f"cannot listen on {show_address(address)}: {error.strerror}") from None
    try:
        yield server
    finally:
        server.close()
        await runner.cleanup()


def _shrink_tls_buffers() -> None:
    """asyncio takes 256 KiB for each connection at once, and reads as much again ahead. It has no option."""
    sslproto.SSLProtocol.max_size = _BUFFER_BYTES
    constants.FLOW_CONTROL_HIGH_WATER_SSL_READ = _BUFFER_BYTES >> 10  # type: ignore[misc]


def limit_open_files() -> None:
    """This is the bound on connections. The usual 1,024 is too few for a fleet, and a million too many."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = _MAX_FILES if hard == resource.RLIM_INFINITY else min(_MAX_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def address_of(server: asyncio.Server) -> Address:
    host, port, *_ = server.sockets[0].getsockname()
    return host, port


def show_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
