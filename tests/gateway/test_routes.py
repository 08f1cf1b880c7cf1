"""What an admitted agent may send, and what reaches the topics."""

import asyncio
import gzip
import time

import pytest

from stocktake.inventory import wire
from stocktake.inventory.protos import message_class
from stocktake.inventory.record import Host, Origin
from stocktake.registry.contract import MEDIA_TYPE
from stocktake.times import DAY, MINUTE
from tests.gateway.harness import ACKNOWLEDGED, JSON, PROTOBUF, RecordBatch, batch, scan
from tests.registry import making
from tests.support.records import package

either_encoding = pytest.mark.parametrize("media_type", [PROTOBUF, JSON])


def packages(count):
    return [{"name": f"p{number}"} for number in range(count)]


@either_encoding
async def test_the_stamp_replaces_a_false_identity_and_a_forged_reception(site, agent, media_type):
    forged = scan(
        origin={"tenant_id": "victim", "agent_id": "not even an id", "host": {"hostname": "kept"}},
        reception={"ingest_time": "2001-01-01T00:00:00Z", "gateway": "forged", "batch_id": "forged"},
    )
    bare = {name: value for name, value in scan().items() if name != "origin"}
    before = time.time_ns()

    answer = await agent.post(batch([forged, bare], media_type), f"{media_type}; charset=utf-8")

    assert answer.fields == {"accepted": True, "durable": True, "received": 2}
    assert answer.headers["Content-Type"] == media_type
    assert "Date" in answer.headers
    messages = await site.published()
    first, second = (wire.decode(message.value) for message in messages)
    assert first.origin == Origin(site.tenant, agent.id, Host("kept"))
    assert second.origin == Origin(site.tenant, agent.id)
    assert first.reception == second.reception
    assert (first.reception.gateway, first.reception.batch_id) == ("test-gateway", "batch-1")
    assert first.reception.ingest_time >= before
    for message in messages:
        assert message.key == agent.id.encode()
        assert dict(message.headers)["content-type"] == media_type.encode()
        assert b"forged" not in message.value and b"victim" not in message.value


@either_encoding
async def test_a_bad_batch_is_refused_by_its_first_failing_check(site, agent, media_type):
    bad = scan(record_id="short")
    for body, verdict in (
        (b"\x1a\x7fcut", (400, "malformed_payload")),
        (gzip.compress(batch([scan()], media_type)), (400, "malformed_payload")),
        (batch([scan()], media_type).replace(b"curl", b"cu\xffl"), (400, "malformed_payload")),
        (batch([], media_type, protocol_version=2), (422, "empty_batch")),
        (batch([bad] * 65, media_type, protocol_version=2), (422, "batch_too_large")),
        (batch([bad], media_type, protocol_version=0, batch_id=""), (426, "unsupported_protocol_version")),
        (batch([bad], media_type, batch_id="a b"), (422, "malformed_batch_id")),
        (batch([bad, *[scan(packages(10_000))] * 2], media_type), (422, "batch_too_large")),
    ):
        answer = await agent.post(body, media_type, **{"Content-Encoding": "gzip"})
        assert (answer.verdict, answer.fields["event_index"]) == ((*verdict, None), -1)
    assert (await agent.post(b"", "text/plain")).verdict == (415, "unsupported_media_type", None)
    assert await site.published() == []


@either_encoding
async def test_the_first_bad_record_is_named_and_refuses_its_batch(site, agent, media_type):
    now = time.time_ns()
    long_processes = [{"pid": pid, "name": "p", "command_line": "x" * 8192} for pid in range(520)]
    for bad, field in (
        (scan(record_id="short"), "record_id"),
        (scan(schema_version=2), "schema_version"),
        (scan(origin={"host": {"ip": "nowhere"}}), "origin.host.ip"),
        (scan([], mode="delta"), "items"),
        (scan(packages(10_001)), "items"),
        (scan([package("ok"), package("x" * 257)], at=now + DAY), "items[1].package.name"),
        (scan([package("old", installed_at="0001-01-01T00:00:00Z")]), "items[0].package.installed_at"),
        (scan(long_processes, kind="process"), "record"),
        (scan(at=now + 6 * MINUTE), "collected_at"),
        (scan(at=now - 366 * DAY), "collected_at"),
        (scan([], kind="process", at=now - 31 * DAY), "collected_at"),
    ):
        answer = await agent.post(batch([scan(), bad, scan(record_id="")], media_type), media_type)
        assert answer.verdict == (422, "invalid_record", None)
        assert (answer.fields["event_index"], answer.fields["field"]) == (1, field)
    assert await site.published() == []


async def test_batches_checked_together_get_their_own_answers(site, agent):
    bodies = [batch([scan()] * n + [scan([package("" if n % 2 else "ok")])]) for n in range(12)]

    answers = await asyncio.gather(*map(agent.post, bodies))

    assert [each.fields["received"] for each in answers[::2]] == [1, 3, 5, 7, 9, 11]
    assert [each.fields["event_index"] for each in answers[1::2]] == [1, 3, 5, 7, 9, 11]
    assert len(await site.published()) == 36


async def test_fields_of_a_newer_agent_reach_the_topic(site, agent):
    message = RecordBatch.FromString(batch([scan()]))
    message.records[0].MergeFromString(b"\xa2\x06\x05newer")

    assert (await agent.post(message.SerializeToString(), "application/protobuf")).verdict == ACKNOWLEDGED
    assert b"\xa2\x06\x05newer" in (await site.published())[0].value


async def test_the_descriptor_states_the_limits(agent):
    answer = await agent.request("GET", "/v1/descriptor")

    descriptor = message_class("seagull.platform.v1.Descriptor").FromString(answer.body)
    [stream] = descriptor.streams
    assert (descriptor.protocol_version, descriptor.max_body_bytes) == (1, 8 << 20)
    assert (stream.route, stream.max_record_bytes) == ("POST /v1/inventory", 4_194_019)
    assert (stream.max_age.seconds, stream.max_clock_skew.seconds) == (720 * 3600, 300)
    again = await agent.request("GET", "/v1/descriptor", headers={"If-None-Match": answer.headers["ETag"]})
    assert again.status == 304
    as_json = await agent.request("GET", "/v1/descriptor", headers={"Accept": JSON})
    assert as_json.fields["streams"][0]["max_items_per_batch"] == 20_000


async def test_a_bundle_needs_the_right_the_tenant_and_true_hashes(site):
    tenant = f"{site.tenant}-bundles"
    bundle = making.bundle([making.event(tenant, "a", region="ap-south")])
    sender = await site.enroll(tenant=tenant, may_send_bundles=True)

    for agent, body, verdict in (
        (await site.enroll(tenant=tenant), bundle, (403, "bundles_not_allowed", None)),
        (await site.enroll(may_send_bundles=True), bundle, (403, "bundle_of_other_tenant", None)),
        (sender, bundle.replace(b"ap-south", b"ap-north"), (422, "invalid_bundle", None)),
        (sender, b"[" * 100_000, (422, "invalid_bundle", None)),
    ):
        assert (await agent.post(body, MEDIA_TYPE, "/v1/bundles")).verdict == verdict
    assert await site.published() == []

    async with sender.client() as client:
        await client.send_bundle(bundle)
    assert [(each.key, each.value) for each in await site.published()] == [(sender.id.encode(), bundle)]


async def test_an_agent_cannot_retire_itself(site, agent):
    answer = await agent.post(batch([scan(collection={"collector": "stocktake.retire"})]))

    assert (answer.fields["code"], answer.fields["field"]) == ("invalid_record", "collection.collector")
    assert await site.published() == []
