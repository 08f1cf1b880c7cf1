"""The heads of chains, from any place in their order."""

from collections.abc import AsyncGenerator, Sequence
from itertools import groupby

from stocktake.registry.export import StoredEvent
from stocktake.stores.postgres.connection import Connection
from stocktake.stores.postgres.reads import heads_query
from stocktake.stores.postgres.rows import EVENT_COLUMNS, from_row

_AT_ONCE = 101  # A page, and the row that shows there is another.


async def heads_after(
    connection: Connection, tenants: Sequence[str] | None, after: Sequence[str]
) -> AsyncGenerator[StoredEvent, None]:
    """Yield the head of each chain whose (tenant, asset) is past `after`."""
    while found := await connection.rows(
        f"""SELECT tenant_id, asset_id FROM asset_registry_events
            WHERE position = 1 AND ($1::text[] IS NULL OR tenant_id = ANY($1))
                AND (tenant_id, asset_id) > ($2, $3)
            ORDER BY tenant_id, asset_id LIMIT {_AT_ONCE}""",
        tenants,
        *after,
    ):
        for tenant_id, assets in groupby(found, key=lambda row: row[0]):
            query = f"{heads_query(', '.join(EVENT_COLUMNS))} ORDER BY asset_id"
            for row in await connection.rows(query, tenant_id, [asset_id for _, asset_id in assets]):
                yield from_row(row)
        after = tuple(found[-1])
