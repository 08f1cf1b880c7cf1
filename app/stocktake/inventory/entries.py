"""The distinct items of many records, each identified once however many hosts have it.

An entry is an item without its time. A fleet of millions of packages has only thousands of entries.
"""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stocktake.inventory.kinds import LIST_TYPES, PACKAGE, Field, Kind, Type

# Neither byte occurs in UTF-8, so joined values cannot be spelled into each other.
_BETWEEN_FIELDS = b"\xff"
_BETWEEN_ELEMENTS = b"\xfe"


@dataclass(eq=False)
class Entries:
    """Sorted by `item_id` and then by variant."""

    kind: Kind
    table: pa.Table  # item_id, variant, the kind's shared fields and, with history, entry: a hash of those.

    def managers(self, rows: NDArray[np.int32]) -> list[str]:
        """The package managers of some of the entries, in lower case."""
        if self.kind is not PACKAGE or not len(rows):
            return []
        names, codes = self._managers
        return (
            names if len(names) == 1 else [names[code] for code in np.flatnonzero(np.bincount(codes[rows]))]
        )

    @cached_property
    def _managers(self) -> tuple[list[str], NDArray[np.int32]]:
        encoded = pc.utf8_lower(self.table.column("manager")).combine_chunks().dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def distinct_entries(kind: Kind, items: pa.Table) -> tuple[Entries, NDArray[np.int64]]:
    """Return the entries of checked items, and each item's place among them."""
    codes = np.arange(len(items))
    if kind.has_history:  # Only history needs a name for an entry, and no two hosts share a process.
        parts = [_as_bytes(items, field) for field in kind.shared_fields]
        encoded = pc.binary_join_element_wise(*parts, _BETWEEN_FIELDS).dictionary_encode()
        examples = np.empty(len(encoded.dictionary), np.int64)
        examples[encoded.indices.to_numpy()] = codes
        hashes = np.frombuffer(_hashes(encoded.dictionary), "<u8")[::4]
        items, codes = (
            items.take(examples).append_column("entry", pa.array(hashes)),
            encoded.indices.to_numpy(),
        )
    table = items.append_column("item_id", _item_ids(kind, items)).append_column(
        "variant", items.column(kind.variant) if kind.variant else pa.repeat("", len(items))
    )
    table, places = sort_entries(table.drop_columns([kind.time_field] * kind.is_identified_by_time))
    return Entries(kind, table), places[codes]


def sort_entries(table: pa.Table) -> tuple[pa.Table, NDArray[np.int64]]:
    """Sort by `item_id` and variant. Also return the new place of each row."""
    # Numbers sort ten times as fast, and only entries that begin alike need more.
    order = np.argsort(beginnings := id_beginnings(table))
    if (tied := either_side(np.diff(beginnings[order]) == 0)).any():
        keys = table.select(["item_id", "variant"]).take(order[tied])
        order[tied] = order[tied][pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])]
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return table.take(order).combine_chunks(), places


def id_beginnings(table: pa.Table) -> NDArray[np.uint64]:
    """The first eight bytes of each `item_id`."""
    ids = table.column("item_id").combine_chunks()
    words = np.frombuffer(ids.buffers()[1] or b"", ">u8", 4 * len(ids), 32 * ids.offset)
    return words[::4].astype(np.uint64)


def either_side(pairs: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """From a mark on each pair of neighbours, mark the rows that are in a marked pair."""
    marks = np.zeros(len(pairs) + 1, np.bool_)
    marks[1:] |= pairs
    marks[:-1] |= pairs
    return marks


def ranks(table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Number sorted entries twice: equal where they share an id, and where they also share a variant."""
    new_id = _differs_from_last(table.column("item_id"))
    return np.cumsum(new_id), np.cumsum(new_id | _differs_from_last(table.column("variant")))


def _item_ids(kind: Kind, items: pa.Table) -> pa.Array:
    """Hash the kind's number, and each part of the identity behind its length."""
    fields = {field.name: field for field in kind.fields}
    material = [_eight_bytes(np.full(len(items), kind.number))]
    for names in kind.identity:
        part, *others = (_as_bytes(items, fields[name]) for name in names)
        for other in others:  # A part is the first of its fields that is filled.
            part = pc.if_else(pc.equal(part, b""), other, part)
        material += [_eight_bytes(pc.binary_length(part).to_numpy()), part]
    return _fixed(_hashes(pc.binary_join_element_wise(*material, b"")), 32)


def _hashes(values: pa.Array) -> bytes:
    return b"".join([sha256(value).digest() for value in values.to_numpy(zero_copy_only=False)])


def _eight_bytes(numbers: NDArray[Any]) -> pa.Array:
    return _fixed(numbers.astype(">u8").tobytes(), 8).cast(pa.binary())


def _fixed(joined: bytes, width: int) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(width), len(joined) // width, [None, pa.py_buffer(joined)])


def _as_bytes(items: pa.Table, field: Field) -> pa.Array:
    column = items.column(field.name).combine_chunks()
    if field.type in LIST_TYPES:
        return pc.binary_join(column.cast(pa.list_(pa.binary())), _BETWEEN_ELEMENTS)
    if field.type not in (Type.TEXT, Type.ENUM):
        column = column.cast(pa.string()).fill_null("")
    return column.view(pa.binary())


def _differs_from_last(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    differs = np.zeros(len(column), np.bool_)
    if len(column) > 1:
        differs[1:] = pc.not_equal(column[1:], column[:-1]).to_numpy()
    return differs
