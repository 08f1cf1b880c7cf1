"""The HTTP server: its routes, its headers, and what it says when something fails."""

import asyncio
import ipaddress
import logging
import signal
import ssl
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry

from stocktake.errors import InputError, SetupError, UnavailableError
from stocktake.operations import operations_routes
from stocktake.settings import Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory
from stocktake.stores.postgres.tokens import Tokens
from stocktake.web import access, fleet_views, openapi, pipeline_views
from stocktake.web.answering import SETTINGS, STORE, respond
from stocktake.web.links import SIGN_IN
from stocktake.web.rendering import render
from stocktake.web.views import API, NotFoundError

VIEWS = [*fleet_views.VIEWS, *pipeline_views.VIEWS]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_PROBE_SECONDS = 5

log = logging.getLogger(__name__)


class _Readiness:
    def __init__(self) -> None:
        self.why_not: str | None = "starting"

    async def watch(self, store: ClickHouse, tokens: Tokens) -> None:
        while True:
            try:
                await tokens.by_secret("")
                await asyncio.to_thread(Inventory, store)
                self.why_not = None
            except (UnavailableError, SetupError) as error:
                if self.why_not != _outage(error):
                    log.warning("not ready: %s", error)
                self.why_not = _outage(error)
            await asyncio.sleep(1 if self.why_not else _PROBE_SECONDS)


async def serve(settings: Settings, host: str, port: int, tls: ssl.SSLContext | None) -> None:
    """Serve until SIGTERM or SIGINT."""
    # aiohttp quotes a request that it cannot parse, and there is no access log: both could hold a token.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    async with Tokens(settings.postgres) as tokens:
        readiness = _Readiness()
        app = _application(settings, tokens, readiness)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
            log.info("serving", extra={"host": host, "port": runner.addresses[0][1], "tls": bool(tls)})
            watching = asyncio.create_task(readiness.watch(app[STORE], tokens))
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, watching.cancel)
            await asyncio.wait([watching])
            if not watching.cancelled():
                watching.result()
        finally:
            await runner.cleanup()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would prompt for one.
    except ssl.SSLError:
        raise InputError(
            f"{certificate}: must be a PEM certificate whose unencrypted key is in {key or 'it or --key'}"
        ) from None
    return context


def _application(settings: Settings, tokens: Tokens, readiness: _Readiness) -> web.Application:
    description = openapi.describe(VIEWS)

    async def describe(request: web.Request) -> web.Response:
        return web.json_response(description)

    app = web.Application(middlewares=[_explain_failures])
    app[SETTINGS], app[STORE], app[access.TOKENS] = settings, ClickHouse(settings.clickhouse), tokens
    app.on_response_prepare.append(_add_headers)
    app.add_routes(
        [
            *operations_routes(lambda: readiness.why_not, CollectorRegistry()),
            web.static("/static", Path(__file__).with_name("static")),
            web.get(f"{API}/openapi.json", describe),
            web.get(SIGN_IN, access.sign_in, allow_head=False),
            web.post(SIGN_IN, access.sign_in),
            web.post("/sign-out", access.sign_out),
            *(web.get(path, partial(respond, view)) for view in VIEWS for path in (view.path, view.api_path)),
        ]
    )
    return app


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/static/") else "no-store"
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if response.status == 503:
        response.headers["Retry-After"] = "5"


@web.middleware
async def _explain_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_api = request.path.startswith(API)
    try:
        return await handler(request)
    except access.NotSignedInError:
        if not is_api:
            return access.sign_in_page(request, request.raw_path)
        status, heading, error = 401, "", "send a token that is still good, as Authorization: Bearer TOKEN"
    except InputError as refusal:
        status, heading, error = 404 if isinstance(refusal, NotFoundError) else 400, "", str(refusal)
    except (UnavailableError, SetupError) as outage:
        log.warning("cannot answer: %s", outage)
        status, heading, error = 503, "No answer just now", _outage(outage)
    except web.HTTPClientError as refusal:
        status, heading, error = refusal.status, "Nothing here", refusal.reason
    if is_api:
        return web.json_response({"error": error}, status=status)
    return render(request, "error.html", status=status, heading=heading, error=error)


def _outage(error: UnavailableError | SetupError) -> str:
    """Without the cause, which names servers and users, and may quote a query."""
    if isinstance(error, UnavailableError):
        return f"Stocktake cannot reach {error.service}. Try again in a moment."
    return "A store is not set up as Stocktake needs it. The log of `stocktake web` says how."
