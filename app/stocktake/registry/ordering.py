"""Put several bundles in chain order, and tie them to a hash that was carried separately."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stocktake.registry.contract import Envelope
from stocktake.registry.plan import first_events


@dataclass(frozen=True)
class Links:
    """The hashes, of bundles and events alike, that a bundle holds and that it follows."""

    bundle_hash: str
    previous_bundle_hash: str | None
    holds: list[str]
    follows: set[str]


def links_of(envelope: Envelope) -> Links:
    parents = [first.previous_event_hash for first in first_events(envelope.events).values()]
    return Links(
        envelope.bundle_hash,
        envelope.previous_bundle_hash,
        [envelope.bundle_hash, *(event.event_hash for event in envelope.events)],
        set(filter(None, [envelope.previous_bundle_hash, *parents])),
    )


def chain_order(bundles: Sequence[Links]) -> list[int]:
    """Return indexes such that what a bundle follows comes earlier, if any bundle has it.

    Otherwise the given order is kept. It also breaks a cycle, which overlapping bundles can form.
    """
    offered = {held for bundle in bundles for held in bundle.holds}
    lacks = [bundle.follows & offered for bundle in bundles]
    waiting = defaultdict(list)
    for index, hashes in enumerate(lacks):
        for lacked in hashes:
            waiting[lacked].append(index)
    ready = [index for index, hashes in enumerate(lacks) if not hashes]
    order: dict[int, None] = {}
    unplaced = (index for index in range(len(bundles)) if index not in order)
    while len(order) < len(bundles):
        index = heapq.heappop(ready) if ready else next(unplaced)
        order[index] = None
        for held in bundles[index].holds:
            for follower in waiting.pop(held, ()):
                lacks[follower].remove(held)
                if not lacks[follower]:
                    heapq.heappush(ready, follower)
    return list(order)


def vouched_for(bundles: Iterable[Links], trusted: Iterable[str]) -> set[str]:
    """Return the hashes of the bundles that a trusted hash covers, through `previous_bundle_hash`."""
    previous = {bundle.bundle_hash: bundle.previous_bundle_hash for bundle in bundles}
    covered = set()
    for bundle_hash in trusted:
        while bundle_hash in previous and bundle_hash not in covered:
            covered.add(bundle_hash)
            bundle_hash = previous[bundle_hash] or ""
    return covered
