"""The local stack through the commands, on real servers."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import NewTopic
from clickhouse_driver import Client, errors

from stocktake.local import clickhouse, describe
from stocktake.local.home import free_port
from stocktake.settings import SERVERS
from stocktake.streams.broker import admin_client, connection_options
from tests.support import wait_until
from tests.support.stack import Stack, serving

LARGE = 17 << 20


@pytest.fixture(scope="module")
def module_stack(tmp_path_factory):
    # Under a directory that only its owner can enter, and with a name that needs quoting.
    with Stack(tmp_path_factory.mktemp("private") / "my stäck's home") as stack:
        yield stack


@pytest.fixture
def local(module_stack):
    if any(process.state != "running" for process in describe(module_stack.home)):
        module_stack.run("up", "--detach", "--services-only")
    return module_stack


def in_postgres(url, statement):
    async def ask():
        connection = await asyncpg.connect(url)
        try:
            return await connection.fetchval(statement)
        finally:
            await connection.close()

    return asyncio.run(ask())


def write_everywhere(stack, message=b"kept"):
    name = f"kept_{uuid.uuid4().hex}"

    async def produce():
        login = connection_options(stack.broker)
        async with admin_client(stack.broker) as admin:
            await admin.create_topics([NewTopic(name, 1, 1, topic_configs={"max.message.bytes": "18000000"})])
        async with AIOKafkaProducer(max_request_size=2 * LARGE, acks="all", **login) as producer:
            await producer.send_and_wait(name, message)

    asyncio.run(produce())
    with Client.from_url(stack.clickhouse) as client:
        client.execute(f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY () AS SELECT 7 AS n")
    in_postgres(stack.postgres, f"CREATE TABLE {name} AS SELECT 7 AS n")
    return name


def assert_kept(stack, name, message=b"kept"):
    async def consume():
        login = connection_options(stack.broker)
        async with AIOKafkaConsumer(name, auto_offset_reset="earliest", **login) as consumer:
            return (await asyncio.wait_for(consumer.getone(), 120)).value

    assert asyncio.run(consume()) == message
    with Client.from_url(stack.clickhouse) as client:
        assert client.execute(f"SELECT n FROM {name}") == [(7,)]
    assert in_postgres(stack.postgres, f"SELECT n FROM {name}") == 7


def pids(stack):
    return {process.name: process.pid for process in describe(stack.home)}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_second_up_leaves_every_process_alone(local):
    before = pids(local)

    assert "already up" in local.run("up", "--services-only").stderr

    assert pids(local) == before


def test_env_prints_exports_that_a_shell_reads(local):
    exports = dict(shlex.split(line)[1].split("=", 1) for line in local.run("env").stdout.splitlines())

    assert exports.pop("STOCKTAKE_GATEWAY").startswith("https://127.0.0.1:")
    assert exports == {name: value for name, value in local.env.items() if name.startswith("STOCKTAKE_")}


def test_servers_refuse_strangers_and_keep_their_passwords_private(local):
    with pytest.raises(asyncpg.InvalidPasswordError):
        in_postgres(local.postgres.replace("@", "x@"), "SELECT 1")
    with pytest.raises(errors.ServerException, match="Too many simultaneous"):
        Client("127.0.0.1", urlsplit(local.clickhouse).port).execute("SELECT 1")

    visible = [" ".join(psutil.Process(pid).cmdline()) for pid in pids(local).values()]
    visible += [log.read_text() for log in (local.home / "logs").iterdir()]
    for server in SERVERS:
        assert urlsplit(local.settings.url(server)).password not in "".join(visible)
    assert (local.home / "urls.json").stat().st_mode & 0o777 == 0o600


def test_a_topic_that_asks_for_it_takes_a_17_mib_message(local):
    message = os.urandom(LARGE)

    assert_kept(local, write_everywhere(local, message), message)


def test_killed_servers_come_back_with_their_data(local):
    name, before = write_everywhere(local), pids(local)

    for server in SERVERS:
        os.kill(before[server], signal.SIGKILL)
    for server in SERVERS:
        local.wait_until_running(server, other_than=before[server])

    assert_kept(local, name)


def test_down_ends_the_orphans_of_a_killed_supervisor_and_up_moves_a_port_taken_since(local):
    name, before = write_everywhere(local), pids(local)
    broker, postgres = local.broker, local.postgres
    os.kill(before["supervisor"], signal.SIGKILL)

    local.run("down")
    assert all(map(is_gone, before.values()))
    with socket.create_server(("127.0.0.1", urlsplit(broker).port)):
        assert "taken the port of broker" in local.run("up", "--detach", "--services-only").stderr

    assert local.broker != broker
    assert local.postgres == postgres
    assert_kept(local, name)


def test_up_recovers_a_port_lost_while_the_stack_ran(local):
    old = local.clickhouse

    with local.stopped("clickhouse"), socket.create_server(("127.0.0.1", urlsplit(old).port)):
        local.run("up", "--detach", "--services-only")

    assert local.clickhouse != old
    assert Client.from_url(local.clickhouse).execute("SELECT 1") == [(1,)]


def test_after_a_reboot_the_heir_of_old_pids_is_not_signalled(local):
    name, before = write_everywhere(local), pids(local)
    for process in ("supervisor", *SERVERS):
        os.kill(before[process], signal.SIGKILL)
    wait_until(lambda: not any(pids(local).values()))
    heir = subprocess.Popen(["sleep", "600"])
    try:
        for file in (local.home / "run").glob("*.pid"):
            file.write_text(json.dumps(json.loads(file.read_text()) | {"pid": heir.pid}))
        lock = local.home / "postgres/data/postmaster.pid"
        lock.write_text(lock.read_text().replace(str(before["postgres"]), str(heir.pid), 1))

        assert "No stack is running" in local.run("down").stderr
        local.run("up", "--detach", "--services-only")

        assert heir.poll() is None
    finally:
        heir.kill()
        heir.wait()
    assert_kept(local, name)


def test_a_log_is_cut_back_and_its_last_part_kept(local):
    log = local.home / "logs/clickhouse.log"
    with log.open("ab") as file:
        file.write(b"." * (9 << 20))

    wait_until(lambda: log.stat().st_size < 1 << 20)

    assert Path(f"{log}.1").stat().st_size > 8 << 20


def test_up_adds_and_removes_workers_beside_running_servers(local):
    servers = pids(local)

    local.run("up", "--detach", "--workers", 2)
    with_two = pids(local)
    assert {process.state for process in describe(local.home)} == {"running"}
    assert with_two.keys() >= {"inventory-1", "inventory-2", "registry", "gateway", "web"}

    local.run("up", "--detach", "--workers", 1)
    wait_until(lambda: is_gone(with_two["inventory-2"]))
    assert servers.items() <= pids(local).items()
    assert local.pid("inventory-1") == with_two["inventory-1"]


def test_ctrl_c_stops_a_stack_started_in_the_foreground(local):
    local.run("down")
    foreground = local.spawn("up", "--services-only")
    wait_until(lambda: "Ctrl-C" in foreground.log.read_text(), 180)
    started = pids(local)

    foreground.send_signal(signal.SIGINT)

    assert foreground.wait(120) == 0
    assert all(map(is_gone, started.values()))


def test_data_of_another_major_version_is_refused(tmp_path):
    (tmp_path / "stack.json").write_text('{"versions": {"postgres": 17}}')

    done = Stack(tmp_path).run("up", "--detach", check=False)

    assert done.returncode == 3
    assert "postgres data" in done.stderr
    assert "version 17" in done.stderr


def test_a_home_that_never_had_a_stack(tmp_path):
    nothing = Stack(tmp_path / "none")

    assert "No stack is running" in nothing.run("down").stderr
    done = nothing.run("env", check=False)

    assert (done.returncode, done.stdout) == (3, "")
    assert "stocktake up" in done.stderr
    assert describe(nothing.home) == []
    assert not nothing.home.exists()


def test_one_more_clickhouse_takes_extra_settings_and_logs_its_errors(tmp_path):
    child = clickhouse.prepare(tmp_path, free_port(), "secret", "<macros><shard>2</shard></macros>")

    with serving(child, tmp_path), Client("127.0.0.1", child.port, "", "stocktake", "secret") as client:
        assert client.execute("SELECT getMacro('shard')") == [("2",)]
        with pytest.raises(errors.ServerException):
            client.execute("SELECT no_such_column")
        log = tmp_path / "logs/clickhouse.log"
        wait_until(lambda: "no_such_column" in log.read_text())

    assert "<Trace>" not in log.read_text()


def test_a_failed_migration_leaves_the_servers_running_and_says_so(local):
    in_postgres(local.postgres, "INSERT INTO asset_registry_migrations (name) VALUES ('999_later')")
    local.run("down")

    done = local.run("up", "--detach", check=False)

    states = {process.name: process.state for process in describe(local.home)}
    in_postgres(local.postgres, "DELETE FROM asset_registry_migrations WHERE name = '999_later'")
    assert done.returncode == 3
    assert "999_later" in done.stderr
    assert "The servers are still running" in done.stderr
    assert states == dict.fromkeys([*SERVERS, "supervisor"], "running")
