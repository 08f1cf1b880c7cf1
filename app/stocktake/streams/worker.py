"""A worker process: one Faust app with one agent, which feeds a sink."""

import asyncio
import logging
import os
import signal
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import faust
from aiohttp import web
from faust.exceptions import AlreadyConfiguredWarning
from faust.web.apps.stats import Stats

from stocktake.errors import SettingsError, SetupError, UnavailableError
from stocktake.streams.broker import broker_errors, connection_options
from stocktake.streams.consumer import RunConsumer
from stocktake.streams.pipeline import Pipeline, retrying
from stocktake.streams.publisher import Publisher
from stocktake.streams.quarantine_index import set_aside
from stocktake.streams.sink import RestartError, Sink
from stocktake.streams.topics import QUARANTINES, check_topics, used_by_worker
from stocktake.streams.worker_status import WorkerStatus

log = logging.getLogger(__name__)

_EXIT_USAGE, _EXIT_SETUP, _EXIT_BUG = 2, 3, 70
_LEAVE_SECONDS = 3
_WATCH_SECONDS = 2


def run_worker(broker_url: str, sink: Sink[Any], *, bind: str, port: int) -> NoReturn:
    """Consume until told to stop. Never returns: threads that wait on a server must not hold the exit."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    worker = _Worker(broker_url, sink, bind, port)
    try:
        loop.run_until_complete(worker.run())
    except RestartError as reason:
        log.warning("starting afresh", extra={"cause": str(reason)})
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    except (SetupError, SettingsError, UnavailableError) as error:
        log.error(str(error))
        os._exit(_EXIT_USAGE if isinstance(error, SettingsError) else _EXIT_SETUP)
    except Exception:
        log.exception("stopping, with nothing committed that is not stored")
        os._exit(_EXIT_BUG)
    os._exit(0)


def build_app(broker_url: str, group: str, datadir: str, **web_settings: Any) -> faust.App:
    options = connection_options(broker_url)
    app = faust.App(
        group,
        broker=[f"kafka://{server}" for server in options["bootstrap_servers"]],
        broker_client_id=f"{socket.gethostname()}-{os.getpid()}",
        broker_credentials=_credentials(options),
        env_prefix="STOCKTAKE_FAUST",  # Or a stray BROKER_URL or WEB_PORT would win over these.
        datadir=datadir,
        key_serializer="raw",
        value_serializer="raw",
        topic_disable_leader=True,
        topic_allow_declare=False,
        table_standby_replicas=0,
        consumer_auto_offset_reset="none",  # A reset would pass a gap in silence.
        consumer_max_fetch_size=2 << 20,  # Compressed, for each partition. A larger message still comes.
        consumer_metadata_max_age_ms=10_000,  # How soon added partitions are noticed.
        stream_buffer_maxsize=1,
        stream_wait_empty=False,
        stream_recovery_delay=0,
        # A worker that outlasts this leaves its group for good, and a store's outage has no limit.
        broker_max_poll_interval=20 * 86_400,
        broker_session_timeout=10,
        broker_heartbeat_interval=1,
        broker_commit_livelock_soft_timeout=20 * 86_400,
        stream_processing_timeout=20 * 86_400,
        web_enabled=False,  # The worker starts Faust's web server itself, before the app.
        **web_settings,
    )
    app.transport.Consumer = RunConsumer  # type: ignore[misc]
    return app


def _credentials(options: dict[str, Any]) -> Any:
    if "sasl_mechanism" not in options:
        return faust.SSLCredentials(options["ssl_context"]) if "ssl_context" in options else None
    return faust.SASLCredentials(
        username=options["sasl_plain_username"],
        password=options["sasl_plain_password"],
        mechanism=options["sasl_mechanism"],
        ssl_context=options.get("ssl_context"),
    )


class _Worker:
    def __init__(self, broker_url: str, sink: Sink[Any], bind: str, port: int) -> None:
        self._broker_url, self._sink, self._bind, self._port = broker_url, sink, bind, port
        self._status = WorkerStatus(sink.name)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = loop.create_future()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._end, None)
        with tempfile.TemporaryDirectory(prefix="stocktake-faust-") as datadir:
            app = await self._serve_pages(datadir)
            consumer = app.consumer
            assert isinstance(consumer, RunConsumer)
            consuming = asyncio.create_task(self._ending_on_error(self._consume)(app, consumer))
            try:
                await self._ended
            finally:
                consuming.cancel()
                # Hand the partitions over now, rather than when the session times out.
                await asyncio.wait([asyncio.create_task(consumer.leave_group())], timeout=_LEAVE_SECONDS)

    async def _serve_pages(self, datadir: str) -> faust.App:
        """Serve from the start, since probes matter most while a store keeps the app from starting."""
        try:
            port = self._port or _free_port(self._bind)  # Faust refuses port 0.
            app = build_app(self._broker_url, self._sink.name, datadir, web_bind=self._bind, web_port=port)
            for route in self._status.routes():
                app.page(route.path)(_as_view(route))
            app.page("/stats")(Stats)
            server: Any = app.web
            await server.start_server()
        except OSError as error:
            raise SettingsError(
                f"cannot serve the status pages: {error.strerror}; choose another --port or --bind"
            ) from None
        log.info("serving status pages", extra={"url": f"http://{self._bind}:{port}/"})
        return app

    async def _consume(self, app: faust.App, consumer: RunConsumer) -> None:
        sink, status = self._sink, self._status
        await retrying(status, check_topics, self._broker_url, used_by_worker(sink.topic))
        status.group = await retrying(status, sink.open)
        with warnings.catch_warnings(action="ignore", category=AlreadyConfiguredWarning):
            app.conf.id = status.group  # Only the store knows it, and Faust reads it when it connects.
        publisher = await retrying(status, Publisher(self._broker_url).__aenter__)
        pipeline = Pipeline(sink, partial(set_aside, publisher, QUARANTINES[sink.topic]), status)
        take = self._ending_on_error(pipeline.take)

        @app.agent(app.topic(sink.topic.name), name=sink.name)
        async def feed(stream: Any) -> None:
            async for poll in stream:
                await take(poll)

        consumer.read_positions = self._ending_on_error(pipeline.read_positions)
        consumer.choose_starts = self._ending_on_error(pipeline.choose_starts)
        tasks = [asyncio.create_task(self._ending_on_error(self._watch_broker)(consumer))]
        try:
            with broker_errors():
                await app.start()
            status.ends = consumer.ends
            log.info("consuming", extra={"topic": sink.topic.name, "group": status.group})
            tasks.append(asyncio.create_task(self._ending_on_error(pipeline.write_forever)(consumer)))
            await app.wait_for_stopped()
        except UnavailableError as error:
            raise RestartError(str(error)) from None
        finally:
            for task in tasks:
                task.cancel()
        raise RestartError(f"Faust stopped: {app.crash_reason!r}")

    async def _watch_broker(self, consumer: RunConsumer) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if problem := await consumer.check_broker():
                self._status.note_outage(consumer, problem)
            else:
                self._status.note_recovery(consumer)

    def _ending_on_error(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """Faust would restart a failed agent and carry on past its messages, so an error ends the process."""

        async def guarded(*arguments: Any) -> Any:
            try:
                return await work(*arguments)
            except Exception as error:
                self._end(error)
                await asyncio.Event().wait()

        return guarded

    def _end(self, error: Exception | None) -> None:
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)


def _as_view(route: web.RouteDef) -> Any:
    handler: Any = route.handler

    async def view(_: faust.web.View, request: web.Request) -> Any:
        return await handler(request)

    return view


def _free_port(bind: str) -> int:
    with socket.create_server((bind, 0), family=socket.AF_INET6 if ":" in bind else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])
