import asyncio
import re
import subprocess
import sys
from pathlib import Path

import asyncpg
import pytest

from stocktake.bundles import BundleRefusedError, SetupError, UnavailableError, apply, verify
from stocktake.registry.canonical import Dialect
from stocktake.registry.export import Cursor, seal
from stocktake.stores import postgres
from stocktake.stores.postgres.registry import open_registry
from tests.registry.making import CASES, VECTORS, bundle, chain, event, run_sql, sql, stored_state

WAITING = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


async def site_of(url):
    async with open_registry(url) as registry:
        return registry.site_id


async def waiting_backends(url, count):
    async with asyncio.timeout(120):
        while len(rows := await sql(url, WAITING)) < count:
            await asyncio.sleep(0.05)
    return [row["pid"] for row in rows]


async def stall_after_the_events(url):
    """Hold the table that an applier writes last, so that it waits with its events written."""
    blocker = await asyncpg.connect(url)
    await blocker.execute("BEGIN; LOCK asset_registry_bundles IN EXCLUSIVE MODE")
    return blocker


async def test_every_vector_has_its_stated_outcome(database):
    async with open_registry(database) as registry:
        for case in CASES:
            for step in case["steps"]:
                try:
                    result = await registry.apply(verify((VECTORS / step["file"]).read_bytes()))
                except BundleRefusedError as error:
                    assert (error.step, error.reason) == (step["step"], step["code"].replace("-", "_"))
                else:
                    assert step["outcome"] == "applied", step["file"]
                    for name in ("bundle_id", "bundle_hash", "appended", "skipped"):
                        assert getattr(result, name) == step[name], step["file"]
                    assert [each.event_id for each in result.events] == step["appended_event_ids"]
                    for asset in result.assets:
                        assert {name: getattr(asset, name) for name in step["states"][0]} in step["states"]
                stored = await stored_state(database, case["tenant_id"])
                assert stored == (step["stored_events"], step["states"]), step["file"]


@pytest.mark.parametrize("held", [0, 2], ids=["empty chain", "one head"])
async def test_of_two_racing_appliers_one_wins(database, held):
    base = chain("t", "a", held)
    if base:
        await apply(verify(bundle(base)), database)
    rivals = [verify(bundle([event("t", "a", base[-1] if base else None, 9, n=n)])) for n in range(2)]
    blocker = await stall_after_the_events(database)

    racing = asyncio.gather(*(apply(rival, database) for rival in rivals), return_exceptions=True)
    await waiting_backends(database, 2)
    await blocker.close()

    [loser] = [result for result in await racing if isinstance(result, Exception)]
    assert loser.reason == ("fork" if held else "second_genesis")
    assert (await stored_state(database, "t"))[0] == held + 1


@pytest.mark.parametrize("victim", ["applier", "connection"])
async def test_a_kill_in_mid_bundle_leaves_none_of_it(stack, database, save, victim):
    path = save("long.json", bundle(chain("t", "a", 2000)))
    blocker = await stall_after_the_events(database)
    applier = stack.spawn("bundle", "apply", path, env={"STOCKTAKE_POSTGRES": database})
    [backend] = await waiting_backends(database, 1)
    [(written,)] = await sql(database, "SELECT pg_relation_size('asset_registry_events')")

    if victim == "applier":
        applier.kill()
    else:
        await sql(database, "SELECT pg_terminate_backend($1)", backend)
    code = applier.wait(60)
    await blocker.close()

    assert written > 0 and code == (-9 if victim == "applier" else 3)
    assert "Traceback" not in applier.log.read_text()
    assert (await stored_state(database, "t"))[0] == 0
    assert (await apply(verify(path.read_bytes()), database)).appended == 2000


