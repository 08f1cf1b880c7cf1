"""Steps 7 and 8: which of a bundle's events to append, given the local chains."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from stocktake.registry.contract import Envelope, Event
from stocktake.registry.refusals import BundleRefusedError, Reason

# A row of a Postgres index holds 2,704 bytes.
MAX_ID_BYTES = 1024


class AssetState(Struct, frozen=True, gc=False):
    """The head of an asset's chain."""

    asset_id: str
    event_hash: str
    payload_hash: str
    tombstone: bool
    position: int  # How many events the chain has.


class Plan(NamedTuple):
    appends: list[Event]
    states: list[AssetState]  # For each append, its asset's state just after it.
    heads: dict[str, AssetState]


@dataclass(frozen=True)
class ApplyResult:
    tenant_id: str
    bundle_id: str
    bundle_hash: str
    appended: int
    skipped: int
    events: list[Event]  # Those that were appended.
    assets: list[AssetState]  # Each asset that the bundle names, by id.
    missing_bundle: str | None  # Its `previous_bundle_hash`, if that bundle never arrived here.


def first_events(events: Sequence[Event]) -> dict[str, Event]:
    """Return each asset's earliest event, which is where a bundle attaches to the chain."""
    return {event.asset_id: event for event in reversed(events)}


def doubtful(events: Sequence[Event], heads: Mapping[str, AssetState]) -> list[Event]:
    """Return the events that may be stored already. Those that start from their asset's head cannot be."""
    unsure = {
        asset_id
        for asset_id, first in first_events(events).items()
        if asset_id in heads and first.previous_event_hash != heads[asset_id].event_hash
    }
    return [event for event in events if event.asset_id in unsure] if unsure else []


def plan_appends(events: Iterable[Event], heads: Mapping[str, AssetState], stored: Container[str]) -> Plan:
    """Decide all of a bundle or refuse it. `stored` need only cover the doubtful events and their parents."""
    appends, states, latest = plan = Plan([], [], dict(heads))
    for index, event in enumerate(events):
        if event.event_hash in stored:  # Step 7: a replay
            continue
        head = latest.get(event.asset_id)
        if event.previous_event_hash != (head.event_hash if head else None):
            raise _refusal(event, f"events[{index}].previous_event_hash", stored)
        position = head.position + 1 if head else 1
        state = AssetState(event.asset_id, event.event_hash, event.payload_hash, event.tombstone, position)
        latest[event.asset_id] = state
        appends.append(event)
        states.append(state)
    return plan


def require_storable(envelope: Envelope) -> None:
    """Refuse what the contract allows and Postgres cannot hold, or it would be retried for ever."""
    for name in ("tenant_id", "producer_id", "previous_bundle_hash", "since_event_hash"):
        _require_fits(getattr(envelope, name), name)
    surely_fits = MAX_ID_BYTES // 4
    for index, event in enumerate(envelope.events):
        texts = f"{event.asset_id}{event.asset_type}{event.event_type}{event.previous_event_hash}"
        if len(texts) > surely_fits or "\0" in texts:
            for name in ("asset_id", "asset_type", "event_type", "previous_event_hash"):
                _require_fits(getattr(event, name), f"events[{index}].{name}")


def is_storable(text: str | None) -> bool:
    return not text or ("\0" not in text and len(text.encode()) <= MAX_ID_BYTES)


def _require_fits(text: str | None, where: str) -> None:
    if not is_storable(text):
        rule = f"must be at most {MAX_ID_BYTES:,} bytes, with no NUL"
        raise BundleRefusedError(Reason.UNSTORABLE, where, rule)


def _refusal(event: Event, where: str, stored: Container[str]) -> BundleRefusedError:
    if event.previous_event_hash is None:
        return BundleRefusedError(Reason.SECOND_GENESIS, where, "starts a chain for an asset that has one")
    if event.previous_event_hash in stored:
        return BundleRefusedError(Reason.FORK, where, "is not the asset's latest event here")
    rule = "is neither stored here nor earlier in the bundle; apply the bundle that holds it first"
    return BundleRefusedError(Reason.MISSING_PREDECESSOR, where, rule)  # Step 8
