"""Bring the database up to the migrations in sql/postgres/, and check that it is."""

from pathlib import Path

from stocktake.errors import SetupError
from stocktake.resources import SQL
from stocktake.stores.postgres.connection import RUN_MIGRATE, Connection, connect
from stocktake.stores.postgres.rows import EVENT_COLUMNS

_TABLES = ("bundles", "exports", "positions", "deliveries")


async def migrate(url: str) -> list[str]:
    """Apply the missing migrations in one transaction, and return their names. Safe to run twice at once."""
    async with connect(url) as connection, connection.transaction():
        await connection.lock("migrations")
        await connection.execute(
            """CREATE TABLE IF NOT EXISTS asset_registry_migrations (
                name text PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"""
        )
        pending = await _pending(connection)
        for path in pending:
            await connection.execute(path.read_text())
            await connection.execute("INSERT INTO asset_registry_migrations VALUES ($1)", path.stem)
        await _require_tables(connection)
    return [path.stem for path in pending]


async def require_schema(connection: Connection) -> str:
    """Check the schema, and return the site id."""
    if pending := await _pending(connection):
        raise SetupError(f"Postgres lacks the migration {pending[0].stem}; {RUN_MIGRATE}")
    await _require_tables(connection)
    return str(await connection.value("SELECT site_id FROM asset_registry_site"))


async def _require_tables(connection: Connection) -> None:
    tables = ", ".join(f"asset_registry_{name}" for name in _TABLES)
    try:
        await connection.execute(f"SELECT FROM {tables} LIMIT 0")
        await connection.execute(f"SELECT {', '.join(EVENT_COLUMNS)} FROM asset_registry_events LIMIT 0")
    except SetupError as error:  # Every migration has run, so running them again would not help.
        raise SetupError(
            str(error).replace(RUN_MIGRATE, "restore a backup, or migrate an empty database")
        ) from None


async def _pending(connection: Connection) -> list[Path]:
    known = {path.stem: path for path in sorted((SQL / "postgres").glob("*.sql"))}
    applied = {name for (name,) in await connection.rows("SELECT name FROM asset_registry_migrations")}
    if newer := applied - known.keys():
        raise SetupError(f"Postgres has the migration {min(newer)}, from a newer Stocktake; upgrade this one")
    return [path for name, path in known.items() if name not in applied]
