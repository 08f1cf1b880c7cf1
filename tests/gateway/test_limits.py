"""Slow senders, huge bodies and a stopped broker."""

import asyncio

import pytest

from stocktake.gateway.protocol import MAX_BODY_BYTES
from tests.gateway.harness import ACKNOWLEDGED, JSON, PROTOBUF, Site, batch, scan, until

AT_CAPACITY = (503, "gateway_at_capacity", "1")
TOO_LARGE = (413, "batch_body_too_large", None)

pytestmark = pytest.mark.filterwarnings("ignore:Sending a large body")


async def test_a_body_over_the_limit_is_refused_whether_or_not_its_length_is_stated(site, agent):
    async def chunks():
        for _ in range(9):
            yield bytes(1 << 20)

    assert (await agent.post(bytes(MAX_BODY_BYTES + 1))).verdict == TOO_LARGE
    assert (await agent.post(chunks())).verdict == TOO_LARGE
    stream, _ = await agent.begin(1 << 40)
    assert b" 413 " in await stream.readline()
    assert site.gateway.capacity.load.size == 0
    assert await site.published() == []


@pytest.mark.parametrize(
    ("body", "media_type", "verdict"),
    [
        (b"\x1a\x80\x80\x80\x03" + b"\x4a\x00" * (3 << 20), PROTOBUF, (413, "batch_too_large", None)),
        (b'{"records":[{"items":[0' + b",0" * (3 << 20) + b"]}]}", JSON, (413, "batch_too_large", None)),
        (b"\x1a\x00" * 100_000, PROTOBUF, (422, "batch_too_large", None)),
        (b"\x7b" * 100_000 + b"\x7c" * 100_000, PROTOBUF, (400, "malformed_payload", None)),
        (
            b'{"records":[{"items":' + b"[" * 100_000 + b"]" * 100_000 + b"}]}",
            JSON,
            (400, "malformed_payload", None),
        ),
    ],
    ids=["tiny items", "tiny JSON items", "tiny records", "nested groups", "nested JSON"],
)
async def test_a_body_that_is_costly_to_decode_is_refused(site, agent, body, media_type, verdict):
    assert (await agent.post(body, media_type)).verdict == verdict
    assert (await agent.post()).verdict == ACKNOWLEDGED
    assert len(await site.published()) == 1


async def test_a_batch_waits_if_its_decoded_size_is_not_free_now(site, agent):
    capacity = site.gateway.capacity
    with capacity.hold("another", capacity.max_bytes - 20_000):
        assert (await agent.post(batch([scan([{"name": "p"}] * 1000)]))).verdict == AT_CAPACITY
        assert (await agent.post(bytes(30_000))).verdict == AT_CAPACITY
        assert (await agent.post()).verdict == ACKNOWLEDGED


async def test_a_request_queues_until_there_is_room(site, agent):
    capacity = site.gateway.capacity
    capacity.patience_seconds = 300
    with capacity.hold("another", capacity.max_bytes):
        posting = asyncio.create_task(agent.post())
        await until(lambda: capacity._queue)
    assert (await posting).verdict == ACKNOWLEDGED


async def test_one_agent_cannot_take_every_place_and_all_together_are_bounded(site, agent):
    capacity = site.gateway.capacity
    capacity.max_requests = 8
    for _ in range(2):
        await agent.begin(100)
    await until(lambda: capacity.load.requests == 2)
    other = await site.enroll()

    assert (await agent.post()).verdict == AT_CAPACITY
    assert (await other.post()).verdict == ACKNOWLEDGED

    for _ in range(6):
        await (await site.enroll()).begin(100)
    await until(lambda: capacity.load.requests == 8)
    assert (await other.post()).verdict == AT_CAPACITY


async def test_slow_senders_hold_only_what_they_have_sent(site, agent):
    capacity = site.gateway.capacity
    for slow in [await site.enroll() for _ in range(4)] * 4:
        await slow.begin(MAX_BODY_BYTES, b"0123456789")
    await until(lambda: (capacity.load.requests, capacity.load.size) == (16, 160))

    assert (await agent.post()).verdict == ACKNOWLEDGED


async def test_a_body_that_never_ends_is_given_up(site, agent):
    site.gateway.capacity.read_seconds = 0.2
    stream, _ = await agent.begin(100, b"0123456789")

    assert b" 400 " in await stream.readuntil(b"unreadable_body")
    assert site.gateway.capacity.load.requests == 0


async def test_nothing_is_acknowledged_or_piles_up_while_the_broker_is_stopped(
    own_stack, tmp_path, tenant, caplog
):
    async with Site(own_stack.broker, tmp_path, tenant).running() as site:
        agent = await site.enroll()
        assert (await agent.post()).verdict == ACKNOWLEDGED
        site.gateway.publish_seconds = 0.5
        outage = own_stack.stopped("broker")

        await asyncio.to_thread(outage.__enter__)
        site.gateway.roster.confirm(float("inf"))  # However long the broker took to stop.
        body = batch([scan([{"name": f"p{number}", "vendor": "v" * 200} for number in range(2000)])])
        answers = await asyncio.gather(*(agent.post(body) for _ in range(20)))
        assert {answer.verdict for answer in answers} == {(503, "backbone_unavailable", "5")}
        assert site.gateway.capacity.load.size == 0
        assert (await agent.request("GET", "/v1/descriptor")).status == 200
        await until(lambda: "cannot follow the roster" in caplog.text)
        await asyncio.to_thread(outage.__exit__, None, None, None)

        site.gateway.publish_seconds = 120
        assert (await agent.post()).verdict == ACKNOWLEDGED
        assert len(await site.published()) < 10  # The producer queued only its own few batches.
        await site.revoke(agent)
        assert (await agent.post()).verdict == (403, "agent_not_admitted", None)
