import socket

import psutil
import pytest

from stocktake.local.home import DATABASE, HOST, USER
from tests.rebuild.support import current, history, rebuild
from tests.support.records import publish, settle
from tests.support.reference import current_packages
from tests.support.stack import Stack


@pytest.fixture
def down():
    """The address of a server that refuses connections."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield f"{HOST}:{held.getsockname()[1]}"


def urls(secured, *, password=None, ca="ca", before="", mechanism="PLAIN"):
    keys, ports = secured.keys, secured.ports
    login = f"{USER}:{password}@{before}{HOST}" if password else f"{USER}@{before}{HOST}"
    filed = "" if password else f"&password_file={keys}/password"
    trusted = f"{keys}/{ca}.crt{filed}"
    return {
        "broker": f"kafkas://{login}:{ports.login}?mechanism={mechanism}&ca_file={trusted}",
        "clickhouse": f"clickhouses://{login}:{ports.clickhouse}/{DATABASE}?ca_file={trusted}",
        "postgres": f"postgresql://{login}:{ports.postgres}/{DATABASE}?sslmode=verify-full&sslrootcert={trusted}",
    }


def mutual(secured, name):
    keys = secured.keys
    certificate = f"&cert_file={keys}/{name}.crt&key_file={keys}/{name}.key" if name else ""
    return f"kafkas://{HOST}:{secured.ports.mutual}?ca_file={keys}/ca.crt{certificate}"


def migrate_one(home, server, url):
    return Stack(home).run("migrate", f"--{server}", url, check=False)


@pytest.mark.parametrize("way", ["SCRAM-SHA-512", "certificate"])
def test_everything_works_over_tls_with_the_first_hosts_down(secured, tmp_path, down, way):
    named = urls(secured, before=f"{down},", mechanism=way)
    if way == "certificate":
        named["broker"] = mutual(secured, "client")
    with Stack(tmp_path, named) as site:
        worker = site.worker("inventory")
        publish(site, records := history([way.lower()]))
        settle(site)
        shown = " ".join(psutil.Process(worker.pid).cmdline()) + site.run("status", check=False).stdout
        site.end_spawned()
        rebuild(site)

        assert current(site.clickhouse) >= current_packages(records)
        assert secured.password not in shown + worker.log.read_text()


@pytest.mark.parametrize("mechanism", ["PLAIN", "scram-sha-256"])
def test_the_other_ways_to_log_in_to_the_broker(secured, tmp_path, mechanism):
    done = migrate_one(tmp_path, "broker", urls(secured, mechanism=mechanism)["broker"])
    assert (done.returncode, done.stderr) == (0, "Up to date: broker.\n")


@pytest.mark.parametrize(
    ("server", "mechanism"),
    [("broker", "PLAIN"), ("broker", "SCRAM-SHA-512"), ("clickhouse", ""), ("postgres", "")],
)
def test_a_wrong_password_is_named_but_not_shown(secured, tmp_path, server, mechanism):
    done = migrate_one(tmp_path, server, urls(secured, password="hunter2", mechanism=mechanism)[server])

    assert done.returncode == 3
    assert "password" in done.stderr and "hunter2" not in done.stderr and done.stderr.count("\n") == 1


def test_a_worker_with_a_wrong_password_stops(secured, tmp_path):
    done = Stack(tmp_path, urls(secured, password="hunter2")).run(
        "worker", "inventory", check=False, timeout=60
    )

    assert done.returncode == 3
    assert "wrong user name or password" in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize("server", ["broker", "clickhouse", "postgres"])
def test_a_server_under_another_authority_is_refused(secured, tmp_path, server):
    done = migrate_one(tmp_path, server, urls(secured, ca="stranger")[server])
    assert done.returncode == 3 and "certificate" in done.stderr and "Traceback" not in done.stderr


def test_a_broker_that_wants_a_client_certificate_is_not_reached_without(secured, tmp_path):
    done = migrate_one(tmp_path, "broker", mutual(secured, None))
    assert done.returncode == 3 and done.stderr.startswith("error: cannot reach the broker")
