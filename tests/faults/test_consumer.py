"""Faust's settings, and each thing that `RunConsumer` changes in Faust."""

import asyncio
import uuid

from faust.types import TP

from stocktake.streams.topics import INVENTORY
from stocktake.streams.worker import build_app


async def test_faust_takes_every_setting_and_no_stray_variable(tmp_path, monkeypatch):
    """Faust accepts a misspelt setting in silence."""
    monkeypatch.setenv("BROKER_URL", "kafka://127.0.0.1:2")
    monkeypatch.setenv("WEB_BIND", "127.0.0.2")
    wanted = {
        "id": "group",
        "key_serializer": "raw",
        "value_serializer": "raw",
        "topic_disable_leader": True,
        "topic_allow_declare": False,
        "table_standby_replicas": 0,
        "consumer_auto_offset_reset": "none",
        "consumer_max_fetch_size": 2 << 20,
        "consumer_metadata_max_age_ms": 10_000,
        "stream_buffer_maxsize": 1,
        "stream_wait_empty": False,
        "stream_recovery_delay": 0,
        "broker_max_poll_interval": 20 * 86_400,
        "broker_session_timeout": 10,
        "broker_heartbeat_interval": 1,
        "broker_commit_livelock_soft_timeout": 20 * 86_400,
        "stream_processing_timeout": 20 * 86_400,
        "web_enabled": False,
        "web_bind": "127.0.0.1",
        "debug": False,
    }

    conf = build_app("kafka://user:secret@127.0.0.1:1", "group", str(tmp_path), web_bind="127.0.0.1").conf

    assert {name: getattr(conf, name) for name in wanted} == wanted
    assert [str(url) for url in conf.broker] == ["kafka://127.0.0.1:1"]
    assert conf.broker_credentials.password == "secret"


async def test_polls_are_single_events_that_faust_never_commits_and_delivers_again_on_request(
    scene, tmp_path
):
    places = await asyncio.to_thread(scene.send, [scene.record("one", []) for _ in range(40)])
    partition, first = places[0]
    group = f"probe-{uuid.uuid4().hex}"
    app = build_app(scene.stack.broker, group, str(tmp_path))
    polls = asyncio.Queue()

    async def read_positions():
        return {}

    async def choose_starts(held, bounds):
        return {number: known.end for number, known in bounds.items()} | {partition: first}

    async def next_spans():
        return await asyncio.wait_for(polls.get(), 30)

    @app.agent(app.topic(INVENTORY.name))
    async def probe(stream):
        async for poll in stream:
            polls.put_nowait(poll.spans)

    consumer = app.consumer
    consumer.read_positions, consumer.choose_starts = read_positions, choose_starts
    await app.start()
    try:
        assert await next_spans() == {partition: (first, first + 40)}  # getmany
        assert consumer._kafka._fetcher._fetch_max_wait_ms < 100

        await asyncio.sleep(0.1)
        await consumer.commit()  # _new_offset
        assert await asyncio.to_thread(scene.admin, "list_consumer_group_offsets", group) == {}

        consumer._read_offset[TP(INVENTORY.name, partition)] = first + 99  # Faust drops what is below this.
        await consumer.perform_seek()
        assert await next_spans() == {partition: (first, first + 40)}
    finally:
        await app.stop()
