"""The two feeds, each a topic with its workers and its store, as seen from outside a worker."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from stocktake.settings import Settings
from stocktake.stores.clickhouse import reads, schema
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.streams import progress
from stocktake.streams.progress import Extent, Member
from stocktake.streams.quarantine import Gap, read_entries, read_quarantine
from stocktake.streams.sink import Positions
from stocktake.streams.topics import BUNDLES, INVENTORY, Topic

TOPICS = {"inventory": INVENTORY, "registry": BUNDLES}
_STORES = {"inventory": "clickhouse", "registry": "postgres"}
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class FeedStatus:
    name: str
    topic: Topic
    group: str
    members: list[Member]
    extents: dict[int, Extent]
    held: Positions
    quarantined: Counter[str]  # By reason.
    gaps: list[Gap] = field(default_factory=list)  # Those that its workers have passed.

    @property
    def lag(self) -> int:
        return progress.lag(self.held, self.extents)

    @property
    def overtaken(self) -> int:
        return progress.overtaken(self.held, self.extents, self.gaps)


def feeds_of(settings: Settings) -> list[str]:
    """Those whose store is named, so that a site may run only one."""
    return [name for name, store in _STORES.items() if store in settings.named] or list(_STORES)


async def feed_status(settings: Settings, name: str) -> FeedStatus:
    topic = TOPICS[name]
    group, held = await _store_state(settings, name)
    members, extents, (refused, gaps) = await asyncio.gather(
        progress.members(settings.broker, group),
        progress.extents(settings.broker, topic),
        read_quarantine(settings.broker, topic),
    )
    reasons = Counter(entry.reason for entry in refused)
    return FeedStatus(
        name, topic, group, members, extents, held, reasons, [g for g in gaps if g.group == group]
    )


async def count_quarantined(settings: Settings, name: str) -> int:
    """What the broker can tell without the store."""
    return len(await read_entries(settings.broker, TOPICS[name]))


async def wait_until_level(
    settings: Settings, name: str, on_lag: Callable[[int], None] = lambda lag: None
) -> None:
    """Return once the store holds all that the topic held when this was called."""
    extents = await progress.extents(settings.broker, TOPICS[name])
    pause = _POLL_SECONDS
    while lag := progress.lag((await _store_state(settings, name))[1], extents):
        on_lag(lag)
        await asyncio.sleep(pause := min(pause * 1.2, 0.5))


async def _store_state(settings: Settings, name: str) -> tuple[str, Positions]:
    if name == "inventory":
        return await asyncio.to_thread(_inventory_state, settings.clickhouse)
    from stocktake.streams.registry_sink import RegistrySink

    sink = RegistrySink(settings.postgres)
    return await sink.open(), await sink.positions()


def _inventory_state(url: str) -> tuple[str, Positions]:
    with ClickHouse(url) as store:
        held = reads.positions(store, schema.generation(store, schema.READ))
        return schema.generation(store, schema.WRITTEN).group, held
