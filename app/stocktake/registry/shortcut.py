"""Step 1 for a file that is already canonical in the default dialect, as exported files are.

Such a file can be hashed as it stands. But anyone can hash bytes that are not canonical (a repeated key,
say, which two readers would resolve differently), so this proves that writing the parsed values gives
the same bytes back. It never refuses: on any doubt it leaves the file to `parse`.
"""

import re

import msgspec

from stocktake.registry import canonical
from stocktake.registry.canonical import HTML_SENSITIVE, Dialect, sorted_draft
from stocktake.registry.contract import MAX_PAYLOAD_DEPTH, Envelope, hash_bundle, read_envelope
from stocktake.registry.parse import Parsed

_decode = msgspec.json.Decoder(dict, float_hook=msgspec.Raw).decode
# msgspec sorts by code point, which differs from UTF-16 order only above U+FFFF.
_HIGH_SURROGATE = re.compile(rb"\\uD[89AB]")
_BACKSLASH = ord("\\")
_CHUNK = 256  # Events written back at once: few enough to stay in the processor's cache.


def parse_canonical(data: bytes) -> Parsed | None:
    if not data.startswith(b'{"bundle_hash":"') or not data.isascii():
        return None
    if any(byte in data for byte in HTML_SENSITIVE.encode()):
        return None
    try:
        envelope = read_envelope(data)
        proven = _frame_is_canonical(envelope, data) and _payloads_are_canonical(envelope)
    except (msgspec.DecodeError, RecursionError):
        return None
    if proven and hash_bundle(data) == envelope.bundle_hash:
        return Parsed(envelope, Dialect.DEFAULT, has_plain_seeds=True)
    return None


def _frame_is_canonical(envelope: Envelope, data: bytes) -> bool:
    """Whether the file is the envelope's own draft, with no escape outside the payloads."""
    events = envelope.events
    frame = canonical.draft(msgspec.structs.replace(envelope, events=[]))
    if _BACKSLASH in frame or envelope.event_count != len(events):
        return False
    head, tail = frame.split(b'"events":[]')
    if not data.startswith(head + b'"events":['):
        return False
    offset = len(head) + len(b'"events":[')
    for start in range(0, len(events), _CHUNK):
        chunk = events[start : start + _CHUNK]
        written = (b"," if start else b"") + canonical.draft(chunk)[1:-1]
        # The hashes and ids among the other fields are yet to be recomputed, which no escape survives.
        names = canonical.draft(
            [(e.asset_id, e.asset_type, e.event_type, e.tenant_id, e.previous_event_hash) for e in chunk]
        )
        if _BACKSLASH in names or not data.startswith(written, offset):
            return False
        offset += len(written)
    return data[offset:] == b"]" + tail


def _payloads_are_canonical(envelope: Envelope) -> bool:
    for event in envelope.events:
        payload = bytes(event.payload)
        value = _decode(payload)
        if _BACKSLASH not in payload:
            written = sorted_draft(value)
        elif _HIGH_SURROGATE.search(payload):
            written = Dialect.DEFAULT.respell(canonical.draft(canonical.read(payload.decode())))
        else:
            written = Dialect.DEFAULT.respell(sorted_draft(value))
        if written != payload:
            return False
        # Each level down is a member's object, an array, or an object in an array.
        may_be_deep = 1 + payload.count(b":{") + 2 * payload.count(b"[") > MAX_PAYLOAD_DEPTH
        if may_be_deep and sum(1 for _ in canonical.levels(value)) > MAX_PAYLOAD_DEPTH:
            return False
    return True
