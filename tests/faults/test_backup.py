"""Backup, loss and restore by the steps of docs/operations.md, and the registry's lost COMMIT."""

import asyncio
import os
import re
import subprocess
from pathlib import Path

import pytest

from stocktake.streams.feeds import wait_until_level
from stocktake.streams.topics import BUNDLES
from tests.faults.proxy import Proxy
from tests.registry.making import bundle, chain, run_sql
from tests.support.records import as_json, package, publish

MANUAL = Path(__file__).parents[2] / "docs/operations.md"


@pytest.mark.slow
def test_running_workers_refill_restored_stores_by_themselves(scene, tmp_path):
    stack, events = scene.stack, chain(scene.tenant, "a", 6)
    workers = [scene.worker(), stack.worker("registry")]
    scene.send()
    scene.check()
    _deliver(scene, events[:3])
    stores = ("clickhouse", "postgres")
    with stack.stopped("clickhouse"), stack.stopped("postgres"):
        for part in stores:
            _follow_manual("Back up", stack.home, tmp_path, part)
    scene.send()
    scene.check()
    _deliver(scene, events[3:])

    with stack.stopped("clickhouse"), stack.stopped("postgres"):
        for part in stores:
            (stack.home / part).rename(tmp_path / f"lost-{part}")
            _follow_manual("Restore", stack.home, tmp_path, part)

    scene.check()
    _wait_for_registry(scene)
    assert _event_count(scene) == 6
    stack.run("registry", "audit", "--tenant", scene.tenant)
    for worker in workers:
        assert worker.poll() is None and "the store no longer holds partition" in worker.log.read_text()


@pytest.mark.slow
def test_a_restored_authority_admits_the_agents_that_it_signed_for(scene, tmp_path):
    def send_through_a_new_gateway():
        gateway = scene.gateway()
        options = ("--gateway", gateway.agents_url, "--credentials", credentials)
        done = scene.stack.run("send", "-", *options, input=as_json(sent), check=False)
        gateway.terminate()
        gateway.wait()
        return done.returncode

    credentials, sent = scene.enroll("signed", tmp_path), scene.record("signed", [package("a")])
    _follow_manual("Back up", scene.stack.home, tmp_path, "ca")
    (scene.stack.home / "ca").rename(tmp_path / "lost")
    assert send_through_a_new_gateway() == 3

    _follow_manual("Restore", scene.stack.home, tmp_path, "ca")

    assert send_through_a_new_gateway() == 0
    scene.unplaced.append(sent)
    scene.worker()
    scene.check()


def test_a_commit_whose_reply_is_lost_is_repeated_without_effect(scene):
    proxy = Proxy(scene.stack.postgres)
    try:
        worker = scene.stack.worker("registry", env={"STOCKTAKE_POSTGRES": proxy.url})
        applying = proxy.stall("INSERT INTO asset_registry_deliveries")
        publish(scene.stack, [("site", bundle(chain(scene.tenant, "a", 3)))], topic=BUNDLES)
        applying.wait()
        lost, again = proxy.lose_reply("COMMIT"), proxy.stall("INSERT INTO asset_registry_deliveries")
        applying.release()
        lost.wait()
        again.wait()
        assert _event_count(scene) == 3
        again.release()

        _deliver(scene, chain(scene.tenant, "b", 1))

        assert _event_count(scene) == 4 and "cannot reach Postgres" in worker.log.read_text()
        assert scene.stack.json("quarantine", "list", "--tenant", scene.tenant) == []
    finally:
        proxy.close()


def _follow_manual(step, home, backup, part):
    [script] = re.findall(rf"^    # {step}\n((?:    [^#\n].*\n)+)", MANUAL.read_text(), re.MULTILINE)
    env = os.environ | {"STOCKTAKE_HOME": str(home), "BACKUP": str(backup), "PART": part}
    subprocess.run(["sh", "-ec", script], env=env, check=True)


def _deliver(scene, events):
    publish(scene.stack, [("site", bundle(events))], topic=BUNDLES)
    _wait_for_registry(scene)


def _wait_for_registry(scene):
    asyncio.run(asyncio.wait_for(wait_until_level(scene.stack.settings, "registry"), 120))


def _event_count(scene):
    statement = "SELECT count(*) FROM asset_registry_events WHERE tenant_id = $1"
    return run_sql(scene.stack.postgres, statement, scene.tenant)[0][0]
