import json
import re
import time
from itertools import groupby, pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stocktake.errors import InputError
from stocktake.inventory import json_form
from stocktake.sources import osquery
from stocktake.sources.conversion import Options, Report
from stocktake.sources.osquery import converter, state, tables
from stocktake.sources.osquery.runs import CAUGHT_UP
from stocktake.times import SECOND, parse_time

START = int(time.time()) - 86_400


def deb(name, version="1"):
    return {"name": name, "version": version, "arch": "amd64", "revision": ""}


def pip(name, version="1"):
    return {"name": name, "version": version, "summary": "", "directory": "/usr/lib/python3"}


def line(query, at, counter=0, host="web", epoch=0, **body):
    stamp = {"name": query, "hostIdentifier": host, "calendarTime": "", "unixTime": START + at}
    return json.dumps(stamp | {"epoch": epoch, "counter": counter} | body) + "\n"


def snapshot(query, at, rows, **stamp):
    return [line(query, at, action="snapshot", snapshot=rows, **stamp)]


def events(query, at, counter, added=(), removed=(), **stamp):
    actions = [("added", row) for row in added] + [("removed", row) for row in removed]
    return [line(query, at, counter, action=action, columns=row, **stamp) for action, row in actions]


def batch(query, at, counter, added=(), removed=(), **stamp):
    return [line(query, at, counter, diffResults={"added": list(added), "removed": list(removed)}, **stamp)]


class Importer:
    """Converts logs in one home, and folds the records as the store would."""

    def __init__(self, home):
        self.home, self.errors, self.records = home, [], []

    def __call__(self, lines, **options):
        self.report = Report(self.errors.append)
        options = Options(self.home, **options)
        found = osquery.convert(lines, "log", options, self.report)
        records = [json.loads(json_form.encode(record)) for record in found]
        self.records += records
        return records

    def current(self):
        scans = {}
        for record in self.records:
            scans.setdefault(parse_time(record["collected_at"]), []).append(record)
        held = set()
        for _, records in sorted(scans.items()):
            if any(record["mode"] == "snapshot" for record in records):
                held.clear()
            held.update(item["name"] for record in records for item in record["items"])
        return held


@pytest.fixture
def convert(tmp_path):
    return Importer(tmp_path)


def outline(records):
    return [(record["mode"], *sorted(item["name"] for item in record["items"])) for record in records]


@pytest.mark.parametrize("form", [events, batch])
def test_a_differential_log_gives_snapshots_once_its_first_run_is_confirmed(convert, form):
    log = form("q", 0, 0, [deb("a"), deb("b")]) + form("q", 9, 1, [deb("a", "2")], [deb("a"), deb("b")])
    records = convert(log)
    assert outline(records) == [("delta", "a", "b"), ("snapshot", "a")]
    assert records[-1]["items"][0]["version"] == "2"
    assert convert(log) == records[-1:]
    assert not convert.errors


def test_a_log_joined_late_or_with_a_gap_gives_deltas(convert):
    assert outline(convert(events("q", 0, 7, [deb("a")]) + events("q", 1, 8, [deb("b")])))[-1][0] == "delta"
    log = events("q", 0, 0, [deb("a")], host="db") + events("q", 1, 1, [deb("b")], host="db")
    log += events("q", 2, 3, [deb("c")], host="db")
    assert [record["mode"] for record in convert(log)] == ["delta", "snapshot", "delta"]


def test_a_counter_of_zero_on_a_mere_difference_retires_nothing(convert):
    convert(snapshot("q", 0, [deb("a")]) + events("q", 1, 0, [deb("b")]) + events("q", 2, 1, [deb("c")]))
    assert convert.current() == {"a", "b", "c"}


def test_a_new_epoch_replaces_the_list(convert):
    convert(events("q", 0, 0, [deb("a")]) + events("q", 1, 1, [deb("b")]))
    convert(events("q", 2, 0, [deb("c")], epoch=1))
    assert convert.current() == {"a", "b", "c"}
    convert(events("q", 3, 1, [deb("d")], epoch=1))
    assert convert.current() == {"c", "d"}


