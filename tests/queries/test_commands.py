import csv
import io
import json
import time

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from stocktake.errors import InputError
from stocktake.inventory.kinds import KINDS
from stocktake.inventory.question import Question
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse import overview, search
from stocktake.stores.clickhouse.assets import assets
from stocktake.stores.clickhouse.search import find
from stocktake.times import DAY, SECOND, format_time
from tests.support.records import package, record

NOW = time.time_ns() // SECOND * SECOND


def scan(agent, items, days_ago=0, *, tenant="acme", hostname="", **fields):
    origin = {"tenant_id": tenant, "agent_id": agent, "host": {"hostname": hostname}}
    return record(tenant, agent, items, at=NOW - days_ago * DAY, origin=origin, **fields)


def system(agent, name, version):
    return scan(agent, [{"name": name, "version": version}], kind="operating_system")


def retirement(agent, days_ago):
    return [
        scan(agent, [], days_ago, kind=kind, collection={"collector": RETIRE_COLLECTOR}) for kind in KINDS
    ]


def day(days_ago):
    return format_time(NOW - days_ago * DAY)


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


@pytest.fixture
def fleet(tables):
    tables.deliver(
        [
            scan("old", [package("libssl3", "9.9", source="openssl (3.0.9-1)")], 9),
            scan("old", [package("libssl3", "9.9", source="openssl (3.0.9-1)")], 3),
            scan("epoch", [package("openssl", "1:3.0.7-27.el9", manager="rpm")]),
            scan(
                "fixed",
                [package("openssl", "3.0.11-1~deb12u2"), package("Typing_Extensions", manager="pypi")],
            ),
            scan("odd", [package("openssl", "unknown", manager="brew")]),
            scan("bare", [package("curl")]),
            scan("partial", [package("openssl", "1.1.1")], mode="delta"),
            scan("expired", [package("openssl", "1.0.2")], 366),
            scan("retired", [package("openssl", "1.0.2")], 5),
            *retirement("retired", 4),
            *retirement("back", 4),
            system("back", "Debian", "12"),
            system("old", "Debian", "12.5"),
            system("epoch", "AlmaLinux", "9.4"),
            scan("other", [package("openssl", "0.9", manager="secret")], tenant="globex"),
        ]
    )
    return tables


def test_find_lists_what_is_or_may_be_in_the_range_and_says_what_it_searched(fleet):
    asked = "find", "OPENSSL", "<3.0.11-1~deb12u2", "--tenant", "acme"
    assert pick(fleet.json(*asked), "agent_id", "compared_version", "status", "scanned_at") == [
        ("epoch", "1:3.0.7-27.el9", "match", day(0)),
        ("odd", "unknown", "incomparable", day(0)),
        ("old", "3.0.9-1", "match", day(3)),
        ("partial", "1.1.1", "match", None),
    ]
    table = fleet.run(*asked, "--first-seen")
    assert f"on or before {day(9)[:10]}" in table.stdout and "3 d ago" in table.stdout
    assert "cannot compare" in table.stdout
    searched = "Searched 5 assets (brew 1, dpkg 3, pypi 1, rpm 1); 3 unknown."
    assert searched in table.stderr
    assert searched in fleet.run("find", "absent", "--tenant", "acme").stderr
    assert pick(fleet.json(*asked, "--unknown"), "agent_id") == [("back",), ("expired",), ("partial",)]
    assert pick(fleet.json(*asked, "--missing"), "agent_id", "status") == [
        ("bare", "missing"),
        ("fixed", "missing"),
        ("odd", "incomparable"),
    ]
    assert ("libssl3", "3.0.9-1", 1) in pick(fleet.json(*asked, "--summary"), "name", "version", "hosts")


def test_find_narrows_by_tenant_system_and_manager(fleet):
    def agents(name="openssl", tenants=("acme",), **narrowing):
        answer = find(fleet.inventory, tenants, Question(name, **narrowing))
        return [match.host.agent_id for match in answer.matches], len(answer.searched), len(answer.unknown)

    assert agents(os="debian 12") == (["old"], 1, 6)
    assert agents(os="debian 1") == ([], 0, 5)
    assert agents(manager="RPM") == (["epoch"], 1, 3)
    assert agents("typing-extensions")[0] == ["fixed"]
    assert agents("open_sl")[0] == agents("open?sl")[0] == agents("%")[0] == []
    assert agents(tenants=["globex"]) == (["other"], 1, 0)
    assert agents(tenants=[]) == ([], 0, 0)


