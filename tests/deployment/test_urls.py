import ssl

import pytest

from stocktake.errors import SettingsError
from stocktake.settings import SERVERS, Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.streams.broker import connection_options
from stocktake.urls import parse_url

AWKWARD = "p@ss/w:rd?#%41 é"


@pytest.fixture(autouse=True)
def no_files_named(monkeypatch):
    for server in SERVERS:
        monkeypatch.delenv(f"STOCKTAKE_{server.upper()}_FILE", raising=False)


@pytest.mark.parametrize(
    "url",
    [
        "kafka://a:9092,[::1]:9092,b.example",
        "clickhouses://me:p%40ss@a:9440,b:9440/fleet?ca_file=/etc/our%20ca.pem",
        "postgresql://me@a,b/fleet?sslmode=verify-full&target_session_attrs=read-write",
        "postgresql:///fleet?host=/run/postgresql",
    ],
)
def test_a_url_reaches_its_driver_unchanged(tmp_path, url):
    assert Settings(tmp_path, {"broker": url}).broker == url


@pytest.mark.parametrize("saved", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", "{}\n\n"])
def test_a_password_file_is_read_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "password").write_bytes(saved.format(AWKWARD).encode())

    url = Settings(tmp_path, {"broker": f"kafka://me@a:1?password_file={path}"}).broker

    assert connection_options(url)["sasl_plain_password"] == AWKWARD


@pytest.mark.parametrize(
    "saved", [b"", b"two\nlines", "hunter2".encode("utf-16"), "hunter2".encode("utf-16-le")]
)
def test_a_password_file_that_is_not_one_line_of_text_is_refused(tmp_path, saved):
    (path := tmp_path / "password").write_bytes(saved)
    with pytest.raises(SettingsError, match="password_file of the broker"):
        connection_options(f"kafka://me@a:1?password_file={path}")


def test_a_whole_url_can_come_from_a_file_unless_one_is_given(tmp_path, monkeypatch):
    (path := tmp_path / "url").write_text("kafka://me:hunter2@filed:1\n")
    monkeypatch.setenv("STOCKTAKE_BROKER_FILE", str(path))

    assert Settings(tmp_path).broker == "kafka://me:hunter2@filed:1"
    assert Settings(tmp_path, {"broker": "kafka://given:1"}).broker == "kafka://given:1"
    assert "hunter2" not in repr(Settings(tmp_path)) + repr(parse_url(path.read_text(), "broker"))


@pytest.mark.parametrize(("scheme", "use"), [("kafka", connection_options), ("clickhouse", ClickHouse)])
@pytest.mark.parametrize(
    "rest",
    [
        "me:hunter2/x@a:1",
        "me:123/hunter2@a:1",
        "me:123?hunter2@a:1",
        "me:hunter2#x@a:1",
        "me:hunter2",
        "me:hunter2@a:99999",
        "me:hunter2@[::1:1",
        "me:hunter2@a:1?password_file=hunter2",
        "me@a:1?password_file=hunter2",
        "me:hunter2@a:1?ca_file=ca.pem",  # Without TLS, this would send the password in the clear.
        "me:hunter2@a:1?verify=false",
    ],
)
def test_a_bad_url_is_refused_without_repeating_it(scheme, use, rest):
    with pytest.raises(SettingsError) as refusal:
        use(f"{scheme}://{rest}")
    assert "hunter2" not in str(refusal.value)


def test_tls_checks_the_server_by_default():
    context = connection_options("kafkas://a:1")["ssl_context"]
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