async def test_a_connection_lost_while_the_copy_fills_the_send_buffer_is_an_outage(database):
    await sql(
        database,
        "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "PERFORM pg_sleep(1); PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END $$",
    )
    await sql(
        database,
        "CREATE TRIGGER die BEFORE INSERT ON asset_registry_events "
        "FOR EACH ROW WHEN (NEW.position = 500) EXECUTE FUNCTION die()",
    )

    with pytest.raises(UnavailableError):
        await apply(verify(bundle(chain("t", "a", 10_000, filler="x" * 1000))), database)

    assert (await stored_state(database, "t"))[0] == 0


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE asset_registry_events SET asset_type = 'x'",
        "DELETE FROM asset_registry_events",
        "TRUNCATE asset_registry_events",
        *(
            f"""INSERT INTO asset_registry_events SELECT 9, {position}, tombstone, dialect, tenant_id,
            asset_id, asset_type, event_type, occurred_at, 'rival', previous_event_hash, payload_hash,
            merkle_leaf_hash, payload FROM asset_registry_events WHERE position = {copied}"""
            for copied, position in [(1, 1), (1, 3), (2, 3)]
        ),
    ],
    ids=["update", "delete", "truncate", "second genesis", "late genesis", "fork"],
)
async def test_the_database_itself_refuses(database, statement):
    await apply(verify(bundle(chain("t", "a", 2))), database)
    with pytest.raises(asyncpg.IntegrityConstraintViolationError):
        await sql(database, statement)


@pytest.mark.parametrize("asset_id", ["a\0", "é" * 600])
async def test_an_id_that_postgres_cannot_hold_is_refused_not_retried(database, asset_id):
    with pytest.raises(BundleRefusedError) as caught:
        await apply(verify(bundle([event("t", asset_id)])), database)
    assert (caught.value.reason, caught.value.where) == ("unstorable", "events[0].asset_id")


def test_files_apply_in_chain_order_and_a_dry_run_keeps_nothing(stack, tenant, save, tmp_path):
    for name, each in zip("cba", chain(tenant, "a", 3), strict=True):
        save(f"{name}.json", bundle([each]))
    save("._a.json", b"\0")

    rehearsed = stack.json("bundle", "apply", tmp_path, "--dry-run")
    applied = stack.json("bundle", "apply", tmp_path)
    foreign = stack.run("bundle", "apply", tmp_path, "--tenant", "other", check=False)

    assert rehearsed == applied
    assert [(Path(row["file"]).stem, row["appended"]) for row in applied] == [("c", 1), ("b", 1), ("a", 1)]
    assert foreign.returncode == 1 and foreign.stderr.count("unexpected_tenant") == 3


def test_migrating_twice_at_once_makes_one_site_and_a_broken_schema_is_named(new_database):
    url = new_database(migrated=False)

    async def twice():
        return await asyncio.gather(postgres.migrate(url), postgres.migrate(url))

    with pytest.raises(SetupError, match="stocktake migrate"):
        asyncio.run(site_of(url))
    nothing, everything = sorted(asyncio.run(twice()))
    assert nothing == [] and "001_asset_registry" in everything
    run_sql(url, "ALTER TABLE asset_registry_events DROP tombstone")
    with pytest.raises(SetupError, match="tombstone"):
        asyncio.run(site_of(url))


async def test_a_wrong_password_is_not_an_outage(stack):
    with pytest.raises(SetupError) as caught:
        await site_of(re.sub(r":[^:@]*@", ":hunter2@", stack.postgres))
    assert "hunter2" not in str(caught.value)


def test_the_documented_example_runs(stack, database):
    page = (Path(__file__).parents[2] / "docs/bundles.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    command = [sys.executable, "-c", example, VECTORS / "genesis.1.json"]

    printed = subprocess.check_output(command, env=stack.env | {"STOCKTAKE_POSTGRES": database}, text=True)

    assert "1 appended, 0 skipped" in printed


async def test_a_lost_bundle_is_named_even_if_its_last_event_is_one_of_ours(database):
    ours, theirs = event("t", "ours"), event("t", "theirs")
    await apply(verify(bundle([ours])), database)
    lost = Cursor(2, ours.event_hash, f"sha256:{'0' * 64}")
    later, _ = seal([theirs], Dialect.DEFAULT, tenant_id="t", producer_id="other-site", after=lost)

    assert (await apply(verify(later), database)).missing_bundle == lost.bundle_hash


async def test_a_failover_in_which_no_server_has_the_wanted_role_is_an_outage(database):
    with pytest.raises(UnavailableError):
        async with open_registry(f"{database}?target_session_attrs=standby"):
            pass