def test_queries_of_one_kind_keep_each_others_items_across_runs(convert):
    convert(snapshot("debs", 0, [deb("a"), deb("b")]))
    convert(snapshot("pips", 50, [pip("x")]))
    assert outline(convert(snapshot("debs", 20, [deb("a")]))) == [("snapshot", "a", "x")]
    assert convert.current() == {"a", "x"}


def test_a_query_that_never_changes_does_not_hold_back_removals(convert):
    log = events("debs", 0, 0, [deb("a"), deb("b")]) + events("pips", 1, 0, [pip("x")])
    assert outline(convert(log + events("debs", 2, 1, removed=[deb("b")])))[-1] == ("snapshot", "a", "x")


def test_a_differential_query_carries_on_from_a_snapshot_query_on_its_table(convert):
    log = snapshot("all", 0, [deb("a"), deb("b")]) + events("changes", 5, 41, [deb("c")], [deb("b")])
    last = convert(log)[-1:]
    assert outline(last) == [("snapshot", "a", "c")]
    assert convert(log) == last


def test_a_renamed_query_is_forgotten_after_a_month(convert):
    log = snapshot("old", -40 * 86_400, [deb("a")]) + snapshot("new", 0, [deb("b")])
    assert outline(convert(log))[-1] == outline(convert(log))[-1] == ("snapshot", "b")


def test_an_empty_result_counts_only_for_a_table_that_can_be_empty(convert):
    convert(snapshot("debs", 0, [deb("a")]) + snapshot("pips", 0, [pip("x")]))
    convert(snapshot("debs", 1, []) + snapshot("pips", 1, []))
    assert convert.current() == {"a"}
    with pytest.raises(InputError, match="holds no rows"):
        convert(snapshot("unheard-of", 2, []))


def test_a_cut_last_line_retires_nothing_and_mends_when_the_log_is_read_again(convert):
    log = snapshot("q", 0, [deb("a"), deb("b")]) + events("q", 1, 1, [deb("a", "2")], [deb("a")])[::-1]
    convert([*log[:-1], log[-1][:90]])
    assert convert.errors == ["error: log: line 3 is cut short"]
    assert convert.current() == {"a", "b"}
    assert outline(convert(log)) == [("snapshot", "a", "b")]


def test_a_damaged_line_in_the_first_run_keeps_the_list_from_counting_as_full(convert):
    log = events("q", 0, 0, [deb("a"), deb("b"), deb("c")]) + events("q", 1, 1, [deb("d")])
    log[1] = log[1][:100] + "\n"
    assert {record["mode"] for record in convert(log)} == {"delta"}


def test_state_is_saved_only_after_the_last_record_was_taken(convert):
    options = Options(convert.home)
    records = osquery.convert(snapshot("pips", 0, [pip("x")]), "log", options, Report(print))
    next(records)
    records.close()
    assert outline(convert(snapshot("debs", 1, [deb("a")]))) == [("snapshot", "a")]


def test_collected_at_shifts_the_whole_log(convert):
    log = snapshot("q", -(10**8), [deb("a")]) + snapshot("q", 60 - 10**8, [deb("b")])
    assert convert(log) == []
    assert "--collected-at" in convert.errors[0]
    times = [parse_time(record["collected_at"]) for record in convert(log, collected_at=START * SECOND)]
    assert times == [(START - 60) * SECOND, START * SECOND]


def test_a_line_from_the_future_does_not_shut_out_later_ones(convert):
    convert(snapshot("q", 10**8, [deb("a")]) + snapshot("q", 0, [deb("b")]))
    assert convert.current() == {"b"}
    assert "future" in convert.errors[0]


