"""Read chains, heads and what is missing from them."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from stocktake.registry.audit import Auditor, Finding
from stocktake.registry.contract import EVENT_ID_PREFIX, Event
from stocktake.registry.export import StoredEvent
from stocktake.registry.listing import EVENT_FIELDS
from stocktake.stores.postgres.connection import Connection
from stocktake.stores.postgres.rows import EVENT_COLUMNS, SELECT_EVENTS, from_row

_PAGE = 200  # Events read at once. A host's payload can run to megabytes.
_OF_TENANT = "($1::text IS NULL OR tenant_id = $1)"


def heads_query(columns: str) -> str:
    """The head of each asset in $2 of the tenant $1: one index probe each, however long the chain."""
    return f"""
        SELECT head.* FROM unnest($2::text[]) AS wanted (id), LATERAL (
            SELECT {columns} FROM asset_registry_events
            WHERE tenant_id = $1 AND asset_id = wanted.id ORDER BY position DESC LIMIT 1
        ) AS head"""


_HEAD_EVENTS = heads_query(", ".join(EVENT_COLUMNS))


async def head_events(connection: Connection, tenant_id: str, asset_ids: Sequence[str]) -> dict[str, Event]:
    rows = await connection.rows(_HEAD_EVENTS, tenant_id, asset_ids)
    return {row["asset_id"]: from_row(row).event for row in rows}


async def stored_hashes(connection: Connection, tenant_id: str, events: Sequence[Event]) -> set[str]:
    """Return hashes that include each of these events that is stored, and each parent that has a child."""
    if not events:
        return set()
    rows = await connection.rows(
        """SELECT child.* FROM unnest($2::text[]) AS parent (hash), LATERAL (
               SELECT event_hash, previous_event_hash FROM asset_registry_events
               WHERE previous_event_hash = parent.hash LIMIT 1
           ) AS child
           UNION ALL
           SELECT event_hash, NULL FROM asset_registry_events
           WHERE tenant_id = $1 AND asset_id = ANY($3) AND position = 1""",
        tenant_id,
        [event.previous_event_hash for event in events if event.previous_event_hash is not None],
        [event.asset_id for event in events if event.previous_event_hash is None],
    )
    return {found for row in rows for found in row if found}


async def has_event(connection: Connection, tenant_id: str, asset_id: str, event_hash: str) -> bool:
    query = (
        "SELECT true FROM asset_registry_events WHERE tenant_id = $1 AND asset_id = $2 AND event_hash = $3"
    )
    return bool(await connection.value(query, tenant_id, asset_id, event_hash))


async def last_sequence(connection: Connection, tenant_id: str) -> int:
    query = "SELECT sequence FROM asset_registry_events WHERE tenant_id = $1 ORDER BY sequence DESC LIMIT 1"
    return int(await connection.value(query, tenant_id) or 0)


async def appended_after(connection: Connection, tenant_id: str, sequence: int) -> AsyncIterator[StoredEvent]:
    """Yield the events past `sequence` that were committed when this began, in the order of appending."""
    last = await last_sequence(connection, tenant_id)
    query = f"{SELECT_EVENTS} WHERE tenant_id = $1 AND sequence > $2 AND sequence <= $3 ORDER BY sequence"
    for start in range(sequence, last, _PAGE):
        for row in await connection.rows(query, tenant_id, start, min(start + _PAGE, last)):
            yield from_row(row)


async def head_rows(
    connection: Connection,
    tenants: Sequence[str] | None,
    after: Sequence[str] = ("", ""),
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """List the head of each chain whose tenant and asset are past `after`, in that order."""
    fields = (f"$5 || event_hash AS {name}" if name == "event_id" else name for name in EVENT_FIELDS)
    query = f"""SELECT head.* FROM (
            SELECT DISTINCT tenant_id, asset_id FROM asset_registry_events
            WHERE ($1::text[] IS NULL OR tenant_id = ANY($1)) AND (tenant_id, asset_id) > ($2, $3)
            ORDER BY tenant_id, asset_id LIMIT $4
        ) AS chain, LATERAL (
            SELECT {", ".join(fields)} FROM asset_registry_events
            WHERE tenant_id = chain.tenant_id AND asset_id = chain.asset_id ORDER BY position DESC LIMIT 1
        ) AS head ORDER BY chain.tenant_id, chain.asset_id"""
    async with connection.transaction(keep=False):
        return list(map(dict, await connection.rows(query, tenants, *after, limit, EVENT_ID_PREFIX)))


async def chains(
    connection: Connection, tenant_id: str | None, asset_id: str | None = None
) -> AsyncIterator[StoredEvent]:
    """Yield events by tenant, asset and position, all from one snapshot."""
    async with connection.transaction(keep=False):
        await connection.execute(
            f"""DECLARE chains NO SCROLL CURSOR FOR {SELECT_EVENTS}
                WHERE {_OF_TENANT} AND ($2::text IS NULL OR asset_id = $2)
                ORDER BY tenant_id, asset_id, position""",
            tenant_id,
            asset_id,
        )
        while rows := await connection.rows(f"FETCH {_PAGE} FROM chains"):
            for row in rows:
                yield from_row(row)


async def missing_bundles(connection: Connection, tenant_id: str | None) -> list[Any]:
    """Find applied bundles whose predecessor never arrived, neither itself nor as part of a later export."""
    return await connection.rows(
        f"""SELECT tenant_id, bundle_hash, previous_bundle_hash, since_event_hash, producer_id
            FROM asset_registry_bundles AS applied
            WHERE {_OF_TENANT} AND previous_bundle_hash IS NOT NULL
            AND NOT gap_closed AND NOT EXISTS (
                SELECT FROM (
                    SELECT tenant_id, bundle_hash FROM asset_registry_bundles UNION ALL
                    SELECT tenant_id, bundle_hash FROM asset_registry_exports
                ) AS known
                WHERE tenant_id = applied.tenant_id AND bundle_hash = applied.previous_bundle_hash
            )
            ORDER BY tenant_id, applied_at""",
        tenant_id,
    )


async def audit(connection: Connection, tenant_id: str | None, auditor: Auditor) -> list[Finding]:
    async for stored in chains(connection, tenant_id):
        auditor.add(stored)
    findings = auditor.findings()
    gaps = f"""SELECT tenant_id, sum(sequence - before - 1)::bigint, min(before) + 1 FROM (
                   SELECT tenant_id, sequence,
                          lag(sequence, 1, 0::bigint)
                              OVER (PARTITION BY tenant_id ORDER BY sequence) AS before
                   FROM asset_registry_events WHERE {_OF_TENANT}
               ) AS steps WHERE sequence > before + 1 GROUP BY tenant_id ORDER BY tenant_id"""
    explained = {finding.tenant_id for finding in findings if finding.reason in ("chain", "head_missing")}
    for tenant, count, first in await connection.rows(gaps, tenant_id):
        if tenant not in explained:
            detail = f"{count:,} of the tenant's events are gone, starting with its number {first}"
            findings.append(Finding(tenant, None, None, None, "events_removed", detail))
    for tenant, successor, missing, *_ in await missing_bundles(connection, tenant_id):
        detail = f"the bundle {missing}, which {successor} follows, was never applied here"
        findings.append(Finding(tenant, None, None, None, "bundle_missing", detail))
    return findings
