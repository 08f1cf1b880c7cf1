"""The distinct items of many records, each identified once however many hosts have it.

An entry is an item without its time. A fleet of millions of packages has only thousands of entries.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stocktake.inventory.kinds import LIST_TYPES, PACKAGE, Kind, Type

# Neither byte occurs in UTF-8, so joined values cannot be spelled into each other.
_BETWEEN_FIELDS = b"\xff"
_BETWEEN_ELEMENTS = b"\xfe"


@dataclass(eq=False)
class Entries:
    """Sorted by `item_id` and then by variant."""

    kind: Kind
    table: pa.Table  # item_id, entry (a hash of the fields), variant and the kind's shared fields.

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


def item_id(kind: Kind, parts: Iterable[bytes]) -> bytes:
    material = kind.number.to_bytes(8)
    for part in parts:
        material += len(part).to_bytes(8) + part
    return hashlib.sha256(material).digest()


def distinct_entries(kind: Kind, items: pa.Table) -> tuple[Entries, NDArray[np.int64]]:
    """Return the entries of checked items, and each item's place among them."""
    keyed = kind.fields if kind.is_identified_by_time else kind.shared_fields
    parts = [_as_bytes(items.column(field.name).combine_chunks(), field.type) for field in keyed]
    encoded = pc.binary_join_element_wise(*parts, _BETWEEN_FIELDS).dictionary_encode()
    codes = encoded.indices.to_numpy()
    keys = encoded.dictionary.to_pylist()
    examples = np.empty(len(keys), np.int64)
    examples[codes] = np.arange(len(codes))

    table = items.select([field.name for field in kind.shared_fields]).take(examples)
    hashes = b"".join([hashlib.blake2b(key, digest_size=8).digest() for key in keys])
    table = (
        table.append_column(
            "item_id", pa.array(_item_ids(kind, [field.name for field in keyed], keys), pa.binary(32))
        )
        .append_column("entry", pa.array(np.frombuffer(hashes, "<u8")))
        .append_column("variant", table.column(kind.variant) if kind.variant else pa.repeat("", len(keys)))
    )
    table, places = sort_entries(table)
    return Entries(kind, table), places[codes]


def sort_entries(table: pa.Table) -> tuple[pa.Table, NDArray[np.int64]]:
    """Sort by `item_id` and variant. Also return the new place of each row."""
    order = pc.sort_indices(table, [("item_id", "ascending"), ("variant", "ascending")]).to_numpy()
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return table.take(order).combine_chunks(), places


def ranks(table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Number sorted entries twice: equal where they share an id, and where they also share a variant."""
    new_id = _differs_from_last(table.column("item_id"))
    return np.cumsum(new_id), np.cumsum(new_id | _differs_from_last(table.column("variant")))


def _item_ids(kind: Kind, names: list[str], keys: list[bytes]) -> list[bytes]:
    # A part is its first field if that is filled, and otherwise its last.
    choices = [(names.index(part[0]), names.index(part[-1])) for part in kind.identity]
    return [
        item_id(kind, [values[first] or values[last] for first, last in choices])
        for values in (key.split(_BETWEEN_FIELDS) for key in keys)
    ]


def _as_bytes(column: pa.Array, of: Type) -> pa.Array:
    if of in LIST_TYPES:
        return pc.binary_join(column.cast(pa.list_(pa.binary())), _BETWEEN_ELEMENTS)
    if of not in (Type.TEXT, Type.ENUM):
        column = column.cast(pa.string()).fill_null("")
    return column.view(pa.binary())


def _differs_from_last(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    differs = np.zeros(len(column), np.bool_)
    if len(column) > 1:
        differs[1:] = pc.not_equal(column[1:], column[:-1]).to_numpy()
    return differs
