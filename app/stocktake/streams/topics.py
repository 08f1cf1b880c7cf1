"""The topics declared in topics/: creating them, and checking that the broker's agree."""

import asyncio
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from stocktake.errors import SetupError
from stocktake.resources import TOPICS
from stocktake.streams.broker import admin_client

_MAX_REPLICAS = 3
_MAY_BE_GREATER = {"max.message.bytes", "retention.ms", "retention.bytes"}
_NOT_BINDING = {"compression.type"}
_UNLIMITED = "-1"


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    config: Mapping[str, str] = field(hash=False)

    @property
    def max_message_bytes(self) -> int:
        return int(self.config["max.message.bytes"])


def _declared(name: str) -> Topic:
    return Topic(name, **tomllib.loads((TOPICS / f"{name}.toml").read_text()))


INVENTORY = _declared("security.inventory.raw")
INVENTORY_QUARANTINE = _declared("security.inventory.quarantine")
BUNDLES = _declared("security.asset-sync.bundles")
BUNDLE_QUARANTINE = _declared("security.asset-sync.quarantine")
QUARANTINE_INDEX = _declared("security.quarantine.index")
AGENTS = _declared("security.agents")
ALL = (INVENTORY, INVENTORY_QUARANTINE, BUNDLES, BUNDLE_QUARANTINE, QUARANTINE_INDEX, AGENTS)
QUARANTINES = {INVENTORY: INVENTORY_QUARANTINE, BUNDLES: BUNDLE_QUARANTINE}


def used_by_worker(source: Topic) -> list[Topic]:
    return [source, QUARANTINES[source], QUARANTINE_INDEX]


async def create_topics(url: str, topics: Iterable[Topic] = ALL) -> list[str]:
    """Create the topics that are missing, and return their names. Existing ones are only checked."""
    topics = list(topics)
    async with admin_client(url) as admin:
        replicas = min(len((await admin.describe_cluster())["brokers"]), _MAX_REPLICAS)
        # Kafka acknowledges before it syncs unless told otherwise, and only replicas make that safe.
        durability = {"min.insync.replicas": "2"} if replicas == _MAX_REPLICAS else {"flush.messages": "1"}
        existing = set(await admin.list_topics())
        wanted = [
            NewTopic(topic.name, topic.partitions, replicas, topic_configs={**topic.config, **durability})
            for topic in topics
            if topic.name not in existing
        ]
        created = []
        for name, code, *detail in (await admin.create_topics(wanted)).topic_errors if wanted else ():
            if not code:
                created.append(name)
            elif errors.for_code(code) is not errors.TopicAlreadyExistsError:
                raise SetupError(f"cannot create the topic {name}: {errors.for_code(code).__name__} {detail}")
        for _ in range(100):  # A new topic takes a moment to reach the broker's metadata.
            if {topic.name for topic in topics} <= set(await admin.list_topics()):
                break
            await asyncio.sleep(0.1)
        await _check(admin, topics)
    return created


async def check_topics(url: str, topics: Iterable[Topic]) -> None:
    async with admin_client(url) as admin:
        await _check(admin, list(topics))


async def partitions_of(admin: Any, topic: Topic) -> list[int]:
    # Asking about a topic by name would create it on a broker that allows that.
    for found in await admin.describe_topics():
        if found["topic"] == topic.name:
            return sorted(partition["partition"] for partition in found["partitions"])
    raise _missing(topic)


async def _check(admin: Any, topics: list[Topic]) -> None:
    existing = set(await admin.list_topics())
    for topic in topics:
        if topic.name not in existing:
            raise _missing(topic)
        [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic.name)])
        code, _, _, _, entries = response.resources[0]
        if code:
            raise errors.for_code(code)(topic.name)
        actual = {name: value for name, value, *_ in entries}
        for name, wanted in topic.config.items():
            if name not in _NOT_BINDING and not _satisfies(name, actual[name], wanted):
                raise SetupError(f"the topic {topic.name} has {name}={actual[name]}; set it to {wanted}")


def _satisfies(name: str, actual: str, wanted: str) -> bool:
    if name not in _MAY_BE_GREATER or wanted == _UNLIMITED:
        return actual == wanted
    return actual == _UNLIMITED or int(actual) >= int(wanted)


def _missing(topic: Topic) -> SetupError:
    return SetupError(f"the topic {topic.name} does not exist; run `stocktake migrate`")