def test_one_agent_id_is_not_given_to_two_hosts(convert):
    log = snapshot("q", 0, [deb("a")]) + snapshot("q", 1, [deb("b")], host="db")
    assert outline(convert(log, agent="one")) == [("snapshot", "a")]
    assert "second host" in convert.errors[0]


def test_a_renamed_host_is_a_new_asset_or_under_one_agent_id_starts_afresh(convert):
    before = snapshot("debs", 0, [deb("a")]) + snapshot("pips", 0, [pip("x")])
    after = snapshot("debs", 9, [deb("b")], host="renamed")
    assert [(each["origin"]["agent_id"], *outline([each])) for each in convert(before + after)] == [
        ("osquery-web", ("snapshot", "a", "x")),
        ("osquery-renamed", ("snapshot", "b")),
    ]

    convert(before, agent="one")
    (record,) = convert(after, agent="one")
    assert outline([record]) == [("snapshot", "b")]
    assert (record["origin"]["agent_id"], record["origin"]["host"]["hostname"]) == ("one", "renamed")
    assert not convert.errors


def test_a_long_log_keeps_every_step_and_writes_upgrades_as_deltas(convert, monkeypatch):
    monkeypatch.setattr(converter, "FREE_ITEMS", 0)
    log = snapshot("q", 0, [deb("a"), deb("b"), deb("c")])
    log += events("q", 1, 1, [deb("a", "2")], [deb("a")]) + events("q", 2, 2, removed=[deb("b")])
    log += events("q", 3, 3, [deb("a", "3")], [deb("a", "2")]) + events(
        "q", 4, 4, [deb("c", "2")], [deb("c")]
    )
    assert outline(convert(log)) == [
        ("snapshot", "a", "b", "c"),
        ("delta", "a"),
        ("snapshot", "a", "c"),
        ("delta", "a"),
        ("snapshot", "a", "c"),
    ]


@settings(max_examples=150)
@given(st.lists(st.sets(st.tuples(st.sampled_from("ab"), st.sampled_from("123")), min_size=1), min_size=1))
def test_each_state_of_a_long_log_can_be_read_back(tmp_path_factory, states):
    def rpms(packages):
        return [{"name": name, "version": version, "release": ""} for name, version in packages]

    states = [state for state, _ in groupby(states)]
    log = snapshot("q", 0, rpms(states[0]))
    for at, (old, new) in enumerate(pairwise(states), 1):
        log += batch("q", at, at, rpms(new - old), rpms(old - new))
    with mock.patch.object(converter, "FREE_ITEMS", 0):
        records = Importer(tmp_path_factory.mktemp("home"))(log)
    held = set()
    for record, expected in zip(records, states, strict=True):
        listed = {(item["name"], item["version"]) for item in record["items"]}
        held = listed | {each for each in held if record["mode"] == "delta" and each[0] not in dict(listed)}
        assert held == expected


def test_a_list_too_long_for_one_record_is_split(convert):
    records = convert(snapshot("q", 0, [deb(f"p{number}") for number in range(10_001)]))
    assert [(record["mode"], len(record["items"])) for record in records] == [
        ("delta", 10_000),
        ("snapshot", 1),
    ]


def test_hosts_that_leave_memory_come_back_whole(convert, monkeypatch):
    monkeypatch.setattr(state, "MAX_ROWS_IN_MEMORY", 0)
    log = [snapshot("q", 0, [deb("a"), deb(host)], host=host)[0] for host in "xyz"]
    log += [events("q", 1, 1, removed=[deb("a")], host=host)[0] for host in "xyz"]
    assert outline(convert(log))[-3:] == [("snapshot", host) for host in "xyz"]


