"""How far the registry holds the bundle topic, and what became of each bundle on it."""

from collections.abc import Mapping

from stocktake.registry.contract import VerifiedBundle
from stocktake.registry.plan import ApplyResult
from stocktake.stores.postgres.connection import Connection
from stocktake.stores.postgres.registry import Registry


async def apply_delivered(
    registry: Registry, bundle: VerifiedBundle, partition: int, offset: int
) -> ApplyResult:
    """Apply a bundle and move the partition's position past it, in one transaction."""
    connection = registry.connection
    async with connection.transaction():
        result = await registry.apply(bundle)
        await connection.execute(
            "INSERT INTO asset_registry_deliveries VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
            partition,
            offset,
            result.bundle_hash,
            result.appended,
            result.skipped,
        )
        await advance(connection, {partition: offset + 1})
    return result


async def advance(connection: Connection, positions: Mapping[int, int]) -> None:
    await connection.execute(
        """INSERT INTO asset_registry_positions AS held
           SELECT * FROM unnest($1::integer[], $2::bigint[]) ORDER BY 1
           ON CONFLICT (partition)
           DO UPDATE SET next_offset = greatest(held.next_offset, excluded.next_offset)""",
        list(positions),
        list(positions.values()),
    )


async def positions(connection: Connection) -> dict[int, int]:
    return dict(await connection.rows("SELECT partition, next_offset FROM asset_registry_positions"))


async def forget(connection: Connection, partition: int) -> None:
    async with connection.transaction():
        await connection.execute("DELETE FROM asset_registry_positions WHERE partition = $1", partition)
        await connection.execute("DELETE FROM asset_registry_deliveries WHERE partition = $1", partition)


async def counts(connection: Connection, partition: int, offset: int) -> tuple[int, int] | None:
    """Return how many events were appended and skipped, if the bundle at this place was applied."""
    query = (
        "SELECT appended, skipped FROM asset_registry_deliveries WHERE partition = $1 AND topic_offset = $2"
    )
    rows = await connection.rows(query, partition, offset)
    return (rows[0][0], rows[0][1]) if rows else None
