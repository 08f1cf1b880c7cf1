"""Connections to ClickHouse, whose errors are told apart as outages, set-up faults and bugs."""

import copy
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from clickhouse_driver import Client, errors
from clickhouse_driver.block import ColumnOrientedBlock
from clickhouse_driver.protocol import ClientPacketTypes
from clickhouse_driver.util import helpers
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random

from stocktake.errors import SettingsError, SetupError, UnavailableError
from stocktake.urls import TLS_OPTIONS, ServerUrl, parse_url, tls_context

# Pass only text, integers and tuples or lists of them: the driver writes anything else unescaped.
Parameters = Mapping[str, Any]
External = dict[str, Any]  # A table that is sent along with a query.

_CODES = errors.ErrorCodes
_OUTAGES = {
    _CODES.TIMEOUT_EXCEEDED,
    _CODES.READONLY,
    _CODES.TOO_MANY_SIMULTANEOUS_QUERIES,
    _CODES.SOCKET_TIMEOUT,
    _CODES.NETWORK_ERROR,
    _CODES.MEMORY_LIMIT_EXCEEDED,
    _CODES.TABLE_IS_READ_ONLY,
    774,  # The same, by the table's own setting. The driver has no name for it.
    _CODES.NOT_ENOUGH_SPACE,
    _CODES.TOO_MANY_PARTS,
    _CODES.ALL_CONNECTION_TRIES_FAILED,
    _CODES.UNKNOWN_STATUS_OF_INSERT,
    _CODES.QUERY_WAS_CANCELLED,
    _CODES.ABORTED,
    _CODES.KEEPER_EXCEPTION,
    _CODES.ATTEMPT_TO_READ_AFTER_EOF,  # A shard went away in mid-answer.
}
_LOST_RACE = {_CODES.TABLE_ALREADY_EXISTS, _CODES.DATABASE_ALREADY_EXISTS, 504}  # 504: file already exists.
_DRIVER_TLS_OPTIONS = {"secure", "verify", "check_hostname", "ca_certs", "certfile", "keyfile", "keypass"}
_SCHEMA_FAULTS = {_CODES.UNKNOWN_DATABASE, _CODES.UNKNOWN_TABLE, _CODES.NO_SUCH_COLUMN_IN_TABLE}
_ACCESS_FAULTS = {_CODES.UNKNOWN_USER, _CODES.WRONG_PASSWORD, _CODES.REQUIRED_PASSWORD, 497, 516}
_DATABASE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SETTINGS = {
    # We batch, sort and deduplicate already. Together these halve what an insert costs the server.
    "async_insert": 0,
    "optimize_on_insert": 0,
    "materialize_statistics_on_insert": 0,
    "deduplicate_insert": "disable",
    "max_partitions_per_insert_block": 0,
    "max_query_size": 1 << 26,
    # The planner must not swap a join's sides, because the order of reading tables matters to us.
    "query_plan_join_swap_table": "false",
    # On a cluster, an insert waits for the shards, and a subquery sees all of them.
    "distributed_foreground_insert": 1,
    "distributed_product_mode": "global",
    "prefer_global_in_and_join": 1,
    "parallel_distributed_insert_select": 0,
    "output_format_json_named_tuples_as_objects": 0,
}
_END_OF_DATA = ColumnOrientedBlock()

logging.getLogger("clickhouse_driver").addHandler(logging.NullHandler())