def test_overview_counts_systems_and_scan_ages(fleet):
    assert overview.systems(fleet.inventory, ["acme"]) == [
        ("unknown", 5),
        ("AlmaLinux 9.4", 1),
        ("Debian 12", 1),
        ("Debian 12.5", 1),
    ]
    serving = [asset for asset in assets(fleet.inventory, ["acme"]) if not asset.retired]
    ages = {label: hosts for label, hosts in overview.scan_ages(serving) if hosts}
    assert ages == {"under 1 h": 4, "under 7 d": 1, "unknown": 3}


@pytest.mark.parametrize("kind", ["package", "process"])
def test_more_matches_than_the_limit_are_refused_and_never_cut_short(tables, monkeypatch, kind):
    items = [{"name": f"p{number}"} | ({"pid": number} if kind == "process" else {}) for number in range(3)]
    tables.deliver([scan(agent, items, kind=kind) for agent in "ab"] * 2)
    monkeypatch.setattr(search, "MAX_MATCHES", 6)
    assert len(find(tables.inventory, None, Question("p*", kind=KINDS[kind])).matches) == 6
    monkeypatch.setattr(search, "MAX_MATCHES", 5)
    with pytest.raises(InputError, match="over 5 items match"):
        find(tables.inventory, None, Question("p*", kind=KINDS[kind]))


def test_agents_of_one_name_in_two_tenants_are_read_together_and_kept_apart(tables):
    held = {("acme", "a"): "1", ("acme", "b"): "2", ("zeta", "a"): "3", ("zeta", "c"): "4"}
    tables.deliver(
        scan(agent, [{"name": name}], tenant=owner, kind=kind)
        for (owner, agent), name in held.items()
        for kind in ("package", "process")
    )
    exported = map(json.loads, tables.run("export", "--format", "jsonl").stdout.splitlines())
    assert [((row["tenant_id"], row["agent_id"]), row["name"]) for row in exported] == [*held.items()] * 2


def test_find_searches_other_kinds(tables):
    tables.deliver(
        [
            scan("a", [{"name": "root", "uid": "0"}, {"name": "toor", "uid": "0"}], kind="user"),
            scan("a", [{"name": "eth0", "addresses": ["10.0.0.7/8"]}], kind="network_interface"),
            scan("b", [{"name": "eth0", "addresses": ["10.0.0.77/8"]}], kind="network_interface"),
            scan("a", [{"name": "miner", "pid": 7}], 1, kind="process"),
            scan("a", [{"name": "sshd", "pid": 8}], kind="process"),
            scan("b", [{"name": "miner", "pid": 9}], kind="process"),
        ]
    )
    assert pick(tables.json("find", "0", "--kind", "user"), "name") == [("root",), ("toor",)]
    assert pick(tables.json("find", "10.0.0.7", "--kind", "network_interface"), "agent_id") == [("a",)]
    assert pick(tables.json("find", "miner", "--kind", "process"), "agent_id", "pid") == [("b", 9)]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["find", "openssl<3.0.11"], 1, "apart from the name"),
        (["find", "openssl", "latest"], 1, "cannot read"),
        (["find", "root", "<3", "--kind", "user"], 1, "no version"),
        (["changes", "--agent", "nobody"], 1, "no asset has the id"),
        (["changes", "--kind", "process"], 1, "history"),
        (["export", "--format", "cyclonedx"], 2, "one whole host"),
    ],
)
def test_a_question_with_no_safe_answer_is_refused(stack, arguments, code, message):
    done = stack.run(*arguments, check=False)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr


def test_history_keeps_a_version_that_goes_back_and_an_item_that_returns(tables):
    tables.deliver(
        [
            scan("a", [package("curl", "A"), package("vim"), package("new")], 1),
            scan("a", [package("curl", "A"), package("vim")], 3),
            scan("a", [package("curl", "B")], 2),
        ]
    )
    assert pick(tables.json("changes", "--agent", "a"), "at", "name", "change", "before", "after") == [
        (day(2), "curl", "changed", "A", "B"),
        (day(2), "vim", "removed", "1", None),
        (day(1), "curl", "changed", "B", "A"),
        (day(1), "new", "added", None, "1"),
        (day(1), "vim", "added", None, "1"),
    ]
    assert len(tables.json("changes", "--since", day(2), "--until", day(2))) == 2
    assert "A -> B" in tables.run("changes").stdout
    assert pick(tables.json("show", "a", "--at", day(2)), "name", "version") == [("curl", "B")]
    assert "unknown at that time" in tables.run("show", "a", "--at", "9d").stdout
    assert pick(tables.json("show", "a"), "name", "first_seen", "first_seen_or_before") == [
        ("curl", day(3), True),
        ("new", day(1), False),
        ("vim", day(3), True),
    ]
    days = [each for each in overview.DailyChanges().count(tables.inventory, None, 14) if any(each[1:])]
    assert days == [(day(2)[:10], 0, 1, 1), (day(1)[:10], 2, 0, 1)]


