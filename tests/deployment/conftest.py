"""The three servers with TLS on, under an authority made for the test."""

import asyncio
import os
import shutil
import ssl
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from stocktake.local import clickhouse, kafka, postgres
from stocktake.local.downloads import Downloads
from stocktake.local.home import HOST, USER, free_port
from stocktake.local.processes import Launch
from tests.support.stack import serving

PASSWORD = "correct-horse"
_PEM = serialization.Encoding.PEM


def _issue(folder, name, issuer=None):
    """Write NAME.crt, NAME.key and both as NAME.pem. With no issuer it is an authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer_name, signer = issuer or (subject, key)
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = (
        x509.CertificateBuilder(
            signer_name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.BasicConstraints(not issuer, None), critical=True)
        .add_extension(x509.KeyUsage(True, False, False, False, False, not issuer, False, False, False), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), critical=False)
    )
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for suffix, data in {"crt": certificate, "key": private, "pem": private + certificate}.items():
        (folder / f"{name}.{suffix}").write_bytes(data)
    return subject, key


def _broker(home, keys, ports):
    listeners = f"CLIENT://{HOST}:{ports.admin},LOGIN://{HOST}:{ports.login},MUTUAL://{HOST}:{ports.mutual}"
    plain = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
    scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    config = {
        "listeners": f"{listeners},CONTROLLER://{HOST}:{ports.controller}",
        "listener.security.protocol.map": "CLIENT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT,"
        "LOGIN:SASL_SSL,MUTUAL:SSL",
        "listener.name.login.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.login.plain.sasl.jaas.config": plain,
        "listener.name.login.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.login.scram-sha-512.sasl.jaas.config": scram,
        "listener.name.mutual.ssl.client.auth": "required",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keys / "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": keys / "ca.crt",
    }
    downloads, folder = Downloads(print), home / "broker"
    (folder / "data").mkdir(parents=True)  # So that it is left to us to format, with SCRAM users.
    child = kafka.prepare(
        folder, downloads.java(), downloads.kafka(), ports.admin, ports.controller, PASSWORD, config
    )
    users = [f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
    tool = [
        "kafka.tools.StorageTool",
        "format",
        "--cluster-id=tls-test",
        "--config=server.properties",
        *users,
    ]
    Launch([*child.launch.argv[:-2], *tool], str(folder)).run("format Kafka's storage")
    return child


def _clickhouse(home, keys, ports):
    return clickhouse.prepare(home / "clickhouse", ports.clickhouse_plain, PASSWORD)


@contextmanager
def _tls_in_front(keys, port, plain_port):
    """The embedded ClickHouse cannot listen with TLS, so this ends it on its behalf."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(keys / "server.pem")

    async def pipe(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection(HOST, plain_port)
        await asyncio.gather(pipe(reader, requests), pipe(answers, writer))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        server, loop = runner.run(asyncio.start_server(relay, HOST, port, ssl=context)), runner.get_loop()
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()


def _postgres(home, keys, ports):
    child = postgres.prepare(
        home / "postgres", Downloads(print).postgres(), ports.postgres, PASSWORD, {"ssl": "on"}
    )
    data = home / "postgres/data"
    (data / "pg_hba.conf").write_text(f"hostssl all all {HOST}/32 scram-sha-256\n")
    for name in ("server.crt", "server.key"):
        shutil.copy(keys / name, data)
        os.chown(data / name, data.stat().st_uid, data.stat().st_gid)
        (data / name).chmod(0o600)
    return child


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    home, keys = tmp_path_factory.mktemp("secured"), tmp_path_factory.mktemp("keys")
    authority = _issue(keys, "ca")
    for name in ("server", "client"):
        _issue(keys, name, authority)
    _issue(keys, "stranger")
    (keys / "password").write_text(f"{PASSWORD}\n")
    taken = {}
    for name in ("admin", "controller", "login", "mutual", "clickhouse", "clickhouse_plain", "postgres"):
        taken[name] = free_port(taken.values())
    ports = SimpleNamespace(**taken)
    with ExitStack() as servers:
        for prepare in (_broker, _clickhouse, _postgres):
            servers.enter_context(serving(prepare(home, keys, ports), home))
        servers.enter_context(_tls_in_front(keys, ports.clickhouse, ports.clickhouse_plain))
        yield SimpleNamespace(keys=keys, ports=ports, password=PASSWORD)
