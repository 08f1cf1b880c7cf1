import re
import urllib.request

import pytest

from stocktake.sources import demo_fleet
from stocktake.times import DAY


def test_a_later_run_repeats_the_history_and_adds_only_newer_scans():
    started = 1_800_000_000 * 10**9
    first, later = (set(demo_fleet.records(started, started + days * DAY)) for days in (0, 9))

    assert max(record.collected_at for record in first) <= started
    assert later - first and all(record.collected_at > started for record in later - first)
    assert {record.items for record in later} == {record.items for record in first}


@pytest.mark.timeout(900)
def test_the_demo_twice_gives_one_fleet_one_token_and_a_link_that_signs_in(own_stack):
    def run_demo():
        [link] = set(re.findall(r"http://\S+/sign-in\S+", own_stack.run("demo").stdout))
        changes = own_stack.json("changes", "--tenant", "demo")
        return link, [(row["at"], row["agent_id"], row["name"]) for row in changes]

    link, changes = run_demo()

    assert run_demo() == (link, changes) and len(changes) > 100
    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor, urllib.request.ProxyHandler({}))
    assert b"Fleet overview" in browser.open(link).read()
    assets = own_stack.json("assets", "--tenant", "demo")
    assert len(assets) == 40
    assert {row["agent_id"]: row["flags"] for row in assets if row["flags"]} == {"db-04": ["silent"]}
    old = own_stack.json("find", "openssl", demo_fleet.OLD_OPENSSL, "--tenant", "demo")
    assert {"web-03", "db-04"} <= {row["agent_id"] for row in old if row["status"] == "match"}

    [token] = own_stack.json("token", "list")
    own_stack.run("token", "revoke", token["token_id"])
    [renewed] = re.findall(r"http://\S+/sign-in\S+", own_stack.run("up", "--detach").stdout)
    assert renewed != link and b"Fleet overview" in browser.open(renewed).read()
