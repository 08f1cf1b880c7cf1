"""Connecting to the broker, and telling its outages from its refusals."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from aiokafka import AIOKafkaConsumer, errors
from aiokafka.admin import AIOKafkaAdminClient

from stocktake.errors import SettingsError, SetupError, UnavailableError
from stocktake.urls import TLS_OPTIONS, parse_url, tls_context

_REQUEST_TIMEOUT_MS = 10_000
_STOP_SECONDS = 3
_NOT_ALLOWED = (
    errors.AuthenticationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.TopicAuthorizationFailedError,
)
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")

_connect_failures: ContextVar[list[BaseException]] = ContextVar("connect_failures")


class _KeepConnectFailures(logging.Handler):
    """aiokafka raises one error whatever kept it from connecting, and tells the cause only to its log."""

    def emit(self, record: logging.LogRecord) -> None:
        match record.args:
            case (_, _, BaseException() as cause) if str(record.msg).startswith("Unable connect to"):
                _connect_failures.get([]).append(cause)


# We report what goes wrong. Without a handler, Python would print aiokafka's account of it as well.
logging.getLogger("aiokafka").addHandler(_KeepConnectFailures())


def connection_options(url: str) -> dict[str, Any]:
    """Turn a kafka:// or kafkas:// URL into the arguments that every aiokafka client takes."""
    parts = parse_url(url, "the broker")
    if parts.scheme not in ("kafka", "kafkas") or not parts.hosts:
        raise SettingsError(
            "the broker's URL must look like kafka://[USER:PASSWORD@]HOST:PORT, or kafkas://... for TLS"
        )
    if parts.options.keys() - {"mechanism", *TLS_OPTIONS}:
        raise SettingsError(f"the broker's URL takes only mechanism, password_file, {', '.join(TLS_OPTIONS)}")
    mechanism = parts.options.get("mechanism", "PLAIN").upper()
    if mechanism not in _MECHANISMS:
        raise SettingsError(f"the broker's mechanism must be one of {', '.join(_MECHANISMS)}")
    options = {"bootstrap_servers": parts.hosts, "request_timeout_ms": _REQUEST_TIMEOUT_MS}
    if context := tls_context(parts, "the broker", "kafkas"):
        options |= {"security_protocol": "SSL", "ssl_context": context}
    if not (parts.user or parts.password or "mechanism" in parts.options):
        return options
    if not (parts.user and parts.password):
        raise SettingsError("to log in, the broker's URL needs a user and a password or password_file")
    return options | {
        "security_protocol": "SASL_SSL" if context else "SASL_PLAINTEXT",
        "sasl_mechanism": mechanism,
        "sasl_plain_username": parts.user,
        "sasl_plain_password": parts.password,
    }


@contextmanager
def broker_errors() -> Iterator[None]:
    failures: list[BaseException] = []
    _connect_failures.set(failures)
    try:
        yield
    except errors.MessageSizeTooLargeError:
        raise SetupError("a topic's max.message.bytes is too low; run `stocktake migrate`") from None
    except (errors.KafkaError, OSError) as error:
        causes = [*failures, error] if isinstance(error, errors.KafkaConnectionError) else [error]
        raise _translated(causes) from None


def _translated(causes: Sequence[BaseException]) -> Exception:
    for cause in causes:
        if isinstance(cause, errors.SaslAuthenticationFailed):
            return SetupError("the broker refused this user: wrong user name or password")
        if isinstance(cause, errors.UnsupportedSaslMechanismError | errors.IllegalSaslStateError):
            return SetupError("the broker does not offer this way to log in; set the URL's mechanism")
        if isinstance(cause, _NOT_ALLOWED):
            return SetupError(f"the broker refused this user: {cause}")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return SetupError(f"the broker's certificate is not trusted: {cause.verify_message}")
    return UnavailableError("the broker", str(causes[0]) or type(causes[0]).__name__)


@asynccontextmanager
async def admin_client(url: str) -> AsyncIterator[Any]:
    client = AIOKafkaAdminClient(**connection_options(url))
    with broker_errors():
        try:
            await client.start()
            yield client
        finally:
            await client.close()


@asynccontextmanager
async def reader(url: str, *topics: str, **options: Any) -> AsyncIterator[Any]:
    """A consumer outside any group, to be assigned its partitions, unless `options` say otherwise."""
    defaults = {"enable_auto_commit": False, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 100}
    consumer = AIOKafkaConsumer(*topics, **connection_options(url) | defaults | options)
    with broker_errors():
        try:
            await consumer.start()
            yield consumer
        finally:
            await _stop(consumer)


async def _stop(consumer: Any) -> None:
    try:
        # It hangs if the assignment has only just changed, until it is cancelled once more.
        await asyncio.wait_for(consumer.stop(), _STOP_SECONDS)
    except TimeoutError:
        pass
    except asyncio.CancelledError:  # In an outage, aiokafka lets out the cancellation of its own task.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
