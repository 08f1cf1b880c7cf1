"""The rules for items, applied to whole columns."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from stocktake.errors import RefusedError
from stocktake.inventory import json_form
from stocktake.inventory.columns import Columns
from stocktake.inventory.kinds import EARLIEST_TIME, LATEST_TIME, LIST_TYPES, Field, Kind, Type
from stocktake.inventory.record import TIME_RANGE_RULE, Reason, is_address
from stocktake.times import SECOND, VALID_SECONDS


class _Breach(NamedTuple):
    rows: NDArray[np.intp]  # Ascending.
    rule: str
    elements: NDArray[np.intp] | None = None  # For each row, the place in its list.
    reason: Reason = Reason.CONTRACT_VIOLATION


def first_breaches(kind: Kind, columns: Columns, counts: NDArray[np.int64]) -> dict[int, RefusedError]:
    """Return each bad record's first failure: items in turn, and within one its fields in wire order."""
    ends = np.cumsum(counts)

    def earliest(items: NDArray[np.intp]) -> Iterator[tuple[int, int, int]]:
        """For each record among some items: its place, its first such item's place in it and in `items`."""
        if len(items):
            places, firsts = np.unique(np.searchsorted(ends, items, side="right"), return_index=True)
            within = items[firsts] - (ends - counts)[places]
            yield from zip(places.tolist(), within.tolist(), firsts.tolist(), strict=True)

    first: dict[int, tuple[tuple[bool, int], RefusedError]] = {}
    for path, breach in _breaches(kind, columns):
        for place, item, at in earliest(breach.rows):
            rank = (breach.reason is Reason.UNSTORABLE, item)  # The contract's own rules come first.
            if place not in first or rank < first[place][0]:
                element = "" if breach.elements is None else f"[{breach.elements[at]}]"
                first[place] = rank, RefusedError(breach.reason, f"items[{item}]{path}{element}", breach.rule)
    refusals = {place: refusal for place, (_, refusal) in first.items()}
    undecoded = _for_each_item(_Breach(np.array(list(columns.faults), np.intp), ""), columns).rows
    for place, item, at in earliest(undecoded):
        refusals[place] = _undecoded(columns.faults[columns.rows[undecoded[at]]], item)
    return refusals


def _undecoded(error: Exception, item: int) -> RefusedError:
    if isinstance(error, DecodeError):
        return RefusedError(Reason.UNDECODABLE, "items", "are not valid protobuf")
    alone = json_form.refusal(error)
    return RefusedError(alone.reason, f"items[{item}]{alone.where.removeprefix('[0]')}", alone.rule)


def _breaches(kind: Kind, columns: Columns) -> Iterator[tuple[str, _Breach]]:
    yield "", _for_each_item(_Breach(columns.of_other_kind, f"is not a {kind.name}"), columns)
    for field in kind.fields:
        is_time = field.type is Type.TIME
        for breach in _field_breaches(field, columns.times if is_time else columns.fields[field.name]):
            yield f".{kind.name}.{field.name}", breach if is_time else _for_each_item(breach, columns)


def _for_each_item(breach: _Breach, columns: Columns) -> _Breach:
    """From a breach by some distinct items, the same by all the items that repeat them."""
    if not len(breach.rows):
        return breach
    items = np.flatnonzero(np.isin(columns.rows, breach.rows))
    if breach.elements is None:
        return breach._replace(rows=items)
    return breach._replace(
        rows=items, elements=breach.elements[np.searchsorted(breach.rows, columns.rows[items])]
    )


def _field_breaches(field: Field, column: pa.Array) -> Iterator[_Breach]:
    if field.type is Type.TEXT:
        yield from _text_breaches(column, field.max_bytes, field.required)
    elif field.type in LIST_TYPES:
        yield from _list_breaches(field, column)
    elif field.type is Type.TIME:
        seconds, nanos = (part.fill_null(0).to_numpy() for part in column.flatten())
        invalid = (
            (nanos < 0)
            | (nanos >= SECOND)
            | (seconds < VALID_SECONDS.start)
            | (seconds >= VALID_SECONDS.stop)
        )
        yield _Breach(np.flatnonzero(invalid), "must be a valid time, in JSON such as 2027-01-02T10:00:00Z")
        unstorable = (seconds < EARLIEST_TIME // SECOND) | (seconds + (nanos > 0) > LATEST_TIME // SECOND)
        yield _Breach(np.flatnonzero(unstorable), TIME_RANGE_RULE, reason=Reason.UNSTORABLE)
    elif field.type is Type.ENUM:
        numbers = column.fill_null(0).to_numpy()
        unknown = (numbers < 0) | (numbers > len(field.choices))
        yield _Breach(np.flatnonzero(unknown), f"must be one of {', '.join(field.choices)}")
    elif column.null_count:
        yield _Breach(np.flatnonzero(column.is_null().to_numpy(zero_copy_only=False)), "is too large")


def _text_breaches(column: pa.Array, max_bytes: int, required: bool) -> Iterator[_Breach]:
    lengths = pc.binary_length(column).fill_null(0).to_numpy()
    if required:
        yield _Breach(np.flatnonzero(lengths == 0), "must not be empty")
    yield _Breach(np.flatnonzero(lengths > max_bytes), f"is longer than {max_bytes} bytes")


def _list_breaches(field: Field, column: pa.Array) -> Iterator[_Breach]:
    offsets = column.offsets.to_numpy()
    yield _Breach(
        np.flatnonzero(np.diff(offsets) > field.max_count), f"has more than {field.max_count} entries"
    )
    texts = column.flatten()
    breaches = list(_text_breaches(texts, field.max_bytes, required=True))
    if field.type is Type.ADDRESS_LIST:
        bad = [
            len(text) > field.max_bytes or not is_address(text, allow_prefix=True)
            for text in texts.to_pylist()
        ]
        breaches.append(_Breach(np.flatnonzero(bad), "must be an IP address, with or without /length"))
    for breach in sorted(breaches, key=lambda breach: breach.rows[:1].tolist()):
        rows = np.searchsorted(offsets, breach.rows, side="right") - 1
        yield _Breach(rows, breach.rule, breach.rows - offsets[rows])
