"""Who gets in: certificates, the roster and the rate limit."""

import asyncio
import ssl
import time
from dataclasses import replace

import aiohttp
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from stocktake.errors import InputError, SetupError
from stocktake.gateway.authority import load_authority
from stocktake.gateway.certificates import Identity, key_pem, new_key, pem, subject
from stocktake.gateway.files import write_files
from stocktake.gateway.gate import RateLimiter, admit
from stocktake.gateway.protocol import RejectedError
from stocktake.gateway.tls import TlsFiles, issue_gateway_certificate, server_context
from stocktake.streams.roster import Admission, Roster, encode
from stocktake.times import HOUR, MINUTE, to_datetime
from tests.gateway.harness import ACKNOWLEDGED, Agent, batch, new_authority, scan


async def test_only_a_valid_client_certificate_from_the_ca_passes_the_handshake(site, agent, tmp_path):
    anonymous, old_tls, server = site.issue(), site.issue(), site.issue()
    anonymous.tls = ssl.create_default_context(cafile=site.files.ca)
    old_tls.tls.maximum_version = ssl.TLSVersion.TLSv1_2
    server.tls.load_cert_chain(site.files.certificate)
    expired = await site.enroll(lifetime=-HOUR)
    foreign = await site.enroll(authority=new_authority(tmp_path / "other"))

    for stranger in (anonymous, old_tls, server, expired, foreign):
        with pytest.raises(aiohttp.ClientConnectionError):
            await stranger.post()

    assert await site.published() == []
    assert (await agent.post()).verdict == ACKNOWLEDGED


async def test_an_agent_cannot_pose_as_the_gateway(site, agent):
    impostor = site.issue("localhost").credentials
    tls = server_context(TlsFiles(impostor / "agent.crt", impostor / "agent.key", site.files.ca))
    async with await asyncio.start_server(lambda *_: None, "127.0.0.1", 0, ssl=tls) as server:
        site.url = f"https://localhost:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(SetupError, match="cannot trust"):
            async with agent.client() as client:
                await client.send_bundle(b"{}")


async def test_each_refusal_of_the_gate_comes_before_the_body_is_looked_at(site, agent):
    key = new_key()
    certificate = site.authority.certify_agent("not an id", key.public_key())
    write_files(site.home / "odd", {"agent.key": key_pem(key), "agent.crt": pem(certificate)})
    disabled = site.issue()
    await site.admit(replace(disabled.entry, state="disabled"))

    for sender, verdict in (
        (Agent(site, agent.entry, site.home / "odd"), (403, "unauthenticated_agent", None)),
        (site.issue(), (403, "agent_not_registered", None)),
        (disabled, (403, "agent_not_admitted", None)),
        (site.issue(agent.id, previous=agent.entry), (503, "roster_behind", "5")),
    ):
        for route in ("/v1/inventory", "/v1/bundles"):
            answer = await sender.post(b"junk", "text/plain", route)
            assert (answer.verdict, answer.fields["event_index"]) == (verdict, -1)
        assert (await sender.request("GET", "/v1/descriptor")).verdict == verdict
        assert (await sender.post()).verdict == verdict
    assert await site.published() == []


async def test_a_roster_that_cannot_be_confirmed_admits_nobody(site, agent):
    site.following.cancel()
    await asyncio.wait([site.following])
    site.gateway.roster.confirm(time.monotonic() - 31)

    assert (await agent.post()).verdict == (503, "roster_stale", "5")
    assert await site.published() == []


async def test_a_replaced_certificate_passes_for_a_minute(site, agent):
    renewed = await site.enroll(agent.id)

    answer = await agent.post()
    assert (answer.verdict, answer.headers["Connection"]) == (ACKNOWLEDGED, "close")

    entry = renewed.entry
    await site.admit(replace(entry, revision=entry.revision + 1, replaced_at=entry.replaced_at - MINUTE))
    assert (await agent.post()).verdict == (403, "agent_certificate_replaced", None)
    assert (await renewed.post()).verdict == ACKNOWLEDGED


@pytest.mark.parametrize("change", ["revoked", {"tenant": "other"}, {"may_send_bundles": True}])
async def test_enrolling_again_gives_the_old_certificate_nothing_new(site, agent, change):
    if change == "revoked":
        await site.revoke(agent)
    renewed = await site.enroll(agent.id, **({} if change == "revoked" else change))

    assert (await agent.post()).verdict == (403, "agent_certificate_replaced", None)
    assert (await renewed.post()).verdict == ACKNOWLEDGED


