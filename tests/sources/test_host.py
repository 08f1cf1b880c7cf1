import json
import os
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import pytest

from stocktake.errors import InputError
from stocktake.inventory.kinds import KINDS
from stocktake.sources import host
from stocktake.sources.host import services
from stocktake.sources.host.reading import Reading
from stocktake.sources.host.root import Root

STATUS = "var/lib/dpkg/status"
RPMDB = "var/lib/rpm/rpmdb.sqlite"
APK = "lib/apk/db/installed"
MUSL = "C:Q1\nP:musl-utils\nV:1.2-r3\nA:x86_64\nI:4096\no:musl\n\n"


def write(root, path, content):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def link(root, path, target):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).symlink_to(target)


def stanza(name, status="install ok installed", more=""):
    return f"Package: {name}\nStatus: {status}\nVersion: 1:2.0-3\n{more}\n"


def rpm_header(name, version, epoch=0):
    entries = [(1000, name), (1001, version), (1002, "4.el9"), (1003, epoch), (1044, "a-b-1-4.el9.src.rpm")]
    index = values = b""
    for tag, value in entries:
        is_number = isinstance(value, int)
        index += struct.pack(">IIII", tag, 4 if is_number else 6, len(values), 1)
        values += struct.pack(">I", value) if is_number else value.encode() + b"\0"
    return struct.pack(">II", len(entries), len(values)) + index + values


