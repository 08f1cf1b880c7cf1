import http.client
import socket
import ssl
from contextlib import closing
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from stocktake.gateway.certificates import key_pem, pem
from stocktake.local.home import HOST, free_port
from stocktake.web.server import VIEWS
from tests.support import wait_until
from tests.web.visiting import Site


def sign_in(site, token, destination="/"):
    return site.get(f"/sign-in?token={token}&next={destination}")


def cookie_of(response):
    return {"Cookie": response.getheader("Set-Cookie").partition(";")[0]}


@pytest.mark.parametrize("token", [None, "stk_wrong"])
def test_every_view_needs_a_token_on_loopback_too(site, token):
    paths = [path.format(agent="a") for view in VIEWS for path in (view.path, view.api_path)]

    assert {site.get(path, token).status for path in paths} == {401}
    assert site.get("/healthz").status == site.get("/readyz").status == 200


def test_a_link_swaps_the_token_for_a_cookie_that_signing_out_ends(site, tenant):
    token = site.token(tenant)

    response = sign_in(site, token, "/assets")

    assert (response.status, response.getheader("Location")) == (303, "/assets")
    cookie = response.getheader("Set-Cookie")
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie and token[4:] not in cookie
    assert site.get("/assets", headers=cookie_of(response)).status == 200
    from_elsewhere = cookie_of(response) | {"Sec-Fetch-Site": "cross-site"}
    assert site.get("/sign-out", headers=from_elsewhere, method="POST").status == 403
    assert site.get("/sign-out", headers=cookie_of(response), method="POST").status == 303
    assert site.get("/assets", headers=cookie_of(response)).status == 401


def test_signing_in_leads_only_to_this_site(site, tenant):
    token = site.token(tenant)

    for elsewhere in ("//example.com", "/%5Cexample.com", "https://example.com", "/%09/example.com"):
        assert sign_in(site, token, elsewhere).getheader("Location") == "/"


def test_revoking_stops_the_token_and_its_sessions_at_once(site, tenant):
    token = site.token(tenant, name=tenant)
    cookie = cookie_of(sign_in(site, token))
    [listed] = [row for row in site.stack.json("token", "list") if row["name"] == tenant]
    assert listed["tenants"] == [tenant] and token[4:] not in str(listed)

    site.stack.run("token", "revoke", listed["token_id"])

    assert site.get("/", token).status == site.get("/", headers=cookie).status == 401
    assert sign_in(site, token).status == 401


def test_a_token_expires(site, tenant):
    token = site.stack.run("token", "create", "--tenant", tenant, "--expires", "1s").stdout.strip()

    assert wait_until(lambda: site.get("/api/v1/assets", token).status == 401)


def test_tokens_never_reach_the_log(site, tenant):
    token = site.token(tenant)
    sign_in(site, token)
    for broken in (f"GET /sign-in?token={token} \x01 HTTP/1.1", f"GET / HTTP/1.1\r\nAuthorization : {token}"):
        with socket.create_connection((HOST, site.port)) as connection:
            connection.sendall(f"{broken}\r\n\r\n".encode())
            assert b" 400 " in connection.recv(100)

    log = site.process.log.read_text()
    assert "serving" in log and token[4:20] not in log


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["token", "create", "x"], 2, "--all-tenants"),
        (["token", "revoke", "nothing"], 1, "no token has that id"),
        (["web", "--listen", "0.0.0.0:0"], 2, "in the clear"),
        (["web", "--listen", f"{HOST}:0", "--cert", __file__], 1, "must be a PEM certificate"),
    ],
)
def test_unsafe_or_unusable_arguments_are_refused(stack, arguments, code, message):
    done = stack.run(*arguments, check=False, timeout=60)

    assert done.returncode == code and message in done.stderr


def test_over_tls_the_cookie_is_secure(site, tenant, tmp_path):
    certificate = own_certificate(tmp_path)
    secure = Site(site.stack, "--cert", certificate, ready_page=None)
    context = ssl.create_default_context(cafile=certificate)

    with closing(http.client.HTTPSConnection(HOST, secure.port, context=context)) as connection:
        connection.request("GET", f"/sign-in?token={site.token(tenant)}")
        assert "Secure" in connection.getresponse().getheader("Set-Cookie")
    secure.process.terminate()
    assert secure.process.wait(60) == 0


@pytest.mark.parametrize(
    ("variable", "url", "service"),
    [
        ("STOCKTAKE_CLICKHOUSE", "clickhouse://u:hunter2@{}/d", "ClickHouse"),
        ("STOCKTAKE_POSTGRES", "postgresql://u:hunter2@{}/d", "Postgres"),
    ],
)
def test_a_store_that_is_down_gives_a_clear_503(site, tenant, variable, url, service):
    token = site.token(tenant)
    cut_off = Site(site.stack, env={variable: url.format(f"{HOST}:{free_port()}")}, ready_page="/healthz")

    for path in ("/", "/api/v1/assets"):
        response = cut_off.get(path, token)
        assert response.status == 503 and f"cannot reach {service}" in response.text
    assert cut_off.get("/readyz").status == 503
    assert "hunter2" not in cut_off.process.log.read_text()
    cut_off.process.terminate()


def own_certificate(directory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))])
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    (directory / "web.pem").write_bytes(pem(certificate) + key_pem(key))
    return directory / "web.pem"
