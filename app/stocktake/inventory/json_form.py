"""A record in JSON: the wire's field names, enums in lower case, RFC 3339 times and flat items."""

import re

import msgspec
from msgspec import Raw, Struct

from stocktake.errors import RefusedError
from stocktake.inventory.record import Collection, Encoding, Origin, Reason, Reception, Record, violation
from stocktake.times import format_time, parse_time

_PLACE = re.compile(r"(.*) - at `\$\.?(.*)`", re.DOTALL)
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)


class _Reception(Struct, forbid_unknown_fields=True, omit_defaults=True):
    ingest_time: str = ""
    gateway: str = ""
    batch_id: str = ""


class _Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Every field has a default, so that a missing one is reported by the rule it breaks."""

    record_id: str = ""
    schema_version: int = 0
    kind: str = ""
    mode: str = ""
    collected_at: str = ""
    origin: Origin = Origin()
    collection: Collection = Collection()
    reception: _Reception | None = None
    items: Raw = Raw()


_DECODER = msgspec.json.Decoder(_Record)
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode(value: bytes) -> Record:
    try:
        found = _DECODER.decode(value)
    except DECODE_ERRORS as error:
        raise refusal(error) from None
    if not found.items:
        # Read as an empty snapshot, a forgotten list would retire all that the asset has.
        raise violation("items", "is required; write [] to say that there are none")
    reception = None
    if stamp := found.reception:
        ingest_time = _time("reception.ingest_time", stamp.ingest_time)
        reception = Reception(ingest_time or 0, stamp.gateway, stamp.batch_id)
    return Record(
        found.record_id,
        found.schema_version,
        found.kind,
        found.mode,
        _time("collected_at", found.collected_at),
        found.origin,
        found.collection,
        reception,
        Encoding.JSON,
        bytes(found.items),
    )


def encode(record: Record) -> bytes:
    """Write a record whose items are JSON. They are copied as they are, with any white space."""
    assert record.encoding is Encoding.JSON
    stamp = record.reception
    return msgspec.json.encode(
        _Record(
            record.record_id,
            record.schema_version,
            record.kind,
            record.mode,
            "" if record.collected_at is None else format_time(record.collected_at),
            record.origin,
            record.collection,
            _Reception(format_time(stamp.ingest_time), stamp.gateway, stamp.batch_id) if stamp else None,
            Raw(record.items),
        )
    )


def refusal(error: Exception, within: str = "") -> RefusedError:
    """Turn one of DECODE_ERRORS into a refusal that names the field."""
    if isinstance(error, UnicodeDecodeError):
        return RefusedError(Reason.UNDECODABLE, within, "holds text that is not UTF-8")
    if isinstance(error, RecursionError):
        return RefusedError(Reason.UNDECODABLE, within, "is nested too deeply")
    if not isinstance(error, msgspec.ValidationError):
        return RefusedError(Reason.UNDECODABLE, within, str(error))
    rule, path = place.groups() if (place := _PLACE.fullmatch(str(error))) else (str(error), "")
    if unknown := _UNKNOWN_FIELD.fullmatch(rule):
        return violation(f"{within}{path}.{unknown[1][:64]}".lstrip("."), "is not a known field")
    return violation(within + path, rule[0].lower() + rule[1:])


def _time(where: str, text: str) -> int | None:
    try:
        return parse_time(text) if text else None
    except ValueError as error:
        raise violation(where, str(error)) from None
