import asyncio
import json

import pytest

from stocktake.bundles import apply, verify
from stocktake.registry.audit import Auditor
from stocktake.stores.postgres import reads
from stocktake.stores.postgres.connection import connect
from tests.registry.making import bundle, chain, run_sql, sql

A, B = chain("t", "a", 3, n=1), chain("t", "b", 3, n=2)


@pytest.fixture
def unguarded(database):
    for events in (A, B):
        asyncio.run(apply(verify(bundle(events)), database))
    run_sql(database, "ALTER TABLE asset_registry_events DISABLE TRIGGER append_only")
    return database


@pytest.mark.parametrize(
    ("change", "position", "found"),
    [
        ("UPDATE {} SET payload = '{{}}'", 2, ("a", A[1].event_hash, "payload_hash")),
        ("UPDATE {} SET occurred_at = 'never'", 2, ("a", A[1].event_hash, "event_hash")),
        ("UPDATE {} SET tombstone = true", 3, ("a", A[2].event_hash, "tombstone")),
        ("UPDATE {} SET external_id = 'other'", 3, ("a", A[2].event_hash, "external_id")),
        ("DELETE FROM {}", 1, ("a", A[1].event_hash, "chain")),
        ("DELETE FROM {}", 2, ("a", A[2].event_hash, "chain")),
        ("DELETE FROM {}", 3, (None, None, "events_removed")),
    ],
)
async def test_audit_names_the_first_broken_event(unguarded, change, position, found):
    await sql(
        unguarded, f"{change.format('asset_registry_events')} WHERE asset_id = 'a' AND position = {position}"
    )

    async with connect(unguarded) as connection:
        findings = await reads.audit(connection, None, Auditor())

    assert [(each.asset_id, each.event_hash, each.reason) for each in findings] == [found]


def test_only_kept_heads_reveal_a_cut_off_tail(stack, unguarded, save):
    env = {"STOCKTAKE_POSTGRES": unguarded}
    heads = save("heads.json", stack.run("registry", "show", "--format", "json", env=env).stdout.encode())
    assert stack.json("registry", "audit", "--heads", heads, env=env) == []

    run_sql(unguarded, "DELETE FROM asset_registry_events WHERE asset_id = 'b' AND position = 3")

    assert stack.json("registry", "audit", env=env) == []
    done = stack.run("registry", "audit", "--heads", heads, "--format", "json", env=env, check=False)
    [finding] = json.loads(done.stdout)
    assert (done.returncode, finding["asset_id"], finding["event_hash"]) == (1, "b", B[2].event_hash)