def open_rpmdb(root, *blobs):
    """While it stays open, its rows are only in the write-ahead log."""
    write(root, RPMDB, b"")
    database = sqlite3.connect(root / RPMDB, isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("CREATE TABLE Packages (hnum INTEGER PRIMARY KEY, blob BLOB)")
    database.executemany("INSERT INTO Packages (blob) VALUES (?)", [(blob,) for blob in blobs])
    return closing(database)


def scan(root, kind="package"):
    (found,) = host.collect(root=root, agent="image", kinds=[kind])
    items = [item for record in found.records for item in json.loads(record.items)]
    return [record.mode for record in found.records], items, found.problems


def names(items):
    return [item["name"] for item in items]


def run_collect(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "stocktake", "collect", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_this_machine_is_collected_without_secrets_or_heavy_imports():
    with subprocess.Popen([sys.executable, "-c", "input()", "hunter2"], stdin=subprocess.PIPE) as child:
        plain, asked = run_collect("--agent", "me"), run_collect("--kind", "process", "--command-lines")
        child.communicate(b"\n")
    records = {record["kind"]: record for record in map(json.loads, plain.stdout.splitlines())}
    assert records.keys() >= KINDS.keys() - {"service", "package"}  # A machine may have none of these.
    assert child.pid in [item.get("pid") for item in records["process"]["items"]]
    assert "hunter2" not in plain.stdout
    assert "hunter2" in asked.stdout
    imported = {line.rpartition("|")[2].strip() for line in plain.stderr.splitlines()}
    assert "psutil" in imported
    assert not imported & {"pyarrow", "faust", "asyncpg", "clickhouse_driver", "aiokafka"}


def test_all_managers_share_one_snapshot_and_rpm_is_read_with_its_log(tmp_path):
    write(tmp_path, STATUS, stanza("curl", more="Source: c (1.0)\nInstalled-Size: 2\n"))
    write(tmp_path, APK, MUSL)
    with open_rpmdb(tmp_path, rpm_header("k", "1"), rpm_header("k", "2", 3), rpm_header("gpg-pubkey", "f")):
        before = {path: path.read_bytes() for path in (tmp_path / RPMDB).parent.iterdir()}
        modes, items, problems = scan(tmp_path)
        assert before == {path: path.read_bytes() for path in (tmp_path / RPMDB).parent.iterdir()}
    assert (modes, problems) == (["snapshot"], [])
    assert [(item["manager"], item["name"], item["version"], item["source"]) for item in items] == [
        ("dpkg", "curl", "1:2.0-3", "c (1.0)"),
        ("rpm", "k", "1-4.el9", "a-b"),
        ("rpm", "k", "3:2-4.el9", "a-b"),
        ("apk", "musl-utils", "1.2-r3", "musl"),
    ]
    assert items[0]["size_bytes"] == 2048


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_held_packages_count_removed_ones_do_not_and_a_bad_byte_costs_nothing(tmp_path, line_end):
    text = stanza("held", "hold ok installed", "Maintainer: J\xf6rg\nDescription: x\n Package: no\n \n y\n")
    text += stanza("gone", "deinstall ok config-files") + stanza("waiting", "install ok triggers-pending")
    write(tmp_path, STATUS, text.encode("latin-1").replace(b"\n", line_end))
    modes, items, _ = scan(tmp_path)
    assert (modes, names(items)) == (["snapshot"], ["held", "waiting"])


@pytest.mark.parametrize("state", ["half-installed", "unpacked", "half-configured"])
def test_a_package_whose_upgrade_stopped_halfway_is_still_there(tmp_path, state):
    write(
        tmp_path,
        STATUS,
        stanza("openssl", f"install ok {state}") + stanza("begun", "install ok half-installed"),
    )
    write(tmp_path, "var/lib/dpkg/info/openssl.list", "/usr/bin/openssl\n")
    modes, items, _ = scan(tmp_path)
    assert (modes, names(items)) == (["snapshot"], ["openssl"])


def test_pacman_portage_snaps_and_flatpaks_join_the_snapshot(tmp_path):
    write(tmp_path, "var/lib/pacman/local/ALPM_DB_VERSION", "9\n")
    write(tmp_path, "var/lib/pacman/local/xz-1:5.6-1/desc", "%NAME%\nxz\n\n%VERSION%\n1:5.6-1\n\n%DESC%\n\n")
    for entry in ("font-75dpi-1.0.3_p2-r1", "-MERGING-next-2"):
        write(tmp_path, f"var/db/pkg/media-fonts/{entry}/SLOT", "0\n")
    write(tmp_path, "snap/README", "")
    write(tmp_path, "snap/firefox/7/meta/snap.yaml", "name: firefox\nversion: '133.0'\n")
    link(tmp_path, "snap/firefox/current", "7")
    link(tmp_path, "snap/unmounted/current", "3")
    app = "var/lib/flatpak/app/org.gimp.GIMP"
    releases = '<?xml version="1.0"?><releases><release date="x" version="3.0"/><release version="2.10"/>'
    write(tmp_path, f"{app}/x86_64/stable/ab/files/share/metainfo/org.gimp.GIMP.metainfo.xml", releases)
    link(tmp_path, f"{app}/x86_64/stable/active", "ab")
    link(tmp_path, f"{app}/current", "x86_64/stable")
    modes, items, problems = scan(tmp_path)
    assert (modes, problems) == (["snapshot"], [])
    assert [(item["manager"], item["name"], item.get("version")) for item in items] == [
        ("alpm", "xz", "1:5.6-1"),
        ("portage", "media-fonts/font-75dpi", "1.0.3_p2-r1"),
        ("snap", "firefox", "133.0"),
        ("snap", "unmounted", None),
        ("flatpak", "org.gimp.GIMP", "3.0"),
    ]


def test_a_process_list_that_hides_other_users_is_no_snapshot(monkeypatch):
    monkeypatch.setattr("psutil.pids", lambda: [os.getpid()])
    modes, items, (problem,) = scan(None, "process")
    assert (modes, len(items), "hidden" in problem) == (["delta"], 1, True)


def test_distroless_files_and_unmerged_updates_are_read(tmp_path):
    write(tmp_path, f"{STATUS}.d/tzdata", "Package: tzdata\nVersion: 1\n")
    write(tmp_path, f"{STATUS}.d/tzdata.md5sums", "00  usr/share\n")
    write(tmp_path, STATUS, stanza("a") + stanza("b"))
    write(tmp_path, "var/lib/dpkg/updates/0000", stanza("a", "purge ok not-installed"))
    assert names(scan(tmp_path)[1]) == ["tzdata", "b"]


@pytest.mark.parametrize(
    "path", [STATUS, RPMDB, "var/lib/rpm/Packages", "var/lib/pacman/local/a-1-1/desc", "usr/lib/opkg/status"]
)
def test_an_unreadable_manager_turns_the_rest_into_a_delta(tmp_path, path):
    write(tmp_path, APK, MUSL)
    write(tmp_path, path, b"\x01junk" * 1000)
    modes, items, (problem,) = scan(tmp_path)
    assert (modes, names(items)) == (["delta"], ["musl-utils"])
    assert f"/{path}" in problem


def test_a_damaged_entry_costs_only_itself(tmp_path):
    write(tmp_path, STATUS, stanza("a") + "junk\n\n" + stanza("b"))
    with open_rpmdb(tmp_path, rpm_header("cut", "1")[:-5], rpm_header("c", "1")):
        modes, items, problems = scan(tmp_path)
    assert (modes, names(items), len(problems)) == (["delta"], ["a", "b", "c"], 2)


def test_nothing_found_is_no_snapshot(tmp_path):
    write(tmp_path, STATUS, "")
    done = run_collect("--root", str(tmp_path), "--agent", "image")
    assert (done.returncode, done.stdout) == (1, "")
    assert "found nothing to collect" in done.stderr


@pytest.mark.parametrize("climbs", [False, True])
def test_links_resolve_inside_the_root(tmp_path, climbs):
    root, outside = tmp_path / "root", tmp_path / "dpkg"
    write(outside, "status", stanza("outside"))
    link(root, "var/lib/dpkg", "../" * 30 + str(outside)[1:] if climbs else outside)
    assert scan(root)[1] == []
    write(root, f"{str(outside)[1:]}/status", stanza("inside"))
    assert names(scan(root)[1]) == ["inside"]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("status")])
