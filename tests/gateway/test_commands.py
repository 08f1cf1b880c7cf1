"""The gateway and its agents as a user runs them."""

import json
import signal
import socket
import stat
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stocktake.gateway.authority import authority_files
from tests.gateway.harness import PROTOBUF, batch, client_tls, running_gateway, scan
from tests.support import wait_until
from tests.support.records import package, record, settle


@pytest.fixture(scope="module")
def gateway(stack):
    with running_gateway(stack) as process:
        yield process


@pytest.fixture
def through(stack, gateway, tenant, tmp_path):
    """The options that send as a new agent, named like its tenant."""
    stack.run("agent", "enroll", tenant, "--tenant", tenant, "--output", tmp_path / "credentials")
    return "--gateway", gateway.url, "--credentials", tmp_path / "credentials"


def test_two_commands_put_a_host_in_the_inventory_until_it_is_revoked(workers, gateway, tenant, through):
    run = ("agent", "run", "--once", "--kind", "user", *through)
    done = workers.run(*run, env={"PYTHONPROFILEIMPORTTIME": 1})

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "aiohttp" in imported
    assert not imported & {"faust", "aiokafka", "asyncpg", "clickhouse_driver", "pyarrow"}
    settle(workers)
    assert [each["agent_id"] for each in workers.json("assets", "--tenant", tenant)] == [tenant]
    assert "stocktake_gateway_items_total 0" not in gateway.page("metrics")
    assert stat.S_IMODE((through[-1] / "agent.key").stat().st_mode) == 0o600
    assert stat.S_IMODE((workers.home / "ca/ca.key").stat().st_mode) == 0o600

    workers.run("agent", "revoke", tenant)
    assert [each["state"] for each in workers.json("agent", "list", "--tenant", tenant)] == ["revoked"]
    refused = workers.run(*run, "--kind", "kernel", check=False)
    assert (refused.returncode, "revoked" in refused.stderr) == (3, True)


def test_send_stores_under_the_true_tenant_and_refuses_another_agents_record(workers, tenant, through):
    lines = [record("victim", tenant, [package("mine")]), record(tenant, "other", [package("theirs")])]

    done = workers.run("send", "-", *through, input="\n".join(map(json.dumps, lines)), check=False)

    assert (done.returncode, "agent_id" in done.stderr) == (1, True)
    settle(workers)
    assert [each["agent_id"] for each in workers.json("find", "mine", "--tenant", tenant)] == [tenant]
    assert [each["agent_id"] for each in workers.json("assets", "--tenant", tenant)] == [tenant]


def test_a_running_agent_keeps_collecting_and_stops_cleanly(stack, through):
    agent = stack.spawn("agent", "run", "--interval", "1s", "--kind", "process", *through)
    wait_until(lambda: agent.log.read_text().count('"sent"') > 1)

    agent.send_signal(signal.SIGTERM)
    assert agent.wait(60) == 0


def test_a_key_can_stay_on_its_host_under_the_operators_own_ca(stack, tenant, tmp_path):
    certificate, key = authority_files(tmp_path / "theirs", None, None)
    own_ca, host = ("--ca-cert", certificate, "--ca-key", key), tmp_path / "host"
    stack.run("agent", "request", "claims-another-name", "--output", host)
    private = (host / "agent.key").read_bytes()
    stack.run("agent", "enroll", tenant, "--csr", host / "agent.csr", "--output", host, *own_ca)
    assert (host / "agent.key").read_bytes() == private

    tls = client_tls(host)
    body = batch([scan()])
    head = f"Host: x\r\nContent-Type: application/protobuf\r\nContent-Length: {len(body)}"
    with running_gateway(stack, "--name", "gateway.example", *own_ca) as gateway:
        plain = socket.create_connection(("127.0.0.1", gateway.port))
        with tls.wrap_socket(plain, server_hostname="gateway.example") as connection:
            connection.sendall(f"POST /v1/inventory HTTP/1.1\r\n{head}\r\n\r\n".encode() + body[:5])
            wait_until(lambda: "requests_in_flight 1" in gateway.page("metrics"))
            gateway.send_signal(signal.SIGTERM)
            connection.sendall(body[5:])
            assert b" 200 " in connection.recv(100)  # A request that was begun is finished.
        gateway.wait(60)


def test_hostile_bodies_leave_memory_bounded(stack, gateway, through):
    tls = client_tls(through[-1])
    process = psutil.Process(gateway.pid)
    before = process.memory_info().rss
    groups = batch([scan([{"name": "u", "groups": [""] * 1_000_000}], kind="user")])
    items = b"\x1a\x80\x80\x80\x01" + b"\x4a\x00" * (1 << 20)

    def post(body):
        request = urllib.request.Request(f"{gateway.url}/v1/inventory", body, {"Content-Type": PROTOBUF})
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request, context=tls)
        return refusal.value.code

    with ThreadPoolExecutor(4) as pool:
        statuses = set(pool.map(post, [b"\x1a\x00" * (4 << 20), bytes(8 << 20), groups, items] * 25))

    assert statuses <= {400, 422, 426, 503}
    assert process.memory_info().rss - before < 300 << 20  # 500 MiB was sent.
    stack.run("agent", "run", "--once", "--kind", "kernel", *through)


def test_mistakes_are_named_and_change_nothing(stack, tenant, through, tmp_path):
    (junk := tmp_path / "junk").write_text("junk")
    credentials, new = through[-1], ("--output", tmp_path / "new")
    for arguments, code, message in (
        (("agent", "enroll", "no good", *new), 1, "agent id must"),
        (("agent", "enroll", "a", "--tenant", "no good", *new), 1, "tenant must"),
        (("agent", "enroll", "a", "--output", credentials), 1, "holds the credentials of"),
        (("agent", "enroll", "a", "--csr", junk, *new), 1, "junk: is not a certificate signing request"),
        (("agent", "enroll", "a", "--ca-cert", junk, *new), 2, "both"),
        (("agent", "revoke", tenant, "nobody-at-all"), 1, "not enrolled: nobody-at-all"),
        (("agent", "run", "--credentials", credentials, "--gateway", "http://127.0.0.1"), 2, "https://"),
        (("agent", "run", "--credentials", tmp_path, "--gateway", through[1]), 1, "agent.crt"),
        (("gateway", "--listen", through[1].removeprefix("https://")), 3, "cannot listen"),
    ):
        done = stack.run(*arguments, check=False)
        assert (done.returncode, message in done.stderr) == (code, True), done.stderr
    assert [each["state"] for each in stack.json("agent", "list", "--tenant", tenant)] == ["active"]
    assert not (tmp_path / "new").exists()
