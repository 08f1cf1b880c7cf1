"""One connection to ClickHouse, whose errors are told apart as outages, set-up faults and bugs."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from clickhouse_driver import Client, errors
from clickhouse_driver.block import ColumnOrientedBlock
from clickhouse_driver.protocol import ClientPacketTypes
from clickhouse_driver.util.helpers import parse_url

from stocktake.errors import SettingsError, SetupError, UnavailableError

# Pass only text, integers and tuples or lists of them: the driver writes anything else unescaped.
Parameters = Mapping[str, Any]

_CODES = errors.ErrorCodes
_OUTAGES = {
    _CODES.TIMEOUT_EXCEEDED,
    _CODES.READONLY,
    _CODES.TOO_MANY_SIMULTANEOUS_QUERIES,
    _CODES.SOCKET_TIMEOUT,
    _CODES.NETWORK_ERROR,
    _CODES.MEMORY_LIMIT_EXCEEDED,
    _CODES.TABLE_IS_READ_ONLY,
    _CODES.NOT_ENOUGH_SPACE,
    _CODES.TOO_MANY_PARTS,
    _CODES.ALL_CONNECTION_TRIES_FAILED,
    _CODES.UNKNOWN_STATUS_OF_INSERT,
    _CODES.QUERY_WAS_CANCELLED,
    _CODES.ABORTED,
    _CODES.KEEPER_EXCEPTION,
}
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
}
_END_OF_DATA = ColumnOrientedBlock()

logging.getLogger("clickhouse_driver").addHandler(logging.NullHandler())


class ClickHouse:
    """Blocking, and for one thread at a time. It connects when first used, and again after an outage."""

    def __init__(self, url: str, *, enter_database: bool = True) -> None:
        try:
            host, options = parse_url(url)
        except ValueError:
            host = None
        if not host or not url.startswith(("clickhouse://", "clickhouses://")):
            raise SettingsError(
                "ClickHouse's URL must look like clickhouse://USER:PASSWORD@HOST:PORT/DATABASE"
            )
        self.database: str = options.pop("database", "default")
        if not _DATABASE_NAME.fullmatch(self.database):
            raise SettingsError("ClickHouse's database name may hold only letters, digits and '_'")
        options["settings"] = _SETTINGS | options.get("settings", {})
        options = {"connect_timeout": 5, "send_receive_timeout": 120} | options
        self._client = Client(host, database=self.database if enter_database else "", **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.disconnect()

    def query(self, sql: str, parameters: Parameters | None = None, **options: Any) -> list[tuple[Any, ...]]:
        """Run a statement. `options` are the driver's, such as `external_tables`."""
        with _translated_errors():
            rows: list[tuple[Any, ...]] = self._client.execute(sql, parameters, **options)
        return rows

    def stream(self, sql: str, parameters: Parameters | None = None) -> Iterator[tuple[Any, ...]]:
        with _translated_errors():
            yield from self._client.execute_iter(sql, parameters)

    def insert(self, table: str, columns: Mapping[str, Any]) -> None:
        """Insert Arrow arrays as one block, without making a Python object of each value."""
        from stocktake.stores.clickhouse.native import encode_block  # Readers need not load Arrow.

        statement = f"INSERT INTO {table} ({', '.join(f'`{name}`' for name in columns)}) VALUES"
        client = self._client
        with _translated_errors(), client.disconnect_on_error(statement, None):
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
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except errors.ServerException as error:
        message = error.message.partition("Stack trace:")[0].removeprefix("DB::Exception: ").strip()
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
        raise UnavailableError("ClickHouse", error.message) from None
    except (errors.UnexpectedPacketFromServerError, errors.UnknownPacketFromServerError):
        raise UnavailableError("ClickHouse", "that port does not speak its native protocol") from None
    except (EOFError, OSError) as error:
        raise UnavailableError("ClickHouse", error) from None