def test_restless_fields_parts_retirement_and_expired_scans_change_nothing(tables):
    def restless(days_ago, groups):
        user = {"name": "ann", "uid": "7", "groups": groups, "last_login": day(days_ago)}
        return [
            scan("a", [user], days_ago, kind="user"),
            scan("a", [{"cpu_cores": 4, "cpu_mhz": days_ago}], days_ago, kind="hardware"),
            scan("a", [{"name": "sh", "pid": days_ago}], days_ago, kind="process"),
        ]

    tables.deliver(
        [
            *restless(2, ["x", "y"]),
            *restless(1, ["y", "x"]),
            scan("a", [package("long-gone")], 366),
            scan("a", [package("one"), package("two")], 3),
            scan("a", [package("one")], 2, mode="delta"),
            scan("a", [package("two")], 2),
            scan("b", [package("one")], 3),
            *retirement("b", 2),
            scan("b", [package("two")], 1),
        ]
    )
    assert tables.json("changes", "--retired") == []


def test_diff_compares_only_what_both_hosts_fully_scanned(tables):
    tables.deliver(
        [
            scan("a", [package("curl", "1"), package("same"), package("vim")]),
            scan("b", [package("curl", "2"), package("same", installed_at=day(1)), package("zsh")]),
            scan("a", [{"name": "root"}], kind="user"),
        ]
    )
    assert pick(tables.json("diff", "a", "b"), "name", "change", "before", "after") == [
        ("curl", "changed", "1", "2"),
        ("vim", "removed", "1", None),
        ("zsh", "added", None, "1"),
    ]
    assert "user: not compared, for lack of a full scan of b." in tables.run("diff", "a", "b").stderr


def test_assets_flags_what_to_distrust(tables):
    many = [package(f"p{number}") for number in range(20)]
    tables.deliver([scan("silent", many, 10)], received_at=NOW - 10 * DAY)
    tables.deliver(
        [
            scan("slow-clock", many, 10),
            scan("partial", many, mode="delta"),
            *(
                scan("shrunk", items, days_ago)
                for days_ago, items in ((3, many), (2, many[:2]), (1, many[:2]))
            ),
            *(scan("healed", items, days_ago) for days_ago, items in ((3, many), (2, []), (1, many))),
            scan("in-parts", many, 2),
            scan("in-parts", many[2:], 1, mode="delta"),
            scan("in-parts", many[:2], 1),
            *(scan("clones", many, days_ago, hostname=name) for days_ago, name in enumerate("aba")),
            *(scan("renamed", many, days_ago, hostname=name) for days_ago, name in enumerate("bba")),
            scan("retired", many, 2),
            *retirement("retired", 1),
        ]
    )
    assert {row["agent_id"]: row["flags"] for row in tables.json("assets")} == {
        "silent": ["silent"],
        "partial": ["never_fully_scanned"],
        "shrunk": ["shrunk"],
        "clones": ["alternating_hostnames"],
    } | {agent: [] for agent in ("slow-clock", "healed", "in-parts", "renamed")}
    assert "package scan shrank from 20 to 2" in tables.run("assets", "--flagged").stdout
    for command in (["assets"], ["find", "p0"]):
        agents = {row["agent_id"] for row in tables.json(*command, "--seen-within", "7d")}
        assert "slow-clock" in agents and "silent" not in agents


def test_export_writes_csv_json_lines_and_valid_cyclonedx(tables):
    tables.deliver(
        [
            scan("a", [package("curl", "7.88", vendor='=1+1,"x"', installed_at=day(9))]),
            scan("a", [{"name": "sh", "pid": 7, "started_at": day(1)}], kind="process"),
            system("a", "Debian", "12"),
            scan("b", [package("vim")], mode="delta"),
        ]
    )
    rows = list(csv.DictReader(io.StringIO(tables.run("export").stdout)))
    assert pick(
        rows, "agent_id", "name", "vendor", "installed_at", "started_at", "scanned_at", "last_seen"
    ) == [
        ("a", "Debian", "", "", "", day(0), day(0)),
        ("a", "curl", '\'=1+1,"x"', day(9), "", day(0), day(0)),
        ("b", "vim", "", "", "", "", day(0)),
        ("a", "sh", "", "", day(1), day(0), day(0)),
    ]
    line = json.loads(tables.run("export", "a", "--kind", "package", "--format", "jsonl").stdout)
    assert (line["vendor"], line["installed_at"]) == ('=1+1,"x"', day(9))
    document = tables.run("export", "a", "--format", "cyclonedx").stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(document) is None
    assert "/curl@7.88" in json.loads(document)["components"][1]["purl"]
    assert (
        "no complete package list" in tables.run("export", "b", "--format", "cyclonedx", check=False).stderr
    )
