"""A record on the topic: JSON if it starts with `{`, and otherwise protobuf."""

from collections.abc import Sequence
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from stocktake.errors import RefusedError
from stocktake.inventory import json_form
from stocktake.inventory.kinds import KINDS
from stocktake.inventory.protos import RECORD, envelope_class
from stocktake.inventory.record import (
    MODES,
    SCHEMA_VERSION,
    Collection,
    Encoding,
    Host,
    Origin,
    Reason,
    Reception,
    Record,
)
from stocktake.times import SECOND, VALID_SECONDS

Piece = bytes | msgspec.Raw

_KIND_NAMES = {kind.number: kind.name for kind in KINDS.values()}
_MODE_NAMES = dict(enumerate(MODES, 1))
_ENVELOPE_FIELDS = (
    "record_id",
    "schema_version",
    "kind",
    "mode",
    "collected_at",
    "origin",
    "collection",
    "reception",
)
_JSON_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


def decode(value: bytes | None) -> Record:
    if not value:
        raise RefusedError(Reason.UNDECODABLE, "", "the message is empty")
    return json_form.decode(value) if value.startswith(b"{") else decode_protobuf(value)


def decode_protobuf(value: bytes) -> Record:
    try:
        message = envelope_class().FromString(value)
    except DecodeError:
        raise RefusedError(Reason.UNDECODABLE, "", "is not a protobuf Record") from None
    origin, collection = message.origin, message.collection
    host = origin.host
    reception = None
    if message.HasField("reception"):
        stamp = message.reception
        reception = Reception(_instant(stamp.ingest_time) or 0, stamp.gateway, stamp.batch_id)
    envelope = (
        message.record_id,
        message.schema_version,
        _KIND_NAMES.get(message.kind, ""),
        _MODE_NAMES.get(message.mode, ""),
        _instant(message.collected_at) if message.HasField("collected_at") else None,
        Origin(origin.tenant_id, origin.agent_id, Host(host.hostname, host.ip, host.os, host.architecture)),
        Collection(collection.collector, collection.source, collection.sequence),
        reception,
    )
    for name in _ENVELOPE_FIELDS:
        message.ClearField(name)
    return Record(*envelope, Encoding.PROTOBUF, message.SerializeToString())


def encode(record: Record) -> bytes:
    """Write a record in the encoding that its items have."""
    if record.encoding is Encoding.JSON:
        return json_form.encode(record)
    origin, stamp = record.origin, record.reception
    host = msgspec.to_builtins(origin.host)
    envelope = envelope_class()(
        record_id=record.record_id,
        schema_version=record.schema_version,
        kind=KINDS[record.kind].number if record.kind in KINDS else 0,
        mode=MODES.index(record.mode) + 1 if record.mode in MODES else 0,
        collected_at=_timestamp(record.collected_at),
        origin={"tenant_id": origin.tenant_id, "agent_id": origin.agent_id, "host": host or None},
        collection=msgspec.to_builtins(record.collection),
        reception=stamp and msgspec.to_builtins(stamp) | {"ingest_time": _timestamp(stamp.ingest_time)},
    )
    # Protobuf messages merge by concatenation.
    return b"".join((envelope.SerializeToString(), record.items))


def headers(record: Record) -> dict[str, str]:
    return {"content-type": record.encoding.value, "schema": RECORD, "schema-version": str(SCHEMA_VERSION)}


def split_items(record: Record) -> Sequence[Piece]:
    """Each item's bytes, not yet decoded. Raises `RefusedError` if JSON's `items` is no array."""
    if record.encoding is Encoding.PROTOBUF:
        items: Sequence[bytes] = envelope_class().FromString(record.items).items
        return items
    try:
        return _JSON_ITEMS.decode(record.items)
    except json_form.DECODE_ERRORS as error:
        raise json_form.refusal(error, "items") from None


def _instant(timestamp: Any) -> int | None:
    seconds, nanos = timestamp.seconds, timestamp.nanos
    return seconds * SECOND + nanos if seconds in VALID_SECONDS and 0 <= nanos < SECOND else None


def _timestamp(instant: int | None) -> dict[str, int] | None:
    return None if instant is None else {"seconds": instant // SECOND, "nanos": instant % SECOND}