async def test_revoking_reaches_an_open_connection_and_a_body_on_its_way(site, agent):
    assert (await agent.post()).verdict == ACKNOWLEDGED
    body = batch([scan()])
    stream, writer = await agent.begin(len(body), body[:5])

    await site.revoke(agent)
    writer.write(body[5:])

    assert b"agent_not_admitted" in await stream.read()
    assert (await agent.post()).verdict == (403, "agent_not_admitted", None)
    assert len(await site.published()) == 1


async def test_an_entry_without_a_fingerprint_takes_any_certificate_of_that_name(site):
    agent = site.issue()
    await site.admit(Admission(agent.id, site.tenant, "pending", 1))

    assert (await agent.post()).verdict == ACKNOWLEDGED


async def test_the_rate_limit_is_for_each_agent(site, agent):
    site.gateway.limiter = RateLimiter(per_second=0.001, burst=2)

    verdicts = [(await agent.post()).verdict for _ in range(3)]

    assert verdicts == [ACKNOWLEDGED, ACKNOWLEDGED, (429, "rate_limited", "1")]
    assert len(await site.published()) == 2
    assert (await (await site.enroll()).post()).verdict == ACKNOWLEDGED


async def test_changed_certificate_files_are_read_and_broken_ones_are_not(site, agent, tmp_path):
    site.files.ca.write_text("half written")
    assert (await agent.post(Connection="close")).verdict == ACKNOWLEDGED

    site.authority = new_authority(tmp_path / "next")
    site.files.ca.write_bytes(pem(*site.authority.certificates))
    issue_gateway_certificate(site.authority, [], tmp_path / "next").replace(site.files.certificate)

    assert (await (await site.enroll()).post()).verdict == ACKNOWLEDGED
    with pytest.raises(aiohttp.ClientConnectionError):
        await Agent(site, agent.entry, agent.credentials).post()


def test_a_certificate_that_expires_on_an_open_connection_is_refused():
    with pytest.raises(RejectedError, match="expired"):
        admit(Identity("a", "f", 0, 10), Roster(), now=11)


ACTIVE = Admission("a", "acme", "active", 5, fingerprint="f")


@pytest.mark.parametrize(
    ("value", "state"),
    [
        (encode(ACTIVE), "active"),
        (encode(replace(ACTIVE, revision=4, state="revoked")), "active"),
        (encode(replace(ACTIVE, revision=6, state="revoked")), "revoked"),
        (encode(replace(ACTIVE, state="revoked")), "blocked"),
        (encode(replace(ACTIVE, tenant_id="other")), "blocked"),
        (encode(replace(ACTIVE, fingerprint="g")), "blocked"),
        (encode(replace(ACTIVE, revision=6, agent_id="b")), "blocked"),
        (encode(replace(ACTIVE, revision=6, tenant_id="no good")), "blocked"),
        (b"\xff", "blocked"),
        (None, "blocked"),
    ],
)
def test_what_is_in_doubt_blocks_an_agent_until_a_later_revision(value, state):
    roster = Roster()
    for each in (encode(ACTIVE), value, encode(ACTIVE)):
        roster.apply(b"a", each)
    assert roster.entries["a"].state == state

    roster.apply(b"a", encode(replace(ACTIVE, revision=7)))
    assert roster.entries["a"].may_send


def test_an_unreadable_entry_with_no_key_stops_the_gateway():
    with pytest.raises(SetupError, match="no key"):
        Roster().apply(None, b"\xff")


@pytest.mark.parametrize("is_ca", [True, False, None], ids=["flag set", "flag clear", "no constraints"])
def test_only_a_certificate_with_the_ca_flag_can_be_the_authority(tmp_path, is_ca):
    key, name, now = new_key(), subject("Our own CA"), time.time_ns()
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, to_datetime(now), to_datetime(now + HOUR)
    )
    if is_ca is not None:
        builder = builder.add_extension(x509.BasicConstraints(is_ca, None), critical=True)
    certificate = builder.sign(key, hashes.SHA256())
    write_files(tmp_path, {"ca.crt": pem(certificate), "ca.key": key_pem(key)})

    if is_ca:
        assert load_authority(tmp_path / "ca.crt", tmp_path / "ca.key").certificates == [certificate]
    else:
        with pytest.raises(InputError, match=r"ca\.crt: is not a certificate authority's"):
            load_authority(tmp_path / "ca.crt", tmp_path / "ca.key")
