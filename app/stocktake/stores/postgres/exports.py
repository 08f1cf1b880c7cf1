"""Export a tenant's events, and remember where each bundle ended."""

from collections.abc import AsyncIterator

from stocktake.errors import InputError
from stocktake.registry.contract import Envelope
from stocktake.registry.export import MAX_EXPORT_BYTES, Cursor, Cutter, Exported
from stocktake.registry.plan import require_storable
from stocktake.stores.postgres import reads
from stocktake.stores.postgres.registry import Registry


async def cursor_after(registry: Registry, envelope: Envelope) -> Cursor:
    """Return where to go on from, after a bundle that was exported earlier.

    If this store has the bundle's events but no memory of exporting it, they came back after a restore,
    perhaps behind newer ones. Then the cursor is at the start, since a receiver skips what it has.
    """
    require_storable(envelope)
    stored = await reads.stored_hashes(registry.connection, envelope.tenant_id, envelope.events)
    if lacking := sum(event.event_hash not in stored for event in envelope.events):
        error = InputError(
            f"this registry lacks {lacking:,} of that bundle's {len(envelope.events):,} events"
        )
        error.add_note(
            "If it was restored from a backup, `stocktake bundle apply` the bundles exported since then, "
            "and export again."
        )
        raise error
    rows = await registry.connection.rows(
        """SELECT sequence, event_hash FROM asset_registry_exports AS exported
           JOIN asset_registry_events AS last
             ON last.tenant_id = exported.tenant_id AND sequence = last_sequence
           WHERE exported.tenant_id = $1 AND bundle_hash = $2""",
        envelope.tenant_id,
        envelope.bundle_hash,
    )
    sequence, event_hash = rows[0] if rows else (0, None)
    return Cursor(sequence, event_hash, envelope.bundle_hash)


async def export(
    registry: Registry, tenant_id: str, after: Cursor, max_bytes: int = MAX_EXPORT_BYTES
) -> AsyncIterator[Exported]:
    cutter = Cutter(tenant_id, registry.site_id, after, max_bytes)
    async for stored in reads.appended_after(registry.connection, tenant_id, after.sequence):
        if bundle := cutter.add(stored):
            yield await _remembered(registry, tenant_id, bundle)
    if bundle := cutter.finish():
        yield await _remembered(registry, tenant_id, bundle)


async def _remembered(registry: Registry, tenant_id: str, bundle: Exported) -> Exported:
    await registry.connection.execute(
        "INSERT INTO asset_registry_exports VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        tenant_id,
        bundle.bundle_hash,
        bundle.last_sequence,
    )
    return bundle
