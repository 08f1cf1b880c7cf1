"""send, show, assets, retire and demo, as a user runs them."""

import csv
import gzip
import io
import json
import subprocess
import sys
import time

import pytest

from stocktake.times import DAY, HOUR
from tests.support.records import package, record, settle


def lines(*records):
    return "".join(f"{json.dumps(each)}\n" for each in records)


def names(stack, tenant, agent, *options):
    return [row["name"] for row in stack.json("show", agent, "--tenant", tenant, *options)]


def agents(stack, tenant, *options):
    settle(stack)
    return [row["agent_id"] for row in stack.json("assets", "--tenant", tenant, *options)]


def test_files_as_people_save_them_give_the_same_items(workers, tenant, tmp_path):
    saved = {
        "marked": lambda value: (
            b"\xef\xbb\xbf\r\n" + json.dumps(value, ensure_ascii=False).encode() + b"\r\n\r\n"
        ),
        "indented": lambda value: json.dumps(value, indent=4).encode(),
        "array": lambda value: json.dumps([value], indent=1).replace("\n", "\r\n").encode(),
        "powershell": lambda value: json.dumps(value, ensure_ascii=False).encode("utf-16"),
        "zipped": lambda value: gzip.compress(json.dumps(value).encode()),
    }
    for name, save in saved.items():
        (tmp_path / name).write_bytes(save(record(tenant, name, [package("café")])))
    assert "Sent 5 records" in workers.run("send", *tmp_path.iterdir()).stderr
    assert agents(workers, tenant) == sorted(saved)
    assert {row["name"] for row in workers.json("find", "*", "--tenant", tenant)} == {"café"}


def test_a_gzipped_pipe_is_read_like_a_file(workers, tenant):
    piped = gzip.compress(lines(*(record(tenant, agent, [package("a")]) for agent in "ab")).encode())
    assert "Sent 2 records" in workers.run("send", "-", input=piped).stderr
    assert agents(workers, tenant) == ["a", "b"]


def test_bad_records_are_named_by_file_line_and_field_and_the_rest_are_sent(workers, tenant, tmp_path):
    now = time.time_ns()
    file = tmp_path / "scans.jsonl"
    text = lines(
        record(tenant, "first", [package("a")]),
        record(tenant, "bad-item", [package("a"), package("")]),
        record(tenant, "future", [], at=now + HOUR),
        record(tenant, "expired", [], at=now - 366 * DAY),
        record(tenant, "latin", [package("LATIN")]),
        record(tenant, "huge", [{"name": str(n), "path": "p" * 4000} for n in range(1100)], kind="service"),
    )
    file.write_bytes(
        f'{text}{{"cut\n{lines(record(tenant, "last", []))}'.encode().replace(b"LATIN", b"caf\xe9")
    )
    done = workers.run("send", file, check=False)
    assert done.returncode == 1
    for expected in (
        "2: items[1].package.name",
        "3: collected_at",
        "4: collected_at",
        "5: holds",
        "6: record",
        "7: is not",
    ):
        assert f"{file}:{expected}" in done.stderr
    assert agents(workers, tenant) == ["first", "last"]


@pytest.mark.parametrize("spoil", [lambda text: text.replace('"b"', '""'), lambda text: text[:-20] + "\n"])
def test_a_scan_in_parts_is_dropped_whole(workers, tenant, spoil):
    at = time.time_ns()
    workers.run(
        "send", "-", input=lines(record(tenant, "a", [package(name) for name in "abc"], at=at - HOUR))
    )
    part, last = (
        record(tenant, "a", [package("b")], mode="delta", at=at),
        record(tenant, "a", [package("c")], at=at),
    )
    done = workers.run("send", "-", input=spoil(lines(part)) + lines(last), check=False)
    assert "standard input:2: is part of the same scan as standard input:1" in done.stderr
    settle(workers)
    assert names(workers, tenant, "a") == ["a", "b", "c"]
    workers.run("send", "-", input=lines(part, last))
    settle(workers)
    assert names(workers, tenant, "a") == ["b", "c"]


def test_agent_and_tenant_only_fill_in(workers, tenant):
    values = lines(record(tenant, "own", []), record("", "", []) | {"origin": {}})
    workers.run("send", "-", "--agent", "given", "--tenant", f"{tenant}-given", input=values)
    assert (agents(workers, tenant), agents(workers, f"{tenant}-given")) == (["own"], ["given"])


def test_a_retired_asset_is_left_out_until_it_reports_again(workers, tenant):
    ahead = time.time_ns() + 60 * 10**9
    workers.run("send", "-", input=lines(record(tenant, "a", [package("curl")], at=ahead)))
    settle(workers)
    workers.run("retire", "a", "--tenant", tenant)
    assert (agents(workers, tenant), agents(workers, tenant, "--retired")) == ([], ["a"])
    assert (names(workers, tenant, "a"), names(workers, tenant, "a", "--retired")) == ([], ["curl"])
    workers.run("send", "-", input=lines(record(tenant, "a", [package("vim")], at=ahead + 2)))
    assert agents(workers, tenant) == ["a"]


def test_a_hosts_text_drives_no_terminal_and_is_no_formula(workers, tenant):
    hostile = ["\x1b]0;title\x07\x9b2J", "=cmd|'/c calc'!A1", "[bold]\u202eexe"]
    workers.run("send", "-", input=lines(record(tenant, "a", [package(name) for name in hostile])))
    settle(workers)
    assert names(workers, tenant, "a") == hostile
    shown = {
        form: workers.run("show", "a", "--tenant", tenant, "--format", form).stdout
        for form in ("table", "csv", "json")
    }
    assert not set("".join(shown.values())) & set("\x1b\x07\x9b\u202e")
    assert [row["name"] for row in csv.DictReader(io.StringIO(shown["csv"]))][1] == f"'{hostile[1]}"


@pytest.mark.parametrize(
    "command", [["send", "-"], ["assets"], ["show", "a"], ["quarantine", "list"], ["status"]]
)
def test_with_no_stack_commands_say_how_to_start_it(stack, tmp_path, command):
    unnamed = dict.fromkeys(["STOCKTAKE_BROKER", "STOCKTAKE_CLICKHOUSE", "STOCKTAKE_POSTGRES"])
    done = stack.run(*command, "--home", tmp_path, env=unnamed, check=False)
    assert done.returncode == 3
    assert "stocktake up" in done.stderr
    assert "Traceback" not in done.stderr


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stocktake", "--help"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "quarantine" in done.stdout
    assert not loaded & {
        "asyncio",
        "faust",
        "aiokafka",
        "pyarrow",
        "numpy",
        "rich",
        "msgspec",
        "clickhouse_driver",
    }


def test_a_retirement_is_no_full_scan_once_the_asset_reports_again(workers, tenant):
    workers.run("send", "-", input=lines(record(tenant, "a", [package("curl")])))
    settle(workers)
    workers.run("retire", "a", "--tenant", tenant)
    workers.run("send", "-", input=lines(record(tenant, "a", [package("vim")], mode="delta")))
    settle(workers)
    for when in ([], ["--at", "now"]):
        shown = workers.json("show", "a", "--tenant", tenant, *when)
        assert [(row["name"], row["scanned_at"]) for row in shown] == [("vim", None)]


def test_an_argument_that_is_not_utf8_is_a_usage_error(stack):
    done = stack.run("collect", "--kind", "kernel", "--tenant", "caf\udce9", check=False)
    assert (done.returncode, "not UTF-8" in done.stderr) == (2, True)