@settings(max_examples=60)
@given(
    steps=st.lists(st.tuples(st.sampled_from([deb, pip]), st.sets(st.sampled_from("abcd"), min_size=1))),
    data=st.data(),
)
def test_any_history_cut_into_files_anywhere_ends_in_the_true_list(tmp_path_factory, steps, data):
    held, counters, log, at = {deb: set(), pip: set()}, {deb: 0, pip: 0}, [], 0
    for table, names in [(deb, {"a"}), (pip, {"a"}), *steps, (deb, {"z"}), (pip, {"z"})]:
        names = {table.__name__ + name for name in names}
        if names != held[table]:
            added, removed = sorted(names - held[table]), sorted(held[table] - names)
            form = data.draw(st.sampled_from([events, batch]))
            at += data.draw(st.integers(0, 2))
            run = form(table.__name__, at, counters[table], map(table, added), map(table, removed))
            log += data.draw(st.permutations(run))
            held[table], counters[table] = names, counters[table] + 1
    convert = Importer(tmp_path_factory.mktemp("home"))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(log) - 1), max_size=3)))
    for start, end in zip([0, *cuts], [*cuts, len(log)], strict=True):
        convert(log[start:end])
    assert convert.current() == {"debz", "pipz"}
    assert convert(log) == convert.records[-2:-1]
    assert not convert.errors


@pytest.mark.parametrize(
    ("row", "item"),
    [
        (
            {"name": "libc6:i386", "version": "1:2", "status": "hold ok installed", "size": "5000000"},
            {
                "name": "libc6",
                "version": "1:2",
                "architecture": "i386",
                "manager": "dpkg",
                "size_bytes": 5_120_000_000,
            },
        ),
        (
            {
                "name": "a",
                "version": "1",
                "release": "2",
                "epoch": 3,
                "source": "b-c-1-2.src.rpm",
                "install_time": "-1",
            },
            {"name": "a", "version": "3:1-2", "manager": "rpm", "source": "b-c"},
        ),
        (
            {"name": "Zip \ud83d", "version": 9, "publisher": None, "install_date": "20230230"},
            {"name": "Zip ?", "version": "9", "manager": "windows"},
        ),
        (
            {"name": "git", "version": "2", "summary": "", "path": "C:\\lib\\git\\git.nuspec"},
            {"name": "git", "version": "2", "manager": "chocolatey"},
        ),
        (
            {"username": "Ann", "uid": "1001", "uuid": "S-1-5-21-7-1001"},
            {"name": "Ann", "uid": "S-1-5-21-7-1001"},
        ),
        ({"username": "nobody", "uid": "-2", "gid": ""}, {"name": "nobody"}),
        (
            {"name": "a", "version": "1", "release": "2", "epoch": "0", "install_time": "86400"},
            {"name": "a", "version": "1-2", "manager": "rpm", "installed_at": "1970-01-02T00:00:00Z"},
        ),
        ({"username": "root", "uid": 0}, {"name": "root", "uid": "0"}),
        (
            {
                "name": "w",
                "status": "RUNNING",
                "start_type": "AUTO_START",
                "path": "C:\\A B\\w.exe -p secret",
            },
            {"name": "w", "state": "running", "start_mode": "auto_start", "path": "C:\\A B\\w.exe"},
        ),
        ({"id": "ssh.service", "active_state": "failed"}, {"name": "ssh", "state": "failed"}),
        ({"version": "6.1.0-9", "path": "", "device": ""}, {"name": "Linux", "release": "6.1.0-9"}),
        (
            {"pid": "7", "path": "/bin/sh", "cmdline": "sh secret", "start_time": "-1"},
            {"pid": 7, "name": "sh", "path": "/bin/sh"},
        ),
    ],
)
def test_untidy_values_never_cost_the_row(convert, row, item):
    assert convert(snapshot("q", 0, [row]))[0]["items"] == [item]


def test_removed_dpkg_rows_do_not_count_and_half_upgraded_ones_do(convert):
    rows = [deb("a") | {"status": "install ok installed"}, deb("b") | {"status": "deinstall ok config-files"}]
    rows.append(deb("c") | {"status": "install ok half-configured"})
    assert outline(convert(snapshot("q", 0, rows))) == [("snapshot", "a", "c")]


