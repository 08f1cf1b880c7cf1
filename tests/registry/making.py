"""The vectors, and bundles made to order."""

import asyncio
import json
from hashlib import sha256
from pathlib import Path

import asyncpg

from stocktake.registry.canonical import Dialect
from stocktake.registry.contract import create_event
from stocktake.registry.export import Cursor, seal
from stocktake.times import SECOND, format_time

VECTORS = Path(__file__).parent / "vectors"
CASES = json.loads((VECTORS / "cases.json").read_bytes())["cases"]
NOON = 1_780_000_000


def event(tenant, asset, previous=None, second=0, **payload):
    return create_event(
        payload,
        tenant_id=tenant,
        asset_id=asset,
        asset_type="host",
        event_type="asset.updated",
        occurred_at=format_time((NOON + second) * SECOND),
        previous_event_hash=previous and previous.event_hash,
    )


def chain(tenant, asset, length, **payload):
    events = []
    for second in range(length):
        events.append(event(tenant, asset, events[-1] if events else None, second, **payload))
    return events


def bundle(events):
    return seal(events, Dialect.DEFAULT, tenant_id=events[0].tenant_id, producer_id="test", after=Cursor())[0]


def hashed_as_written(payload):
    """A bundle whose hashes all cover these very bytes, canonical or not. It shares no code with ours."""

    def digest(data):
        return sha256(data).hexdigest()

    def compact(value):
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()

    fields = {
        "asset_id": "a",
        "asset_type": "host",
        "event_type": "asset.created",
        "merkle_leaf_hash": digest(f"asset-registry.v1\nasset-event\n{digest(payload)}".encode()),
        "occurred_at": "2026-04-30T09:00:00Z",
        "payload_hash": digest(payload),
        "previous_event_hash": None,
        "tenant_id": "t",
    }
    event_hash = digest(compact(fields | {"schema_version": "asset-registry.v1"}))
    envelope = {
        "event_count": 1,
        "events": [
            fields | {"event_hash": event_hash, "event_id": f"asset-event:{event_hash}", "payload": "@"}
        ],
        "generated_at": "2026-04-30T09:00:00Z",
        "previous_bundle_hash": None,
        "producer_id": "p",
        "schema_version": "asset-inventory-sync.v1",
        "since_event_hash": None,
        "tenant_id": "t",
    }
    hexes = digest(compact(envelope).replace(b'"@"', payload))
    ids = {"bundle_hash": f"sha256:{hexes}", "bundle_id": f"asset-inventory-sync:{hexes}"}
    return compact(envelope | ids).replace(b'"@"', payload)


async def sql(url, statement, *arguments):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(statement, *arguments)
    finally:
        await connection.close()


def run_sql(url, statement, *arguments):
    return asyncio.run(sql(url, statement, *arguments))


async def stored_state(url, tenant):
    """The count and the heads in the vectors' form. A head is an event that no other follows."""
    rows = await sql(
        url, "SELECT * FROM asset_registry_events WHERE tenant_id = $1 ORDER BY asset_id", tenant
    )
    followed = {row["previous_event_hash"] for row in rows}
    names = ("asset_id", "event_hash", "payload_hash", "tombstone")
    return len(rows), [
        {name: row[name] for name in names} for row in rows if row["event_hash"] not in followed
    ]
