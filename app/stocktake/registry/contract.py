"""The shapes, names and hash recipes of asset-inventory-sync.v1."""

import re
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, Struct

from stocktake.registry.canonical import Dialect, draft, write

SCHEMA_VERSION = "asset-inventory-sync.v1"
REGISTRY_VERSION = "asset-registry.v1"
MEDIA_TYPE = "application/vnd.stellaops.asset-inventory-sync.v1+json"
BUNDLE_ID_PREFIX = "asset-inventory-sync:"
BUNDLE_HASH_PREFIX = "sha256:"
EVENT_ID_PREFIX = "asset-event:"

# The contract sets no limits. These are ours, and the depth is .NET's.
MAX_FILE_BYTES = 512 << 20
MAX_TOPIC_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_PAYLOAD_DEPTH = MAX_DEPTH - 3  # Inside the envelope, its array and an event.

_LEAF_PREFIX = f"{REGISTRY_VERSION}\nasset-event\n"
_TIMESTAMP = re.compile(
    r"\d{4}-\d\d-\d\dT(?:[01]\d|2[0-3]):\d\d:\d\d(?:\.(?:\d{6}(\d)|\d{1,6}))?"
    r"(?:Z|[+-](?:(?:0\d|1[0-3]):[0-5]\d|14:00))",
    re.ASCII,
)

# A timestamp has seven fractional digits and `datetime` holds six, so the seventh goes beside it.
Instant = tuple[datetime, str]


class Event(Struct, forbid_unknown_fields=True, frozen=True, gc=False):
    """One entry of `events`. The fields are in canonical order, and `payload` is canonical JSON."""

    asset_id: str
    asset_type: str
    event_hash: str
    event_id: str
    event_type: str
    merkle_leaf_hash: str
    occurred_at: str
    payload: Raw
    payload_hash: str
    previous_event_hash: str | None
    tenant_id: str

    @property
    def tombstone(self) -> bool:
        """Whether `payload.attributes.tombstone` is true."""
        if b'"tombstone":true' not in (payload := bytes(self.payload)):
            return False
        try:
            return _read_flags(payload).attributes.tombstone
        except msgspec.ValidationError:  # A payload may be any object.
            return False


class Envelope(Struct, forbid_unknown_fields=True, frozen=True):
    """A bundle's top level, with the fields in canonical order."""

    bundle_hash: str
    bundle_id: str
    event_count: int
    events: list[Event]
    generated_at: str
    previous_bundle_hash: str | None
    producer_id: str
    schema_version: str
    since_event_hash: str | None
    tenant_id: str


@dataclass(frozen=True)
class VerifiedBundle:
    """A bundle that passed steps 1 to 6. The store accepts nothing else."""

    envelope: Envelope
    dialect: Dialect


class _Seed(Struct, gc=False):
    asset_id: str
    asset_type: str
    event_type: str
    merkle_leaf_hash: str
    occurred_at: str
    payload_hash: str
    previous_event_hash: str | None
    schema_version: str
    tenant_id: str


class _Attributes(Struct):
    tombstone: bool


class _Flags(Struct):
    attributes: _Attributes


_read_flags = msgspec.json.Decoder(_Flags).decode
read_envelope = msgspec.json.Decoder(Envelope).decode


def instant(timestamp: str) -> Instant:
    """Return what orders the timestamp, or raise `ValueError`."""
    if not (match := _TIMESTAMP.fullmatch(timestamp)):
        raise ValueError("not a timestamp")
    return datetime.fromisoformat(timestamp), match[1] or "0"


def hash_payload(payload: Raw | bytes) -> str:
    return sha256(payload).hexdigest()


def hash_leaf(payload_hash: str) -> str:
    return sha256((_LEAF_PREFIX + payload_hash).encode()).hexdigest()


def draft_seed(event: Event) -> bytes:
    """Return the draft of the object that `event_hash` covers."""
    return draft(
        _Seed(
            event.asset_id,
            event.asset_type,
            event.event_type,
            event.merkle_leaf_hash,
            event.occurred_at,
            event.payload_hash,
            event.previous_event_hash,
            REGISTRY_VERSION,
            event.tenant_id,
        )
    )


def hash_bundle(canonical: bytes) -> str:
    """Hash a canonical envelope without `bundle_hash` and `bundle_id`, which sort first."""
    digest = sha256(b"{")
    digest.update(memoryview(canonical)[canonical.index(b',"event_count":') + 1 :])
    return BUNDLE_HASH_PREFIX + digest.hexdigest()


def bundle_id_of(bundle_hash: str) -> str:
    return BUNDLE_ID_PREFIX + bundle_hash.removeprefix(BUNDLE_HASH_PREFIX)


def create_event(
    payload: dict[str, Any],
    *,
    tenant_id: str,
    asset_id: str,
    asset_type: str,
    event_type: str,
    occurred_at: str,
    previous_event_hash: str | None,
) -> Event:
    """Make an event in the default dialect."""
    canonical = write(payload)
    payload_hash = hash_payload(canonical)
    event = Event(
        asset_id=asset_id,
        asset_type=asset_type,
        event_hash="",
        event_id="",
        event_type=event_type,
        merkle_leaf_hash=hash_leaf(payload_hash),
        occurred_at=occurred_at,
        payload=Raw(canonical),
        payload_hash=payload_hash,
        previous_event_hash=previous_event_hash,
        tenant_id=tenant_id,
    )
    event_hash = sha256(Dialect.DEFAULT.respell(draft_seed(event))).hexdigest()
    return msgspec.structs.replace(event, event_hash=event_hash, event_id=EVENT_ID_PREFIX + event_hash)
