"""Append to the registry: steps 7 and 8, one transaction for each bundle.

Every append holds its tenant's lock until it commits. So two appliers cannot extend one head, there is
no second lock to deadlock on, and `sequence` follows commit order, which incremental export relies on.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager

from stocktake.registry.canonical import Dialect
from stocktake.registry.contract import Envelope, Event, VerifiedBundle
from stocktake.registry.plan import (
    ApplyResult,
    AssetState,
    Plan,
    doubtful,
    plan_appends,
    require_storable,
)
from stocktake.stores.postgres import reads
from stocktake.stores.postgres.connection import Connection, connect
from stocktake.stores.postgres.rows import EVENT_COLUMNS, to_rows
from stocktake.stores.postgres.schema import require_schema


class Registry:
    def __init__(self, connection: Connection, site_id: str) -> None:
        self.connection = connection
        self.site_id = site_id

    async def apply(self, bundle: VerifiedBundle) -> ApplyResult:
        """Append all of the bundle's new events, or raise `BundleRefusedError` and change nothing."""
        envelope = bundle.envelope
        require_storable(envelope)
        async with self.connection.transaction():
            await self._lock(envelope.tenant_id)
            plan = await self._append(envelope.tenant_id, envelope.events, bundle.dialect)
            missing_bundle = await self._remember(envelope)
        return ApplyResult(
            envelope.tenant_id,
            envelope.bundle_id,
            envelope.bundle_hash,
            appended=len(plan.appends),
            skipped=len(envelope.events) - len(plan.appends),
            events=plan.appends,
            assets=[plan.heads[asset_id] for asset_id in sorted(plan.heads)],
            missing_bundle=missing_bundle,
        )

    async def extend(
        self, tenant_id: str, asset_ids: Sequence[str], decide: Callable[[dict[str, Event]], list[Event]]
    ) -> list[Event]:
        """Append the events of our own that `decide` makes from these assets' heads, and return them."""
        async with self.connection.transaction():
            await self._lock(tenant_id)
            events = decide(await reads.head_events(self.connection, tenant_id, asset_ids))
            await self._append(tenant_id, events, Dialect.DEFAULT)
        return events

    @asynccontextmanager
    async def rehearsal(self, tenant_ids: Iterable[str]) -> AsyncIterator[None]:
        """Bundles applied inside see each other, and none is kept."""
        async with self.connection.transaction(keep=False):
            for tenant_id in sorted(set(tenant_ids)):  # All are held to the end, so take them in one order.
                await self._lock(tenant_id)
            yield

    async def _lock(self, tenant_id: str) -> None:
        await self.connection.lock(f"tenant:{tenant_id!a}")

    async def _append(self, tenant_id: str, events: Sequence[Event], dialect: Dialect) -> Plan:
        asset_ids = sorted({event.asset_id for event in events})  # In the order of the index.
        columns = ", ".join(AssetState.__struct_fields__)
        rows = await self.connection.rows(reads.heads_query(columns), tenant_id, asset_ids)
        heads = {row[0]: AssetState(*row) for row in rows}
        stored = await reads.stored_hashes(self.connection, tenant_id, doubtful(events, heads))
        plan = plan_appends(events, heads, stored)
        if plan.appends:
            first_sequence = await reads.last_sequence(self.connection, tenant_id) + 1
            await self.connection.copy(
                "asset_registry_events", EVENT_COLUMNS, to_rows(plan, dialect, first_sequence)
            )
        return plan

    async def _remember(self, envelope: Envelope) -> str | None:
        """Note that the bundle was applied, and return its predecessor's hash if that never was."""
        await self.connection.execute(
            """INSERT INTO asset_registry_bundles
                   (tenant_id, bundle_hash, previous_bundle_hash, since_event_hash, producer_id)
               VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING""",
            envelope.tenant_id,
            envelope.bundle_hash,
            envelope.previous_bundle_hash,
            envelope.since_event_hash,
            envelope.producer_id,
        )
        gaps = await reads.missing_bundles(self.connection, envelope.tenant_id)
        # Holding the event is not enough: it may be our own, which the lost bundle only carried back.
        carried = {event.event_hash for event in envelope.events} if gaps else set()
        missing = None
        for _, bundle_hash, previous_bundle_hash, since_event_hash, producer_id in gaps:
            if producer_id == envelope.producer_id and since_event_hash in carried:
                await self.connection.execute(
                    """UPDATE asset_registry_bundles SET gap_closed = true
                       WHERE tenant_id = $1 AND bundle_hash = $2""",
                    envelope.tenant_id,
                    bundle_hash,
                )
            elif bundle_hash == envelope.bundle_hash:
                missing = str(previous_bundle_hash)
        return missing


@asynccontextmanager
async def open_registry(url: str) -> AsyncIterator[Registry]:
    """Connect and check the schema. A registry serves one task at a time."""
    async with connect(url) as connection:
        yield Registry(connection, await require_schema(connection))