class ClickHouse:
    """Blocking, and threads may share it. It connects as often as it must, and again after an outage."""

    def __init__(self, url: str, *, enter_database: bool = True) -> None:
        self._url = parse_url(url, "ClickHouse")
        self._host, options = _driver_arguments(self._url)
        self.database: str = options.pop("database", "default")
        if not _DATABASE_NAME.fullmatch(self.database):
            raise SettingsError("ClickHouse's database name may hold only letters, digits and '_'")
        options["settings"] = _SETTINGS | options.get("settings", {})
        options["database"] = self.database if enter_database else ""
        self._options = {"connect_timeout": 5, "send_receive_timeout": 120} | options
        self._tls = tls_context(self._url, "ClickHouse", "clickhouses")
        self._idle: list[Client] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._idle:
            client.disconnect()

    def query(self, sql: str, parameters: Parameters | None = None, **options: Any) -> list[tuple[Any, ...]]:
        """Run a statement. `options` are the driver's, such as `external_tables`."""
        with self._client() as client:
            rows: list[tuple[Any, ...]] = client.execute(sql, parameters, **options)
        return rows

    def define(self, sql: str, parameters: Parameters | None = None) -> None:
        """Run a CREATE that is safe to repeat, even while someone else runs the same one."""
        for attempt in Retrying(
            retry=retry_if_exception(lambda error: getattr(error, "code", None) in _LOST_RACE),
            wait=wait_random(0.02, 0.2),
            stop=stop_after_attempt(20),
            reraise=True,
        ):
            with attempt:
                self.query(sql, parameters)

    def create_database(self) -> None:
        with ClickHouse(self._url.spelled(), enter_database=False) as server:
            # Asked first, since a user who was given a database may not be allowed to create one.
            if not server.query(f"EXISTS DATABASE {self.database}")[0][0]:
                server.define(f"CREATE DATABASE IF NOT EXISTS {self.database}")

    def at(self, host: str, port: int) -> "ClickHouse":
        """The same user and database on another server."""
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return ClickHouse(replace(self._url, hosts=[address]).spelled())

    def insert(self, table: str, columns: Mapping[str, Any]) -> None:
        """Insert Arrow arrays as one block, without making a Python object of each value."""
        from stocktake.stores.clickhouse.native import encode_block  # Readers need not load Arrow.

        statement = f"INSERT INTO {table} ({', '.join(f'`{name}`' for name in columns)}) VALUES"
        with self._client() as client, client.disconnect_on_error(statement, None):
            connection = client.connection
            connection.send_query(statement)
            connection.send_external_tables(None)
            types: Sequence[tuple[str, str]] = client.receive_sample_block().columns_with_types
            # The block is ours to encode, so it goes to the stream that the driver would write it to.
            connection.fout.write(bytes([ClientPacketTypes.DATA, 0]))
            _END_OF_DATA.info.write(connection.block_out.fout)
            for piece in encode_block(types, columns):
                connection.block_out.fout.write(bytes(piece))
            connection.block_out.finalize()
            client.receive_profile_events()
            connection.send_data(_END_OF_DATA)
            client.receive_profile_events()
            client.receive_end_of_insert_query()

    @contextmanager
    def _client(self) -> Iterator[Client]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = Client(self._host, **copy.deepcopy(self._options))
            if self._tls:  # The driver's own would trust certifi's authorities rather than the system's.
                client.connection._create_ssl_context = lambda _: self._tls
        try:
            with _translated_errors():
                yield client
        finally:
            self._idle.append(client)


def external(name: str, rows: Iterable[Sequence[Any]], **types: str) -> External:
    return {"name": name, "structure": list(types.items()), "data": list(rows)}


def numbers(name: str, values: Iterable[int]) -> External:
    return external(name, zip(values), value="UInt64")


def _driver_arguments(url: ServerUrl) -> tuple[str, dict[str, Any]]:
    form = "clickhouse://USER:PASSWORD@HOST:PORT/DATABASE, or clickhouses://... for TLS"
    if url.scheme not in ("clickhouse", "clickhouses") or not url.hosts:
        raise SettingsError(f"ClickHouse's URL must look like {form}")
    if url.options.keys() & _DRIVER_TLS_OPTIONS:
        raise SettingsError(f"for TLS, ClickHouse's URL takes clickhouses:// and {', '.join(TLS_OPTIONS)}")
    options = {name: value for name, value in url.options.items() if name not in TLS_OPTIONS}
    if others := url.hosts[1:]:
        options["alt_hosts"] = ",".join(others)
    try:
        host, arguments = helpers.parse_url(replace(url, hosts=url.hosts[:1], options=options).spelled())
    except ValueError:
        raise SettingsError("an option in ClickHouse's URL has a value of the wrong type") from None
    return host, arguments


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except errors.ServerException as error:
        message = error.message.partition("Stack trace:")[0].removeprefix("DB::Exception: ").strip()
        message = message.replace(". DB::Exception: ", ": ")  # Between a shard's address and its error.
        if error.code in _OUTAGES:
            raise UnavailableError("ClickHouse", message) from None
        if error.code in _ACCESS_FAULTS:
            raise SetupError(f"ClickHouse refused this user: {message.splitlines()[0]}") from None
        if error.code in _SCHEMA_FAULTS:
            cause = re.split(r"\. | in scope ", message)[0].rstrip(".")
            raise SetupError(f"ClickHouse: {cause}; run `stocktake migrate`") from None
        error.message = message  # Without the server's own stack trace.
        raise
    except (errors.NetworkError, errors.SocketTimeoutError) as error:
        if "certificate verify failed" in error.message:
            raise SetupError(f"ClickHouse's certificate is not trusted: {error.message}") from None
        raise UnavailableError("ClickHouse", error.message) from None
    except (errors.UnexpectedPacketFromServerError, errors.UnknownPacketFromServerError):
        raise UnavailableError("ClickHouse", "that port does not speak its native protocol") from None
    except (EOFError, OSError) as error:
        raise UnavailableError("ClickHouse", error) from None
