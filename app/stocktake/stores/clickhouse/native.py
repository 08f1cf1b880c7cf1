"""Write Arrow arrays in ClickHouse's Native format, which is mostly Arrow's own buffers."""

import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBERS = {
    "UInt8": "u1",
    "UInt32": "<u4",
    "UInt64": "<u8",
    "Int64": "<i8",
    "Enum8": "i1",
    "Date": "<u2",
    "DateTime64": "<i8",
}
_DICTIONARY_VERSION = 1
_HAS_OWN_KEYS = 1 << 9 | 1 << 10
_DEFAULT_SERIALIZATION = b"\0"

Piece = bytes | memoryview


def encode_block(types: Sequence[tuple[str, str]], columns: Mapping[str, pa.Array]) -> Iterator[Piece]:
    """Encode the columns in the order, and as the types, that the server asked for."""
    [rows] = {len(column) for column in columns.values()}
    yield _varint(len(types)) + _varint(rows)
    for name, type_name in types:
        yield (
            b"".join(_varint(len(text)) + text.encode() for text in (name, type_name))
            + _DEFAULT_SERIALIZATION
        )
        yield from _encode(type_name, columns[name])


def _encode(type_name: str, column: pa.Array) -> Iterator[Piece]:
    family, _, inner = type_name.partition("(")
    if family == "LowCardinality":
        encoded = column.dictionary_encode()
        width = 0 if len(encoded.dictionary) < 1 << 8 else 1 if len(encoded.dictionary) < 1 << 16 else 2
        yield struct.pack("<QQQ", _DICTIONARY_VERSION, _HAS_OWN_KEYS | width, len(encoded.dictionary))
        yield _strings(encoded.dictionary)
        yield struct.pack("<Q", len(encoded))
        yield encoded.indices.to_numpy().astype(f"<u{1 << width}").data
    elif pa.types.is_dictionary(column.type):
        yield from _encode(type_name, column.dictionary_decode())
    elif family == "Array":
        offsets = column.offsets.to_numpy()
        yield (offsets[1:] - offsets[0]).astype("<u8").data
        yield from _encode(inner[:-1], column.flatten())
    elif family == "String":
        yield _strings(column)
    elif family == "FixedString":
        width = column.type.byte_width
        yield memoryview(column.buffers()[1])[column.offset * width : (column.offset + len(column)) * width]
    else:
        yield np.ascontiguousarray(column.to_numpy(), _NUMBERS[family]).data


def _strings(column: pa.Array) -> Piece:
    """Each string behind its length."""
    if not len(column):
        return b""
    lengths = pc.binary_length(column).dictionary_encode()
    prefixes = pa.array(map(_varint, lengths.dictionary.to_pylist()), pa.binary()).take(lengths.indices)
    _, offsets, data = pc.binary_join_element_wise(prefixes, column.cast(pa.binary()), b"").buffers()
    return memoryview(data)[: np.frombuffer(offsets, np.int32)[len(column)]]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
