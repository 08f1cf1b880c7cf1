"""A connection to Postgres that raises our errors in place of the driver's."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import asyncpg

from stocktake.errors import SettingsError, SetupError, UnavailableError

RUN_MIGRATE = "run `stocktake migrate`"

_CONNECT_SECONDS = 10
_STATEMENT_SECONDS = 600
# SQLSTATE prefixes: connection, read-only, idle too long, rollback, resources, lock, shutdown, I/O.
_PASSING = ("08", "25006", "25P03", "40", "53", "55P03", "57", "58")
_NOT_ALLOWED = ("28", "3D", "42501")  # Password, database, privilege.
_NOT_MIGRATED = ("3F", "42P01", "42703")  # Schema, table, column.

# The idle timeout frees the locks of a frozen client. A commit must be on disk before an offset moves.
# A plan cached while the table was small, or compiled for a long list of ids, would slow every append.
# So would sorting all of a tenant's events to find a head, which looks cheap until it has statistics.
_TRANSACTION_SETTINGS = """
    SET LOCAL idle_in_transaction_session_timeout = '2min';
    SET LOCAL plan_cache_mode = force_custom_plan;
    SET LOCAL jit = off;
    SET LOCAL enable_sort = off;
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""


class Connection:
    def __init__(self, driver: Any) -> None:
        self._driver = driver

    async def execute(self, statement: str, *arguments: object) -> None:
        with self._errors():
            await self._driver.execute(statement, *arguments)

    async def rows(self, query: str, *arguments: object) -> list[Any]:
        with self._errors():
            return list(await self._driver.fetch(query, *arguments))

    async def value(self, query: str, *arguments: object) -> Any:
        with self._errors():
            return await self._driver.fetchval(query, *arguments)

    async def copy(self, table: str, columns: Sequence[str], rows: Iterable[tuple[object, ...]]) -> None:
        # While its send buffer is full, the driver notices neither its timeout nor a lost connection.
        deadline, is_copying = asyncio.timeout(_STATEMENT_SECONDS), True

        def give_up(_: object) -> None:
            if is_copying and not deadline.expired():
                deadline.reschedule(0)

        self._driver.add_termination_listener(give_up)
        try:
            with self._errors():
                async with deadline:
                    await self._driver.copy_records_to_table(table, columns=columns, records=rows)
        finally:
            is_copying = False
            self._driver.remove_termination_listener(give_up)

    async def lock(self, name: str) -> None:
        """Wait for a lock that lasts until the outermost transaction ends."""
        await self.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"stocktake:{name}")

    @asynccontextmanager
    async def transaction(self, *, keep: bool = True) -> AsyncIterator[None]:
        """All or nothing; inside another, a savepoint. Each statement sees what was committed before it."""
        transaction = self._driver.transaction(isolation="read_committed")
        with self._errors():
            await transaction.start()
        try:
            await self.execute(_TRANSACTION_SETTINGS)
            yield
        except Exception:
            if not self._driver.is_closed():
                with self._errors():
                    await transaction.rollback()
            raise
        except BaseException:  # Cancelled: the server rolls back when the connection goes.
            self._driver.terminate()
            raise
        with self._errors():
            await (transaction.commit() if keep else transaction.rollback())

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with _server_errors():
                yield
        except UnavailableError:
            self._driver.terminate()  # Do not wait on it for a rollback.
            raise
        except (asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            # The driver reports a lost connection with the same classes as its own misuse.
            if self._driver.is_closed() or isinstance(error, asyncpg.InternalClientError):
                raise UnavailableError("Postgres", "the connection was lost") from None
            raise


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Connection]:
    try:
        with _server_errors():
            driver = await asyncpg.connect(
                url,
                timeout=_CONNECT_SECONDS,
                command_timeout=_STATEMENT_SECONDS,
                server_settings={"application_name": "stocktake"},
            )
    except asyncpg.InternalClientError as error:  # In a failover, every host can be a standby for a while.
        raise UnavailableError("Postgres", error) from None
    except (ValueError, OverflowError):
        raise SettingsError(
            "STOCKTAKE_POSTGRES must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
        ) from None
    try:
        yield Connection(driver)
    finally:
        driver.terminate()  # It says goodbye without waiting for a server that may be gone.


@contextmanager
def _server_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError("Postgres", str(error) or "it stopped answering") from None
    except asyncpg.PostgresError as error:
        code = error.sqlstate or ""
        if code.startswith(_PASSING):
            raise UnavailableError("Postgres", error) from None
        if code.startswith(_NOT_ALLOWED):
            raise SetupError(f"Postgres: {error}") from None
        if code.startswith(_NOT_MIGRATED):
            raise SetupError(f"Postgres: {error.message}; {RUN_MIGRATE}") from None
        raise