def test_a_fifo_or_a_loop_is_a_problem_not_a_hang(tmp_path, make):
    (tmp_path / STATUS).parent.mkdir(parents=True)
    make(tmp_path / STATUS)
    modes, _, (problem,) = scan(tmp_path)
    assert modes == []
    assert problem.startswith(f"cannot read /{STATUS}: ")


def test_a_root_takes_nothing_from_the_reading_machine(tmp_path):
    write(tmp_path, "usr/lib/os-release", b'NAME="Caf\xe9 OS"\nHOME="oops\nID=cafe\nVERSION_ID=\'1.0\'\n')
    link(tmp_path, "etc/os-release", "/usr/lib/os-release")
    with pytest.raises(InputError, match="--agent"):
        host.collect(root=tmp_path)
    write(tmp_path, "etc/hostname", "# a comment\nimage-7\n")
    (record,) = [record for found in host.collect(root=tmp_path) for record in found.records]
    assert record.origin.agent_id == record.origin.host.hostname == "image-7"
    assert record.origin.host.ip == record.origin.host.architecture == ""
    assert json.loads(record.items) == [
        {"name": "Caf\ufffd OS", "version": "1.0", "platform": "cafe", "family": "cafe"}
    ]
    assert scan(tmp_path, "process")[:2] == ([], [])


def test_users_come_with_their_groups(tmp_path):
    write(tmp_path, "etc/passwd", "root:x:0:0::/root:/bin/sh\n# no\n+@nis::::::\ntoor:x:0:9\n")
    write(tmp_path, "etc/group", "root:x:0:\nwheel:x:10:toor,root\n")
    assert scan(tmp_path, "user")[1] == [
        {
            "name": "root",
            "uid": "0",
            "gid": "0",
            "home": "/root",
            "shell": "/bin/sh",
            "groups": ["root", "wheel"],
        },
        {"name": "toor", "uid": "0", "gid": "9", "groups": ["wheel"]},
    ]


@pytest.fixture
def units(tmp_path):
    for name in ("ssh", "cron", "nfs", "getty@"):
        write(tmp_path, f"usr/lib/systemd/system/{name}.service", f"[Unit]\nDescription={name}\n[Install]\n")
    link(tmp_path, "etc/systemd/system/sshd.service", "/usr/lib/systemd/system/ssh.service")
    link(tmp_path, "etc/systemd/system/nfs.service", "/dev/null")
    link(
        tmp_path,
        "etc/systemd/system/a.target.wants/getty@1.service",
        "/usr/lib/systemd/system/getty@.service",
    )
    return tmp_path


def test_services_on_disk_have_a_start_mode_and_no_state(units):
    items = scan(units, "service")[1]
    modes = {item["name"]: item["start_mode"] for item in items}
    assert modes == {"cron": "disabled", "getty@1": "enabled", "nfs": "masked", "ssh": "enabled"}
    assert not any("state" in item for item in items)


def test_a_running_systemd_adds_states(units, monkeypatch):
    (units / "run/systemd/system").mkdir(parents=True)
    listing = "ssh.service loaded active running A shell\nx.service not-found inactive dead x.service\n"
    monkeypatch.setattr(services, "run_program", lambda *_: listing + "y.service loaded failed failed Y\n")
    reading = Reading(KINDS["service"])
    services.read_services(Root(units, is_live=True), reading)
    states = {item["name"]: item["state"] for item in reading.items}
    assert states == {
        "cron": "stopped",
        "getty@1": "stopped",
        "nfs": "stopped",
        "ssh": "running",
        "y": "failed",
    }
