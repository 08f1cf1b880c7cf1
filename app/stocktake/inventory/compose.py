"""Make valid records from what a collector or converter found, however untidy."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import msgspec

from stocktake.inventory.kinds import (
    EARLIEST_TIME,
    KINDS,
    LARGEST,
    LATEST_TIME,
    LIST_TYPES,
    MAX_RECORD_BYTES,
    Field,
    Item,
    Kind,
    Type,
)
from stocktake.inventory.record import (
    COLLECTION_LIMITS,
    DELTA,
    HOST_LIMITS,
    RETIRE_COLLECTOR,
    SCHEMA_VERSION,
    SNAPSHOT,
    Collection,
    Encoding,
    Host,
    Origin,
    Record,
    check_origin,
    is_address,
    violation,
)
from stocktake.times import format_time

# Room for the largest envelope, with every character escaped, and the gateway's stamp.
_MAX_ITEMS_BYTES = MAX_RECORD_BYTES - (16 << 10)
# A cut version would compare as another version, so like any bad optional value it becomes absent.
_NEVER_CUT = frozenset({"version", "release"})


def tidy_item(kind: Kind, found: Mapping[str, Any]) -> Item:
    """Return `found` within the kind's limits. Times are given in nanoseconds, and None is absent.

    A bad optional value becomes absent and long descriptive text is cut. An identifying field is never
    cut: if one does not fit, or the name is empty, this raises `RefusedError`.
    """
    tidiers = _tidiers(kind)
    item = {name: tidied for name, value in found.items() if value and (tidied := tidiers[name](value))}
    if "name" not in item and "name" in tidiers:
        raise violation("name", "is required")
    return item


def tidy_host(hostname: str = "", ip: str = "", os: str = "", architecture: str = "") -> Host:
    found = {"hostname": hostname, "ip": ip, "os": os, "architecture": architecture}
    if len(ip) > HOST_LIMITS["ip"] or not (ip.isascii() and is_address(ip)):
        found["ip"] = ""
    return Host(**{name: _cut(text, HOST_LIMITS[name]) for name, text in found.items()})


def compose(
    kind: Kind,
    items: list[Item],
    *,
    origin: Origin,
    collected_at: int,
    collector: str,
    source: str = "",
    complete: bool = True,
) -> list[Record]:
    """Return the records of one scan of tidy items, in the order to send them.

    A complete scan ends in one snapshot, after as many deltas as its size takes. An incomplete one is
    only deltas, so none at all if it has no items. The same arguments give the same records.
    """
    check_origin(origin)
    if not items and not complete:
        return []
    collection = Collection(collector, _cut(source, COLLECTION_LIMITS["source"]))
    scan = f"{origin.tenant_id}\n{origin.agent_id}\n{kind.name}\n{collected_at}\n".encode()
    parts = _split(kind, items)
    return [
        Record(
            hashlib.sha256(scan + part).hexdigest()[:32],
            SCHEMA_VERSION,
            kind.name,
            SNAPSHOT if complete and number == len(parts) else DELTA,
            collected_at,
            origin,
            collection,
            None,
            Encoding.JSON,
            part,
        )
        for number, part in enumerate(parts, 1)
    ]


def retirement(origin: Origin, collected_at: int) -> list[Record]:
    """An empty snapshot of every kind. Being records, they survive a rebuild."""
    return [
        record
        for kind in KINDS.values()
        for record in compose(kind, [], origin=origin, collected_at=collected_at, collector=RETIRE_COLLECTOR)
    ]


def _split(kind: Kind, items: list[Item]) -> list[bytes]:
    """Encode the items as JSON arrays that each fit a record, with all items of one id in one of them."""
    whole = msgspec.json.encode(items)
    if len(items) <= kind.max_items and len(whole) <= _MAX_ITEMS_BYTES:
        return [whole]
    by_id: dict[tuple[Any, ...], list[Item]] = {}
    for item in items:
        by_id.setdefault(kind.identify(item), []).append(item)
    parts: list[list[bytes]] = [[]]
    count = size = 0
    for group in by_id.values():
        encoded = msgspec.json.encode(group)[1:-1]
        if len(group) > kind.max_items or len(encoded) > _MAX_ITEMS_BYTES:
            raise violation("items", f"{len(group):,} items share one identity, more than a record holds")
        if count + len(group) > kind.max_items or size + len(encoded) > _MAX_ITEMS_BYTES:
            parts.append([])
            count = size = 0
        parts[-1].append(encoded)
        count += len(group)
        size += len(encoded) + 1
    return [b"[%b]" % b",".join(part) for part in parts]


@cache
def _tidiers(kind: Kind) -> dict[str, Callable[[Any], Any]]:
    identifying = {kind.variant, *(name for part in kind.identity for name in part)} - _NEVER_CUT
    return {field.name: _tidier(field, field.name in identifying) for field in kind.fields}


def _tidier(field: Field, identifying: bool) -> Callable[[Any], Any]:
    if field.type is Type.TIME:
        return lambda instant: format_time(instant) if EARLIEST_TIME <= instant <= LATEST_TIME else None
    if field.type is Type.ENUM:
        return lambda choice: choice if choice in field.choices else None
    if field.type in LIST_TYPES:
        return partial(_tidy_list, field)
    if field.type in LARGEST:
        largest = LARGEST[field.type]
        return lambda number: number if 0 <= number <= largest else None
    limit = field.max_bytes

    def tidy_text(text: str) -> str | None:
        if text.isascii() and len(text) <= limit:
            return text
        if len(fitted := _cut(text, limit)) == len(text):
            return fitted
        if identifying:
            raise violation(field.name, f"is longer than {limit} bytes")
        return None if field.name in _NEVER_CUT else fitted

    return tidy_text


def _tidy_list(field: Field, texts: Iterable[str]) -> list[str]:
    kept = [fitted for text in texts if text and len(fitted := _cut(text, field.max_bytes)) == len(text)]
    if field.type is Type.ADDRESS_LIST:
        kept = [text for text in kept if is_address(text, allow_prefix=True)]
    return kept[: field.max_count]


def _cut(text: str, max_bytes: int) -> str:
    """Cut between characters. A lone surrogate, which is no text, becomes a question mark."""
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")
