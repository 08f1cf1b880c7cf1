"""How `convert` hands logs to the osquery converter, whose own rules are tested apart."""

import gzip
import json
import signal
import subprocess
import sys
import time

import pytest

from stocktake.sources import osquery
from stocktake.sources.osquery.runs import CAUGHT_UP
from tests.sources.converting import run
from tests.sources.test_osquery import deb, events

STARTED = int(time.time()) - 3600


def snapshot(host, *names, at=STARTED):
    columns = {"version": "1", "arch": "all", "source": "", "revision": "", "status": "install ok installed"}
    rows = [{"name": name, **columns} for name in names]
    line = {"snapshot": rows, "action": "snapshot", "name": "debs", "hostIdentifier": host, "unixTime": at}
    return json.dumps(line, ensure_ascii=False) + "\n"


def names(items):
    return sorted(item["name"] for item in items)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_first_line_longer_than_the_head_is_read_whole(tmp_path, encoding):
    many = [f"é{number:04}" for number in range(2000)]
    (tmp_path / "log").write_text(snapshot("a", *many) + snapshot("b", "z"), encoding)

    result = run(tmp_path / "log", "--home", tmp_path)

    assert (result.exit_code, result.agents) == (0, {"osquery-a", "osquery-b"})
    assert names(result.items()) == ["z", *many]


def test_a_log_cut_inside_a_character_keeps_its_other_lines(tmp_path):
    cut = snapshot("b", "é").encode().partition(b"\xa9")[0]
    (tmp_path / "log").write_bytes(snapshot("a", "curl").encode() + cut)

    result = run(tmp_path / "log", "--home", tmp_path)

    assert (result.exit_code, names(result.items())) == (1, ["curl"])
    assert "line 2 is cut short" in result.messages


def test_follow_prints_records_as_the_log_grows_and_sums_up_when_stopped(tmp_path):
    log = tmp_path / "log"
    log.write_text(snapshot("a", "curl"))
    command = [sys.executable, "-m", "stocktake", "convert", "--follow", "--home", tmp_path, log]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
    ) as process:
        try:
            first = json.loads(process.stdout.readline())
            log.rename(tmp_path / "log.1")
            log.write_text(snapshot("a", "wget", at=STARTED + 60))
            second = json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)
        _, messages = process.communicate()

    assert (names(first["items"]), names(second["items"])) == (["curl"], ["wget"])
    assert process.returncode == 0
    assert b"Converted: " in messages


def test_follow_refuses_standard_input():
    assert run("--follow", "-").exit_code == 2


def test_the_query_pack_can_be_printed():
    command = [sys.executable, "-m", "stocktake", "convert", "--osquery-pack"]

    assert b"deb_packages" in subprocess.run(command, capture_output=True, check=True).stdout


def test_rotated_logs_in_a_folder_are_read_oldest_first(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for age, (suffix, name) in enumerate([("", "live"), (".2", "newer"), (".10", "old")]):
        (logs / f"results.log{suffix}").write_text(snapshot("web-1", name, at=STARTED - age))
    records = run(logs, "--home", tmp_path).records
    assert [names(each["items"]) for each in records] == [["old"], ["newer"], ["live"]]


def test_an_odd_stamp_costs_at_most_its_own_line(tmp_path):
    huge = snapshot("a", "x").replace('"unixTime"', f'"epoch": {2**64}, "unixTime"')
    (tmp_path / "log").write_text(huge + snapshot("HOST", "curl").replace("HOST", "h\\ud800"))

    result = run(tmp_path / "log", "--home", tmp_path)

    assert (result.exit_code, names(result.items())) == (1, ["curl"])


def test_a_log_that_begins_inside_its_first_list_takes_the_rest_from_the_files_before_it(tmp_path):
    first = events("q", 0, 0, map(deb, "abcd"))
    later = events("q", 9, 1, [deb("e")])
    (tmp_path / "r.log.2.gz").write_bytes(gzip.compress((snapshot("other", "x") + first[0]).encode()))
    (tmp_path / "r.log.1").write_text("".join(first[1:3]))
    (log := tmp_path / "r.log").write_text("".join([first[3], *later]))

    result = run(log, "--home", tmp_path)

    assert (result.exit_code, result.agents) == (0, {"osquery-web"})
    assert (result.records[-1]["mode"], names(result.records[-1]["items"])) == ("snapshot", list("abcde"))
    followed = osquery.follow(log, poll_seconds=0)
    assert list(iter(followed.__next__, CAUGHT_UP)) == first + later
    followed.close()


def test_each_host_of_a_gathered_log_gets_the_rest_of_its_list(tmp_path):
    lists = [events("q", 0, 0, map(deb, "abcd"), host=host) for host in ("one", "two")]
    mixed = [line for pair in zip(*lists, strict=True) for line in pair]
    later = [line for host in ("one", "two") for line in events("q", 9, 1, [deb("e")], host=host)]
    (tmp_path / "r.log.1").write_text("".join(mixed[:4]))
    (log := tmp_path / "r.log").write_text(snapshot("other", "x") + "".join(mixed[4:] + later))

    records = run(log, "--home", tmp_path).records

    last = {each["origin"]["agent_id"]: (each["mode"], names(each["items"])) for each in records}
    assert last["osquery-one"] == last["osquery-two"] == ("snapshot", list("abcde"))


def test_a_damaged_rotation_is_named_where_a_list_may_have_begun_in_it(tmp_path):
    (tmp_path / "r.log.1.gz").write_bytes(gzip.compress(b"x" * 999)[:20])
    (log := tmp_path / "r.log").write_text("".join(events("q", 0, 0, [deb("a")])))

    result = run(log, "--home", tmp_path)

    assert (result.exit_code, result.records) == (1, []) and "r.log.1.gz" in result.messages
