"""Step 1 for any spelling of a bundle. Every step 1 refusal about the JSON comes from here."""

import json
import re
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from stocktake.registry import canonical
from stocktake.registry.canonical import AmbiguousObject, Dialect
from stocktake.registry.contract import (
    MAX_DEPTH,
    MAX_PAYLOAD_DEPTH,
    Envelope,
    Event,
    hash_bundle,
    read_envelope,
)
from stocktake.registry.refusals import BundleRefusedError, Reason

_STRING = (str, "a string")
_STRING_OR_NULL = (str | None, "a string or null")
_ENVELOPE_FIELDS: dict[str, tuple[Any, str]] = dict.fromkeys(Envelope.__struct_fields__, _STRING) | {
    "event_count": (Raw, "an integer"),
    "events": (list, "an array"),
    "previous_bundle_hash": _STRING_OR_NULL,
    "since_event_hash": _STRING_OR_NULL,
}
_EVENT_FIELDS: dict[str, tuple[Any, str]] = dict.fromkeys(Event.__struct_fields__, _STRING) | {
    "payload": (dict, "an object"),
    "previous_event_hash": _STRING_OR_NULL,
}
_MAX_VALUES = 30_000_000  # Each becomes an object here, however few bytes it takes.
_INTEGER = re.compile(rb"-?[0-9]{1,18}")
_FIELD_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_REPEATS_A_KEY = "has the same key twice in one object"


@dataclass(frozen=True)
class Parsed:
    envelope: Envelope
    dialect: Dialect | None  # The one under which `bundle_hash` holds, in which the payloads are spelled.
    has_plain_seeds: bool = False  # No dialect respells anything outside the payloads.


def parse(data: bytes) -> Parsed:
    if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise BundleRefusedError(Reason.TOO_LARGE, "bundle", f"holds more than {_MAX_VALUES:,} JSON values")
    document = _read(data)
    _require_fields(document, _ENVELOPE_FIELDS, "")
    if not _INTEGER.fullmatch(bytes(document["event_count"])):
        raise BundleRefusedError(Reason.FIELD_TYPE, "event_count", "must be an integer")
    events = document["events"]
    for index, event in enumerate(events):
        _require_fields(event, _EVENT_FIELDS, f"events[{index}]")
        _require_unambiguous(event["payload"], f"events[{index}].payload")
        events[index] = Raw(_draft(event, f"events[{index}]"))
    drafted, claimed_hash = _draft(document, ""), document["bundle_hash"]
    events.clear()

    for dialect in Dialect:
        if hash_bundle(spelled := dialect.respell(drafted)) == claimed_hash:
            return Parsed(read_envelope(spelled), dialect)
    return Parsed(read_envelope(spelled), None)


def _read(data: bytes) -> Any:
    try:
        return canonical.read(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BundleRefusedError(Reason.JSON, f"byte {error.start}", "is not UTF-8") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise BundleRefusedError(
            Reason.JSON, where, f"is not JSON: {error.msg.removesuffix(' at')}"
        ) from None
    except ValueError as error:
        raise BundleRefusedError(Reason.JSON, "bundle", str(error)) from None
    except RecursionError:
        raise BundleRefusedError(Reason.JSON, "bundle", _TOO_DEEP) from None


def _require_fields(found: Any, fields: dict[str, tuple[Any, str]], path: str) -> None:
    if not isinstance(found, dict):
        raise BundleRefusedError(Reason.FIELD_TYPE, path or "bundle", "must be an object")
    if isinstance(found, AmbiguousObject):
        raise BundleRefusedError(Reason.DUPLICATE_KEY, path or "bundle", _REPEATS_A_KEY)
    prefix = f"{path}." if path else ""
    if unknown := found.keys() - fields.keys():
        name = min(unknown) if _FIELD_NAME.fullmatch(min(unknown)) else "?"
        raise BundleRefusedError(Reason.UNKNOWN_FIELD, prefix + name, "is not a field of the contract")
    for name, (expected, description) in fields.items():
        if name not in found:
            raise BundleRefusedError(Reason.MISSING_FIELD, prefix + name, "is required")
        if not isinstance(found[name], expected):
            raise BundleRefusedError(Reason.FIELD_TYPE, prefix + name, f"must be {description}")


def _require_unambiguous(payload: dict[str, Any], where: str) -> None:
    for depth, level in enumerate(canonical.levels(payload), 1):
        if depth > MAX_PAYLOAD_DEPTH:
            raise BundleRefusedError(Reason.JSON, where, _TOO_DEEP)
        if AmbiguousObject in map(type, level):
            raise BundleRefusedError(Reason.DUPLICATE_KEY, where, _REPEATS_A_KEY)


def _draft(value: Any, path: str) -> bytes:
    try:
        return canonical.draft(value)
    except UnicodeEncodeError:
        raise BundleRefusedError(Reason.JSON, path or "bundle", "holds half of a surrogate pair") from None
