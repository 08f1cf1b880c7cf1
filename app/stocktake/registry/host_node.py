"""A host's inventory as the payload of an event: an asset-registry.v1 node, written and read back."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from stocktake.errors import RefusedError
from stocktake.inventory.kinds import KERNEL, OPERATING_SYSTEM, PACKAGE, SERVICE
from stocktake.registry.canonical import sorted_draft, write
from stocktake.registry.contract import REGISTRY_VERSION, Event, hash_payload
from stocktake.registry.plan import is_storable
from stocktake.times import SECOND, format_time, parse_time

ASSET_TYPE = "host"
SOURCE = "stocktake"
# Marks a host that was converted from another site's bundle. This site never records it.
BUNDLE_COLLECTOR = "stocktake.bundle"

# All that leaves a site. The contract forbids people, names and secrets, so this lists what may go.
SHARED_FIELDS = {
    OPERATING_SYSTEM.name: tuple(field.name for field in OPERATING_SYSTEM.fields),
    KERNEL.name: tuple(field.name for field in KERNEL.fields),
    PACKAGE.name: ("name", "version", "architecture", "manager", "source"),
    SERVICE.name: ("name", "start_mode"),
}
SharedItem = Any  # One of these, which hold nothing else.
_SHARED_TYPES: dict[str, Any] = {
    kind: msgspec.defstruct(
        kind, [(name, str, "") for name in fields], frozen=True, order=True, omit_defaults=True, gc=False
    )
    for kind, fields in SHARED_FIELDS.items()
}


@dataclass(frozen=True)
class Scan:
    scanned_at: int  # When the newest record that these items reflect was collected.
    items: list[SharedItem]
    complete: bool = True  # False if the kind has only had deltas, so there may be more.

    def __post_init__(self) -> None:
        # In an order that depends only on what is kept.
        self.items[:] = sorted(dict.fromkeys(self.items))


@dataclass(frozen=True)
class HostNode:
    tenant_id: str
    site_id: str
    agent_id: str
    first_seen: int
    last_seen: int  # For a tombstone, when the host was retired.
    scans: Mapping[str, Scan]  # By kind. A tombstone has none.
    tombstone: bool = False

    @property
    def asset_id(self) -> str:
        return asset_id_of(self.tenant_id, self.site_id, self.agent_id)


class _Scan(Struct):
    scanned_at: str
    complete: bool
    items: msgspec.Raw


class _Attributes(Struct):
    external_id: str
    first_seen: str
    last_seen: str
    tombstone: bool
    asset_attributes: dict[str, _Scan]


class _Key(Struct):
    site: str


class _Node(Struct):
    attributes: _Attributes
    canonical_key: _Key


class _Labels(Struct):
    source: str | None = None
    external_id: str | None = None


class _Labelled(Struct):
    attributes: _Labels


_read_labelled = msgspec.json.Decoder(_Labelled).decode


def asset_id_of(tenant_id: str, site_id: str, agent_id: str) -> str:
    """Two sites that both have a `web-1` must not write to one chain."""
    digest = sha256(write([tenant_id, site_id, agent_id])).digest()
    return f"gn:{tenant_id}:asset:{base64.b32encode(digest).decode().rstrip('=')}"


def shared_item(kind: str, item: Mapping[str, Any]) -> SharedItem:
    """Keep the fields that may leave."""
    return _SHARED_TYPES[kind](*(item.get(name) or "" for name in SHARED_FIELDS[kind]))


def timestamp(instant: int) -> str:
    """Spell a time as the contract's example does: UTC, in whole seconds."""
    return format_time(instant - instant % SECOND)


def write_node(host: HostNode) -> dict[str, Any]:
    """Return the payload for `create_event`."""
    asset_id, first_seen, last_seen = host.asset_id, format_time(host.first_seen), format_time(host.last_seen)
    identity = {"type": ASSET_TYPE, "source": SOURCE, "external_id": host.agent_id}
    scans = {
        kind: {"scanned_at": format_time(scan.scanned_at), "complete": scan.complete, "items": scan.items}
        for kind, scan in host.scans.items()
    }
    node = {
        "id": asset_id,
        "tenant": host.tenant_id,
        "kind": "asset",
        "canonical_key": {"tenant": host.tenant_id, "site": host.site_id, **identity},
        "attributes": {
            "schema_version": REGISTRY_VERSION,
            "asset_id": asset_id,
            "tenant_id": host.tenant_id,
            **identity,
            "criticality": "unknown",
            "ownership": {},
            "depends_on": [],
            "asset_attributes": msgspec.Raw(sorted_draft(scans)),  # Drafted once, and written twice.
            "first_seen": first_seen,
            "last_seen": last_seen,
            "tombstone": host.tombstone,
        },
        "provenance": {"source": SOURCE, "collected_at": last_seen},
        "valid_from": first_seen,
        "valid_to": last_seen if host.tombstone else None,
    }
    return node | {"hash": hash_payload(write(node))}


def read_node(event: Event) -> HostNode | None:
    """Return the host in an event, or None if the event is another producer's or about something else.

    A payload that claims to be ours and is malformed raises `RefusedError`. The items are not checked
    against the inventory's limits.
    """
    if event.asset_type != ASSET_TYPE or _labels(event).source != SOURCE:
        return None
    try:
        node = msgspec.json.decode(event.payload, type=_Node)
        found = node.attributes
        scans = {
            kind: Scan(parse_time(scan.scanned_at), _read_items(kind, scan.items), scan.complete)
            for kind, scan in found.asset_attributes.items()
            if kind in SHARED_FIELDS
        }
        seen = parse_time(found.first_seen), parse_time(found.last_seen)
    except (msgspec.ValidationError, ValueError):
        raise RefusedError("host_node", "payload", "is not a host as Stocktake writes one") from None
    return HostNode(
        event.tenant_id, node.canonical_key.site, found.external_id, *seen, scans, found.tombstone
    )


def _read_items(kind: str, items: msgspec.Raw) -> list[SharedItem]:
    return msgspec.json.decode(items, type=list[_SHARED_TYPES[kind]])  # type: ignore[valid-type]


def external_id(event: Event) -> str | None:
    """What the asset's own source calls it, if Postgres can hold that: for a host of ours, the agent id."""
    return name if is_storable(name := _labels(event).external_id) else None


def _labels(event: Event) -> _Labels:
    try:
        return _read_labelled(event.payload).attributes
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _Labels()  # Any object is a payload, and a stored one may be damaged.
