"""Records for tests, as JSON values, and ways to put them on the topic unchecked."""

import asyncio
import json
import time

from google.protobuf.json_format import ParseDict

from stocktake.inventory.protos import RECORD, message_class
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.streams.feeds import wait_until_level
from stocktake.streams.publisher import Outgoing, Publisher
from stocktake.streams.topics import INVENTORY
from stocktake.times import format_time


def package(name, version="1", **fields):
    return {"name": name, "version": version, "architecture": "amd64", "manager": "dpkg"} | fields


def record(tenant, agent, items, *, kind="package", mode="snapshot", at=None, **fields):
    """`at` is in nanoseconds, and by default now."""
    return {
        "record_id": "scan-0001",
        "schema_version": 1,
        "kind": kind,
        "mode": mode,
        "collected_at": format_time(time.time_ns() if at is None else at),
        "origin": {"tenant_id": tenant, "agent_id": agent},
        "collection": {"collector": "test"},
        "items": items,
    } | fields


def as_json(value):
    return json.dumps(value).encode()


def as_protobuf(value):
    """Encode with protobuf's own JSON reader, which shares no code with our decoders."""
    kind = value["kind"]
    items = [
        item | ({"state": f"STATE_{item['state'].upper()}"} if "state" in item else {})
        for item in value["items"]
    ]
    spelled = {"kind": f"KIND_{kind.upper()}", "mode": f"MODE_{value['mode'].upper()}"}
    spelled["items"] = [{kind: item} for item in items]
    return ParseDict(value | spelled, message_class(RECORD)()).SerializeToString()


def publish(stack, values, encode=as_json, topic=INVENTORY):
    """Publish records, or (key, bytes) pairs, in order. Return where each landed."""
    pairs = [
        each if isinstance(each, tuple) else (each["origin"]["agent_id"], encode(each)) for each in values
    ]

    async def run():
        async with Publisher(stack.broker) as publisher:
            messages = [Outgoing(key and key.encode(), value, {}) for key, value in pairs]
            return await publisher.publish(topic, messages, timeout=120)

    return asyncio.run(run())


def settle(stack):
    """Wait until ClickHouse holds all that was published."""
    asyncio.run(asyncio.wait_for(wait_until_level(stack.settings, "inventory"), 180))


def query(stack, sql, **parameters):
    with ClickHouse(stack.clickhouse) as store:
        return store.query(sql, parameters or None)
