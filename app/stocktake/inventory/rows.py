"""Lay accepted records out as the columns of the item, catalog and holdings tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter, ne
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stocktake.inventory.entries import id_beginnings, ranks, sort_entries
from stocktake.inventory.fold import Accepted
from stocktake.inventory.kinds import BUCKET_SHIFT, PACKAGE

Columns = dict[str, pa.Array]

# Inserts get cheaper up to about a million rows. The bytes bound memory when items are long.
_BLOCK_ROWS = 1_000_000
_BLOCK_BYTES = 128 << 20
_ASSET = attrgetter("record.origin.tenant_id", "record.origin.agent_id")
_KIND = attrgetter("record.kind")
_ORDER = attrgetter(
    "record.kind", "record.origin.tenant_id", "record.origin.agent_id", "collected_at", "position"
)


class Block:
    """The rows of some records of one kind, each row being a record's place and an entry's."""

    def __init__(self, accepted: Sequence[Accepted]) -> None:
        self._accepted = accepted
        contents = [each.content for each in accepted]
        self._kind = contents[0].entries.kind
        counts = [len(content.rows) for content in contents]
        self._owners = np.repeat(np.arange(len(contents), dtype=np.int32), counts)
        self._times = np.concatenate([content.times for content in contents])
        self._shares_id = np.concatenate([content.shares_id for content in contents])

        sources = list(dict.fromkeys(content.entries for content in contents))
        starts = dict(
            zip(sources, np.cumsum([0, *(len(each.table) for each in sources)]).tolist(), strict=False)
        )
        rows = np.concatenate([content.rows for content in contents])
        rows += np.repeat(np.array([starts[content.entries] for content in contents], np.int32), counts)
        entries = pa.concat_tables([each.table for each in sources])
        used = np.zeros(len(entries), np.bool_)
        used[rows] = True
        entries, kept = entries.filter(used), np.cumsum(used) - 1
        if self._kind.has_history:  # Records decoded at different times repeat each other's entries.
            hashes = entries.column("entry").to_numpy()
            _, examples, distinct = np.unique(hashes, return_index=True, return_inverse=True)
            entries, kept = entries.take(examples), distinct[kept]
        self._entries, places = sort_entries(entries)
        self._rows = places[kept][rows]

    def items(self) -> Columns:
        """Sorted by the table's key, without the rows that a later record of the block replaces."""
        owners, rows, times, shares_id = self._owners, self._rows, self._times, self._shares_id
        names = list(map(_ASSET, self._accepted))
        assets = np.cumsum([False, *map(ne, names, names[1:])])
        if assets[-1] + 1 < len(self._accepted):
            id_ranks, variant_ranks = ranks(self._entries)
            keys = assets[owners] << 42 | id_ranks[rows] << 21 | shares_id * (variant_ranks[rows] + 1)
            order = np.argsort(keys, kind="stable")
            kept = order[np.append(np.diff(keys[order]) != 0, True)]
            owners, rows, times, shares_id = owners[kept], rows[kept], times[kept], shares_id[kept]

        variants = pa.concat_arrays([pa.array([""]), self._entry_column("variant")])
        columns = self._asset_columns(owners) | {
            "item_id": self._entry_column("item_id").take(rows),
            "variant": _spread(variants, (rows + 1) * shares_id) if shares_id.any() else None,
            "last_seen": self._per_record("collected_at", pa.int64(), owners),
            "position": self._per_record("position", pa.uint64(), owners),
            **{
                field.name: _spread(self._entry_column(field.name), rows)
                for field in self._kind.shared_fields
            },
        }
        if self._kind.time_field:
            columns[self._kind.time_field] = pa.array(times)
        return {name: column for name, column in columns.items() if column is not None}

    def catalog(self) -> Columns:
        names = ["entry", "item_id", *(field.name for field in self._kind.shared_fields)]
        return {name: self._entry_column(name) for name in names} | {
            "kind": pa.repeat(self._kind.number, len(self._entries)),
            "month": pa.repeat(max(each.month for each in self._accepted), len(self._entries)),
        }

    def holdings(self) -> Columns:
        buckets = np.zeros(len(self._rows), np.uint8)
        if self._kind is PACKAGE:
            buckets = (id_beginnings(self._entries) >> 56 + BUCKET_SHIFT).astype(np.uint8)[self._rows]
        # Rows are in the order of item_id, so each bucket is one run.
        starts = np.flatnonzero(np.append(True, (np.diff(buckets) != 0) | (np.diff(self._owners) != 0)))
        offsets = pa.array(np.append(starts, len(buckets)), pa.int32())
        owners = self._owners[starts]
        return self._asset_columns(owners) | {
            "bucket": pa.array(buckets[starts]),
            "digest": self._per_record("digest", pa.uint64(), owners),
            "month": self._per_record("month", pa.int32(), owners),
            "entries": pa.ListArray.from_arrays(offsets, self._entry_column("entry").take(self._rows)),
            "times": pa.ListArray.from_arrays(offsets, pa.array(self._times)),
        }

    def _asset_columns(self, owners: NDArray[np.int32]) -> Columns:
        return {
            "tenant_id": self._per_record("record.origin.tenant_id", pa.string(), owners),
            "agent_id": self._per_record("record.origin.agent_id", pa.string(), owners),
            "kind": pa.array(np.full(len(owners), self._kind.number, np.int8)),
        }

    def _per_record(self, path: str, of: pa.DataType, owners: NDArray[np.int32]) -> pa.Array:
        return _spread(pa.array(map(attrgetter(path), self._accepted), of), owners)

    def _entry_column(self, name: str) -> pa.Array:
        return self._entries.column(name).chunk(0)


def blocks(accepted: Iterable[Accepted]) -> Iterator[Block]:
    """Group the records that have items by kind, in the order of asset and then of age."""
    ordered = sorted((each for each in accepted if len(each.content.rows)), key=_ORDER)
    for _, of_kind in groupby(ordered, key=_KIND):
        members: list[Accepted] = []
        rows = size = 0
        for each in of_kind:
            members.append(each)
            rows += len(each.content.rows)
            size += each.size
            if rows >= _BLOCK_ROWS or size >= _BLOCK_BYTES:
                yield Block(members)
                members, rows, size = [], 0, 0
        if members:
            yield Block(members)


def _spread(values: pa.Array, places: NDArray[Any]) -> pa.Array:
    """`values[places]`, with text left as a dictionary so that it is not copied for each row."""
    if values.type != pa.string():
        return values.take(places)
    encoded = values.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices.to_numpy()[places], encoded.dictionary, safe=False)