def test_command_lines_come_only_on_request(convert):
    log = snapshot("q", 0, [{"pid": "7", "name": "sh", "cmdline": "sh secret"}])
    assert convert(log, command_lines=True)[0]["items"][0]["command_line"] == "sh secret"
    assert "command_line" not in convert(log)[0]["items"][0]


def test_interfaces_are_joined_with_their_addresses(convert):
    addresses = [("10.0.0.5", "255.255.255.0"), ("fe80::1%eth0", "ffff:ffff:ffff:ffff::"), ("junk", "")]
    convert(snapshot("a", 0, [{"interface": "eth0", "address": ip, "mask": mask} for ip, mask in addresses]))
    (record,) = convert(snapshot("d", 1, [{"interface": "eth0", "mac": "m", "mtu": "1500", "flags": "4163"}]))
    assert record["items"] == [
        {"name": "eth0", "addresses": ["10.0.0.5/24", "fe80::1/64"], "mac": "m", "state": "up", "mtu": 1500}
    ]


@pytest.mark.parametrize(
    "columns",
    [
        "name version",
        "name size used_by status address",
        "pid name port protocol",
        "pid path cmdline auid time",
        "address mac interface permanent",
        "name version author description path uid identifier",
    ],
)
def test_other_tables_are_not_taken_for_inventory(columns):
    assert tables.recognise(tuple(columns.split())) is None


def test_packages_of_an_unknown_manager_are_an_error_and_not_skipped(convert):
    vague = [{"name": "curl", "version": "1", "arch": "amd64"}]
    convert(snapshot("debs", 0, vague) + snapshot("pips", 1, [pip("x")]) + snapshot("debs", 2, vague))
    (error,) = convert.errors
    assert "line 1 is of debs" in error and "select status" in error
    assert not convert.report.skipped


def test_every_query_of_the_pack_is_recognised_as_its_table():
    aliases = {"chocolatey_packages": "python_packages"}
    aliases |= dict.fromkeys(["interface_details", "interface_addresses"], "interfaces")
    found = set()
    for query in json.loads(osquery.PACK.read_text())["queries"].values():
        columns, table = re.fullmatch(r"SELECT (.*) FROM (\w+);", query["query"]).groups()
        assert tables.recognise(tuple(columns.split(", "))).name == aliases.get(table, table)
        found.add(aliases.get(table, table))
    assert found == set(tables.TABLES)


def test_a_log_is_recognised_even_if_its_first_line_is_longer_than_the_head():
    assert osquery.recognises(events("q", 0, 0, [deb("a")])[0])
    assert osquery.recognises('{"snapshot":[{"name":"a"},{"na')
    assert not osquery.recognises('{"bomFormat":"CycloneDX","metadata":{"snapshot":"x"}}')


@pytest.mark.parametrize("rotation", ["rename", "truncate"])
def test_follow_reads_on_across_rotation(tmp_path, rotation):
    path = tmp_path / "results.log"
    path.write_text("one\ntw")
    lines = osquery.follow(path, poll_seconds=0)
    assert list(iter(lines.__next__, CAUGHT_UP)) == ["one\n"]
    with path.open("a") as file:
        file.write("o\n")
    if rotation == "rename":
        path.rename(tmp_path / "results.log.1")
    assert next(lines) == "two\n"
    path.write_text("a line longer than the old file\n")
    assert list(iter(lines.__next__, CAUGHT_UP)) == ["a line longer than the old file\n"]
    lines.close()


def test_a_live_log_gives_records_whenever_it_rests(convert):
    run = events("q", 1, 1, [deb("c")], [deb("b")])
    log = [*snapshot("q", 0, [deb("a"), deb("b")]), CAUGHT_UP, run[0], CAUGHT_UP, run[1], CAUGHT_UP]
    assert outline(convert(log)) == [
        ("snapshot", "a", "b"),
        ("snapshot", "a", "b", "c"),
        ("snapshot", "a", "c"),
    ]
    assert convert.current() == {"a", "c"}
