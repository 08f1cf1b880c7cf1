"""Decode the items of many records of one kind into Arrow columns, the same from either encoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from ptars import HandlerPool

from stocktake.inventory import json_form
from stocktake.inventory.kinds import LARGEST, LIST_TYPES, Field, Kind, Type
from stocktake.inventory.protos import envelope_class, items_class
from stocktake.inventory.record import Encoding
from stocktake.inventory.repeats import STAND_IN_SECONDS, find_repeats
from stocktake.inventory.wire import Piece
from stocktake.times import SECOND, parse_time

_RUN_ITEMS = 1000
ARROW_TYPES = {
    Type.TEXT: pa.string(),
    Type.UINT32: pa.uint32(),
    Type.UINT64: pa.uint64(),
    Type.ENUM: pa.int32(),
    Type.TIME: pa.struct({"seconds": pa.int64(), "nanos": pa.int32()}),
    **dict.fromkeys(LIST_TYPES, pa.list_(pa.string())),
}


_Fields = dict[str, pa.Array]
_Faults = dict[int, Exception]


@dataclass
class Columns:
    """Items as the wire has them, not yet checked: enums are numbers, and only a time can be null."""

    fields: _Fields  # Of the distinct items.
    rows: NDArray[np.int32]  # For each item, its place among the distinct.
    times: pa.Array | None  # For each item.
    of_other_kind: NDArray[np.intp]  # Places among the distinct.
    faults: _Faults  # Why a distinct item could not be decoded.


def decode_columns(kind: Kind, encoding: Encoding, items: Sequence[Piece]) -> Columns:
    decode = _from_json if encoding is Encoding.JSON else _from_protobuf
    spared = np.empty(0, np.int64)
    while True:
        repeats = find_repeats(kind, encoding, items, spared)
        fields, of_other_kind, faults = decode(kind, repeats.distinct)
        if not kind.time_field:
            return Columns(fields, repeats.rows, None, of_other_kind, faults)
        times = fields[kind.time_field]
        seconds, nanos = (part.fill_null(0).to_numpy()[repeats.rows] for part in times.flatten())
        # What was lifted was the item's time only if the stand-in has become its time.
        if len(mistaken := repeats.lifted[seconds[repeats.lifted] != STAND_IN_SECONDS]):
            spared = np.concatenate((spared, mistaken))
            continue
        seconds[repeats.lifted] = repeats.seconds
        absent = pa.array(times.is_null().to_numpy(zero_copy_only=False)[repeats.rows])
        own = pa.StructArray.from_arrays([seconds, nanos], ["seconds", "nanos"], mask=absent)
        return Columns(fields, repeats.rows, own, of_other_kind, faults)


def _from_protobuf(kind: Kind, items: list[bytes]) -> tuple[_Fields, NDArray[np.intp], _Faults]:
    def well_formed(some: list[bytes]) -> bytes:
        # ptars trusts its input, and a malformed message can crash the process. So it gets only what
        # protobuf itself has read and written again.
        message = items_class(kind).FromString(envelope_class()(items=some).SerializeToString())
        message.DiscardUnknownFields()
        return bytes(message.SerializeToString())

    bodies, faults = _in_bulk(well_formed, items, (DecodeError,), blank=b"")
    decoded = _handler(kind).list_to_record_batch(bodies).column("items").flatten().field(kind.name)
    fields = {field.name: decoded.field(field.name) for field in kind.fields}
    # ptars marks elements as never null, and columns must be of one type to be joined with JSON's.
    fields |= {f.name: fields[f.name].cast(ARROW_TYPES[f.type]) for f in kind.fields if f.type in LIST_TYPES}
    return fields, np.flatnonzero(decoded.is_null().to_numpy(zero_copy_only=False)), faults


def _from_json(kind: Kind, items: list[bytes]) -> tuple[_Fields, NDArray[np.intp], _Faults]:
    def structs(some: list[bytes]) -> Any:
        return _json_decoder(kind).decode(b"[%b]" % b",".join(some))

    lists, faults = _in_bulk(structs, items, json_form.DECODE_ERRORS, blank=b"{}")
    decoded = list(chain.from_iterable(lists))
    fields = {
        field.name: _json_column(field, list(map(attrgetter(field.name), decoded))) for field in kind.fields
    }
    return fields, np.empty(0, np.intp), faults


def _in_bulk(
    decode: Callable[[list[bytes]], Any],
    items: list[bytes],
    errors: tuple[type[Exception], ...],
    blank: bytes,
) -> tuple[list[Any], _Faults]:
    """Decode runs of items. Where one fails, go through it singly, with a blank for each bad item."""
    runs, faults = [], {}
    for start in range(0, len(items), _RUN_ITEMS):
        run = items[start : start + _RUN_ITEMS]
        try:
            runs.append(decode(run))
        except errors:
            for place, item in enumerate(run, start):
                try:
                    runs.append(decode([item]))
                except errors as error:
                    faults[place] = error.with_traceback(None)
                    runs.append(decode([blank]))
    return runs, faults


@cache
def json_item_type(kind: Kind) -> type[msgspec.Struct]:
    """Null is as good as absent. Limits are left to the checks, which both encodings share."""
    fields = [(field.name, _json_type(field) | None, None) for field in kind.fields]
    return msgspec.defstruct(kind.name, fields, forbid_unknown_fields=True, gc=False)


def _json_type(field: Field) -> Any:
    if field.type is Type.UINT32:
        return Annotated[int, msgspec.Meta(ge=0, le=LARGEST[Type.UINT32])]
    if field.type is Type.UINT64:
        return Annotated[int, msgspec.Meta(ge=0)]  # msgspec takes no bound past 63 bits.
    if field.type is Type.ENUM:
        return Literal[("", *field.choices)]
    return list[str] if field.type in LIST_TYPES else str


def _json_column(field: Field, values: list[Any]) -> pa.Array:
    arrow_type = ARROW_TYPES[field.type]
    if field.type is Type.TIME:
        return _json_times(pa.array(values, pa.string()))
    if field.type is Type.ENUM:
        numbers = pc.index_in(pa.array(values, pa.string()), pa.array(["", *field.choices]))
        return numbers.fill_null(0)
    if field.type in LIST_TYPES:
        return pa.array([value or [] for value in values], arrow_type)
    try:
        column = pa.array(values, arrow_type)
    except OverflowError:  # The checks refuse a number that is null.
        return pa.array(
            [None if (value or 0) > LARGEST[field.type] else value or 0 for value in values], arrow_type
        )
    return column.fill_null("" if field.type is Type.TEXT else 0) if column.null_count else column


def _json_times(texts: pa.Array) -> pa.Array:
    """Parse each distinct text once. What is no time gets nanos that the checks refuse."""
    encoded = texts.dictionary_encode()
    return pa.array(map(_split_time, encoded.dictionary.to_pylist()), ARROW_TYPES[Type.TIME]).take(
        encoded.indices
    )


def _split_time(text: str) -> tuple[int, int] | None:
    try:
        return divmod(parse_time(text), SECOND) if text else None
    except ValueError:
        return 0, -1


@cache
def _handler(kind: Kind) -> Any:
    descriptor = items_class(kind).DESCRIPTOR
    return HandlerPool([descriptor.file]).get_for_message(descriptor)


@cache
def _json_decoder(kind: Kind) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(list[json_item_type(kind)])  # type: ignore[misc]
