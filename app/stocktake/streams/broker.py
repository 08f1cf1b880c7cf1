"""Connecting to the broker, and telling its outages from its refusals."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from aiokafka import AIOKafkaConsumer, errors
from aiokafka.admin import AIOKafkaAdminClient

from stocktake.errors import SettingsError, SetupError, UnavailableError

_REQUEST_TIMEOUT_MS = 10_000
_NOT_ALLOWED = (
    errors.AuthenticationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.TopicAuthorizationFailedError,
    errors.UnsupportedSaslMechanismError,
)

# We report what goes wrong. Without a handler, Python would print aiokafka's account of it as well.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())


def connection_options(url: str) -> dict[str, Any]:
    """Turn kafka://[USER:PASSWORD@]HOST:PORT into the arguments that every aiokafka client takes."""
    parts = urlsplit(url)
    hosts = parts.netloc.rpartition("@")[2]
    if parts.scheme != "kafka" or not hosts:
        raise SettingsError("the broker's URL must look like kafka://[USER:PASSWORD@]HOST:PORT")
    options = {"bootstrap_servers": hosts.split(","), "request_timeout_ms": _REQUEST_TIMEOUT_MS}
    if not parts.username:
        return options
    return options | {
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": unquote(parts.username),
        "sasl_plain_password": unquote(parts.password or ""),
    }


@contextmanager
def broker_errors() -> Iterator[None]:
    try:
        yield
    except _NOT_ALLOWED as error:
        raise SetupError(f"the broker refused this user: {error}") from None
    except errors.MessageSizeTooLargeError:
        raise SetupError("a topic's max.message.bytes is too low; run `stocktake migrate`") from None
    except (errors.KafkaError, OSError) as error:
        raise UnavailableError("the broker", str(error) or type(error).__name__) from None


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
async def reader(url: str) -> AsyncIterator[Any]:
    """A consumer outside any group, to be assigned its partitions."""
    consumer = AIOKafkaConsumer(
        **connection_options(url),
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        fetch_max_wait_ms=100,
    )
    with broker_errors():
        try:
            await consumer.start()
            yield consumer
        finally:
            await consumer.stop()
