"""Find the distinct items among many before decoding any, which spares most of the decoding.

Hosts repeat each other's packages byte for byte, except for the time at the end. So where an item
ends in a whole-second time, as producers write it, that is read in bulk and overwritten by a stand-in.
Anything spelled otherwise is left alone, and only decodes more slowly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stocktake.inventory.kinds import Kind
from stocktake.inventory.record import Encoding
from stocktake.inventory.wire import Piece

# As a varint this is not UTF-8, so if what looked like a time was the end of some text, decoding fails.
STAND_IN_SECONDS = 2**35 - 1
_STAND_IN_VARINT = np.frombuffer(b"\xff\xff\xff\xff\x7f", np.uint8)
_STAND_IN_TEXT = np.frombuffer(b"3058-10-26T03:46:07Z", np.uint8)

_Bytes = NDArray[np.uint8]
_Places = NDArray[np.int64]


@dataclass(frozen=True)
class Repeats:
    distinct: list[bytes]
    rows: NDArray[np.int32]  # For each item, its place among the distinct.
    lifted: _Places  # The items whose time was overwritten.
    seconds: NDArray[np.int64]  # And what it was.


def find_repeats(kind: Kind, encoding: Encoding, items: Sequence[Piece], spared: _Places) -> Repeats:
    """The items at `spared` keep their times."""
    data = np.frombuffer(bytearray().join(items), np.uint8)
    offsets = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=offsets[1:])
    lifted = seconds = np.empty(0, np.int64)
    if kind.time_field and not kind.is_identified_by_time:
        lengths = np.diff(offsets)
        lengths[spared] = 0
        lift = _lift_json_times if encoding is Encoding.JSON else _lift_protobuf_times
        lifted, seconds = lift(kind, data, offsets[1:], lengths)
    encoded = _binary(data, offsets).dictionary_encode()
    return Repeats(encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), lifted, seconds)


def _lift_protobuf_times(
    kind: Kind, data: _Bytes, ends: _Places, lengths: _Places
) -> tuple[_Places, _Places]:
    # The kind's last field, holding 6 bytes: field 1 as a varint of 5, which covers 1978 to 3058.
    places, tails = _ending_with(bytes([len(kind.fields) << 3 | 2, 6, 8]), 5, data, ends, lengths)
    word = np.ascontiguousarray(tails).view("<u8")[:, 0] >> 24
    is_varint = word & 0x80_80808080 == 0x00_80808080
    places, word = places[is_varint], word[is_varint].astype(np.int64)
    _overwrite(data, ends[places], _STAND_IN_VARINT)
    return (
        places,
        word & 0x7F
        | word >> 1 & 0x3F80
        | word >> 2 & 0x1FC000
        | word >> 3 & 0xFE00000
        | word >> 4 & 0x7F0000000,
    )


def _lift_json_times(kind: Kind, data: _Bytes, ends: _Places, lengths: _Places) -> tuple[_Places, _Places]:
    width = len(_STAND_IN_TEXT)
    places, tails = _ending_with(f'"{kind.time_field}":"'.encode(), width + 2, data, ends, lengths)
    is_closed = _equal(tails[:, -3:], b'Z"}')
    places, texts = places[is_closed], tails[is_closed, -2 - width : -2].ravel()
    try:
        times = _binary(texts, np.arange(len(places) + 1) * width).cast(pa.large_string())
        seconds = times.cast(pa.timestamp("s", "UTC")).cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return places[:0], places[:0]
    _overwrite(data, ends[places] - 2, _STAND_IN_TEXT)
    return places, seconds


def _ending_with(
    opening: bytes, rest: int, data: _Bytes, ends: _Places, lengths: _Places
) -> tuple[_Places, _Bytes]:
    """The items that end in `opening` and `rest` more bytes, and those endings."""
    width = len(opening) + rest
    places = np.flatnonzero(lengths > width)
    if not len(places):
        return places, np.empty((0, width), np.uint8)
    tails = sliding_window_view(data, width)[ends[places] - width]
    matches = _equal(tails[:, : len(opening)], opening)
    return (places, tails) if matches.all() else (places[matches], tails[matches])


def _equal(rows: _Bytes, wanted: bytes) -> NDArray[np.bool_]:
    matches: NDArray[np.bool_] = np.ascontiguousarray(rows).view(f"S{len(wanted)}")[:, 0] == wanted
    return matches


def _overwrite(data: _Bytes, ends: _Places, stand_in: _Bytes) -> None:
    if len(ends):
        sliding_window_view(data, len(stand_in), writeable=True)[ends - len(stand_in)] = stand_in


def _binary(data: _Bytes, offsets: _Places) -> pa.Array:
    return pa.Array.from_buffers(
        pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )
