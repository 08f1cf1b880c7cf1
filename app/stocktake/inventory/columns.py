"""Decode the items of many records of one kind into Arrow columns, the same from either encoding."""

from collections.abc import Sequence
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

from stocktake.errors import RefusedError
from stocktake.inventory import json_form
from stocktake.inventory.kinds import LARGEST, LIST_TYPES, Field, Kind, Type
from stocktake.inventory.protos import items_class
from stocktake.inventory.record import Reason
from stocktake.times import SECOND, parse_time

ARROW_TYPES = {
    Type.TEXT: pa.string(),
    Type.UINT32: pa.uint32(),
    Type.UINT64: pa.uint64(),
    Type.ENUM: pa.int32(),
    Type.TIME: pa.struct({"seconds": pa.int64(), "nanos": pa.int32()}),
    **dict.fromkeys(LIST_TYPES, pa.list_(pa.string())),
}


@dataclass
class Columns:
    """Items as the wire has them, not yet checked: enums are numbers, and only a time can be null."""

    fields: dict[str, pa.Array]
    counts: NDArray[np.int64]  # Of each record's items; 0 where it was refused.
    refusals: dict[int, RefusedError]  # By the record's place.
    of_other_kind: NDArray[np.bool_] | None = None


def from_protobuf(kind: Kind, bodies: Sequence[bytes]) -> Columns:
    refusals = {}
    # ptars trusts its input, and a malformed message can crash the process. So it gets only what
    # protobuf itself has read and written again.
    well_formed = []
    for place, body in enumerate(bodies):
        try:
            message = items_class(kind).FromString(body)
            message.DiscardUnknownFields()
            well_formed.append(message.SerializeToString())
        except DecodeError:
            refusals[place] = RefusedError(Reason.UNDECODABLE, "items", "are not valid protobuf")
            well_formed.append(b"")
    batch = _handler(kind).list_to_record_batch(well_formed)
    lists = batch.column("items")
    items = lists.flatten().field(kind.name)
    fields = {field.name: items.field(field.name) for field in kind.fields}
    # ptars marks elements as never null, and columns must be of one type to be joined with JSON's.
    fields |= {f.name: fields[f.name].cast(ARROW_TYPES[f.type]) for f in kind.fields if f.type in LIST_TYPES}
    of_other_kind = items.is_null().to_numpy(zero_copy_only=False) if items.null_count else None
    return Columns(fields, np.diff(lists.offsets.to_numpy()).astype(np.int64), refusals, of_other_kind)


def from_json(kind: Kind, bodies: Sequence[bytes]) -> Columns:
    decoder = _json_decoder(kind)
    refusals = {}
    lists = []
    for place, body in enumerate(bodies):
        try:
            lists.append(decoder.decode(body))
        except json_form.DECODE_ERRORS as error:
            refusals[place] = json_form.refusal(error, "items")
            lists.append([])
    items = list(chain.from_iterable(lists))
    fields = {
        field.name: _json_column(field, list(map(attrgetter(field.name), items))) for field in kind.fields
    }
    return Columns(fields, np.array(list(map(len, lists)), np.int64), refusals)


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
