import asyncio
import json

import pytest

from stocktake.bundles import BundleRefusedError, apply, verify
from stocktake.errors import InputError
from stocktake.registry.export import MAX_EXPORT_BYTES, Cursor
from stocktake.stores.postgres import exports
from stocktake.stores.postgres.registry import open_registry
from tests.registry.making import CASES, VECTORS, bundle, chain, event, stored_state
from tests.registry.test_apply import stall_after_the_events, waiting_backends


async def exported(url, tenant, after=None, max_bytes=MAX_EXPORT_BYTES):
    async with open_registry(url) as registry:
        cursor = await exports.cursor_after(registry, after.envelope) if after else Cursor()
        return [made.data async for made in exports.export(registry, tenant, cursor, max_bytes)]


def events_of(files):
    return [each for data in files for each in verify(data).envelope.events]


@pytest.fixture
def other_database(new_database):
    return new_database()


async def test_every_vectors_store_survives_export_to_another_site(database, other_database):
    async with open_registry(database) as here, open_registry(other_database) as there:
        for case in CASES:
            for step in case["steps"]:
                if step["outcome"] == "applied":
                    await here.apply(verify((VECTORS / step["file"]).read_bytes()))
            async for made in exports.export(here, case["tenant_id"], Cursor()):
                assert (await there.apply(verify(made.data))).missing_bundle is None
            last = case["steps"][-1]
            assert await stored_state(other_database, case["tenant_id"]) == (
                last["stored_events"],
                last["states"],
            )


async def test_bundles_stay_under_the_size_chain_and_come_out_the_same_again(database):
    await apply(verify(bundle(chain("t", "a", 450, filler="x" * 500))), database)

    files = await exported(database, "t", max_bytes=100_000)

    envelopes = [verify(data).envelope for data in files]
    assert len(files) > 3 and max(map(len, files)) <= 100_000 and len(events_of(files)) == 450
    assert [each.previous_bundle_hash for each in envelopes] == [
        None,
        *(e.bundle_hash for e in envelopes[:-1]),
    ]
    assert await exported(database, "t", max_bytes=100_000) == files


async def test_an_incremental_export_has_an_old_event_that_committed_late(database):
    await apply(verify(bundle([event("t", "a")])), database)
    late = event("t", "b", second=-(10**8))
    blocker = await stall_after_the_events(database)
    slow = asyncio.create_task(apply(verify(bundle([late])), database))
    await waiting_backends(database, 1)

    [first] = await exported(database, "t")
    await blocker.close()
    await slow

    assert events_of(await exported(database, "t", verify(first))) == [late]


async def test_after_a_restore_export_refuses_and_then_loses_nothing(database, other_database):
    lost, newer = event("t", "a"), event("t", "b")
    await apply(verify(bundle([lost])), database)
    [last] = map(verify, await exported(database, "t"))
    await apply(verify(bundle([newer])), other_database)

    with pytest.raises(InputError, match="lacks 1 of"):
        await exported(other_database, "t", last)
    await apply(last, other_database)

    assert newer in events_of(await exported(other_database, "t", last))


async def test_a_refused_bundle_adds_nothing_to_an_export(database):
    first, _, third = chain("t", "a", 3)
    await apply(verify(bundle([first])), database)
    with pytest.raises(BundleRefusedError):
        await apply(verify(bundle([event("t", "b"), third])), database)
    assert events_of(await exported(database, "t")) == [first]


def test_expect_and_audit_notice_a_dropped_bundle(stack, tenant, database, save, tmp_path):
    folder, there = tmp_path / "out", {"STOCKTAKE_POSTGRES": database}
    for asset in "abc":
        asyncio.run(apply(verify(bundle([event(tenant, asset)])), stack.postgres))
        after = ["--after", folder] if folder.exists() else []
        last_hash = stack.run(
            "bundle", "export", "--tenant", tenant, "--output", folder, *after
        ).stdout.strip()
    first, second, third = sorted(folder.iterdir())
    forged = save("forged.json", bundle([event(tenant, "z")]))

    for files in ([first, third], [first, second], [folder, forged]):
        assert (
            stack.run("bundle", "apply", *files, "--expect", last_hash, env=there, check=False).returncode
            == 1
        )
    assert asyncio.run(stored_state(database, tenant))[0] == 0

    missing = verify(second.read_bytes()).envelope.bundle_hash
    assert missing in stack.run("bundle", "apply", first, third, env=there).stderr
    audit = stack.run("registry", "audit", "--format", "json", env=there, check=False)
    assert audit.returncode == 1 and missing in json.loads(audit.stdout)[0]["detail"]

    stack.run("bundle", "apply", folder, "--expect", last_hash, env=there)
    assert stack.json("registry", "audit", env=there) == []
