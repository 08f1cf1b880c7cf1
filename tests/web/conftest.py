"""A running `stocktake web`, a fleet whose every field is hostile, and real Chromium."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from stocktake.inventory.kinds import KINDS, Type
from stocktake.times import DAY
from tests.support.records import package, publish, record, settle
from tests.web.visiting import HOSTILE, Site


@pytest.fixture(scope="session")
def site(workers):
    return Site(workers)


@pytest.fixture(scope="session")
def hostile(site):
    """A tenant with one host, two scans of each kind, a chain and a refused record."""
    tenant = f"{HOSTILE}/{{{uuid.uuid4().hex[:8]}}}"
    host = {"hostname": HOSTILE + "w" * 200, "os": HOSTILE, "architecture": HOSTILE}
    origin = {"tenant_id": tenant, "agent_id": "evil-1", "host": host}

    def item(kind, ending):
        texts = {each.name: HOSTILE + ending for each in kind.fields if each.type is Type.TEXT}
        lists = {each.name: [HOSTILE] for each in kind.fields if each.type is Type.TEXT_LIST}
        return texts | lists | ({"name": HOSTILE} if "name" in texts else {})

    scans = [
        record(tenant, "evil-1", [item(kind, ending)], kind=name, at=time.time_ns() - age, origin=origin)
        for age, ending in ((2 * DAY, "1"), (0, "2"))
        for name, kind in KINDS.items()
    ]
    refused = record(tenant, "evil-1", [package("a")], record_id="bad")
    publish(site.stack, [*scans, refused, (HOSTILE, b'{"%b": 1}' % HOSTILE.replace('"', "").encode())])
    settle(site.stack)
    site.stack.run("registry", "record", "--tenant", tenant)
    return tenant


@pytest.fixture(scope="module")
def browser():
    # Not for the session: while it is open, Playwright's event loop keeps other tests from running one.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_chromium(playwright))


def _chromium(playwright):
    def find():
        own = playwright.chromium.executable_path
        found = [shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome")]
        return own if Path(own).exists() else next(filter(None, found), None)

    if not find() and os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update"], check=False)
        install = ["apt-get", "install", "--yes", "--no-install-recommends", "chromium"]
        subprocess.run(install, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, check=False)
    if not find():
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=False)
    return find() or pytest.fail("Chromium is not on PATH, and could not be installed")
