"""What records hold: their items checked, identified and sorted, with duplicates collapsed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

from stocktake.errors import RefusedError
from stocktake.inventory.checks import first_breaches
from stocktake.inventory.columns import Columns, from_json, from_protobuf
from stocktake.inventory.entries import Entries, distinct_entries, ranks
from stocktake.inventory.kinds import KINDS, Kind, Type
from stocktake.inventory.record import DELTA, Encoding, Record, violation
from stocktake.inventory.wire import count_items
from stocktake.times import SECOND

# Items can be two bytes each, so only their number bounds what a call decodes at once.
_MAX_GROUP_ITEMS = 400_000


class Content(Struct, gc=False):
    """One record's rows, in the order of `item_id` and variant: 13 bytes each, beside shared entries."""

    entries: Entries
    rows: NDArray[np.int32]  # Places among the entries.
    times: NDArray[np.int64]  # The kind's time field; 0 where absent.
    shares_id: NDArray[np.bool_]  # Whether the record holds other variants under the row's id.
    listed: int  # How many items the record listed, duplicates included.


def check_items(records: Sequence[Record]) -> list[RefusedError | None]:
    """Apply the item rules to records whose envelopes passed."""
    refusals: dict[int, RefusedError] = {}
    for _ in _checked_groups(records, refusals):
        pass
    return [refusals.get(place) for place in range(len(records))]


def decode_contents(records: Sequence[Record]) -> list[Content | RefusedError]:
    """Return each record's content, or the first rule that its items break. Envelopes must have passed."""
    refusals: dict[int, RefusedError] = {}
    contents: dict[int, Content] = {}
    for kind, places, columns in _checked_groups(records, refusals):
        items, counts = pa.table(columns.fields), columns.counts
        if not (good := np.array([place not in refusals for place in places])).all():
            items, counts = items.filter(np.repeat(good, counts)), counts * good
        contents.update(zip(places, _fold(kind, _stored_form(kind, items), counts), strict=True))
    return [refusals.get(place) or contents[place] for place in range(len(records))]


def check_count(record: Record, count: int) -> None:
    if record.mode == DELTA and not count:
        raise violation("items", "must not be empty in a delta")
    if count > (limit := KINDS[record.kind].max_items):
        raise violation("items", f"holds {count:,} items, over the limit of {limit:,} for {record.kind}")


def _checked_groups(
    records: Sequence[Record], refusals: dict[int, RefusedError]
) -> Iterator[tuple[Kind, list[int], Columns]]:
    """Decode and check records of one kind and encoding together, since each Arrow call has a fixed cost."""
    groups: defaultdict[tuple[str, Encoding, int], list[int]] = defaultdict(list)
    total = 0
    for place, record in enumerate(records):
        try:
            check_count(record, count := count_items(record))
        except RefusedError as refusal:
            refusals[place] = refusal
        else:
            total += count
            groups[record.kind, record.encoding, total // _MAX_GROUP_ITEMS].append(place)
    for (name, encoding, _), places in groups.items():
        decode = from_json if encoding is Encoding.JSON else from_protobuf
        columns = decode(KINDS[name], [records[place].items for place in places])
        for index, refused in (first_breaches(KINDS[name], columns) | columns.refusals).items():
            refusals[places[index]] = refused
        yield KINDS[name], places, columns


def _stored_form(kind: Kind, items: pa.Table) -> pa.Table:
    """Spell enums out, and count times in nanoseconds."""
    stored = {}
    for field in kind.fields:
        column = items.column(field.name)
        if field.type is Type.ENUM:
            column = pa.array(["", *field.choices]).take(column)
        elif field.type is Type.TIME:
            seconds, nanos = column.flatten()
            column = pc.add(pc.multiply(seconds, SECOND), nanos)
        stored[field.name] = column
    return pa.table(stored)


def _fold(kind: Kind, items: pa.Table, counts: NDArray[np.int64]) -> list[Content]:
    owners = np.repeat(np.arange(len(counts)), counts)
    while True:
        entries, places = distinct_entries(kind, items)
        order = np.argsort(owners << 32 | places)
        rows, owners = places[order].astype(np.int32), owners[order]
        id_ranks, variant_ranks = ranks(entries.table)
        same_id = (np.diff(owners) == 0) & (np.diff(id_ranks[rows]) == 0)
        repeats = same_id & (np.diff(variant_ranks[rows]) == 0) if same_id.any() else same_id
        if not repeats.any():
            break
        items, owners = _collapse(items.take(order), owners, repeats)

    times = np.zeros(len(rows), np.int64)
    if kind.time_field:
        times = items.column(kind.time_field).fill_null(0).to_numpy()[order]
    shares_id = _either_side(same_id)
    bounds = np.searchsorted(owners, np.arange(len(counts) + 1)).tolist()
    return [
        Content(entries, rows[start:end], times[start:end], shares_id[start:end], listed)
        for (start, end), listed in zip(pairwise(bounds), counts.tolist(), strict=True)
    ]


def _collapse(
    items: pa.Table, owners: NDArray[np.int64], repeats: NDArray[np.bool_]
) -> tuple[pa.Table, NDArray[np.int64]]:
    """Merge each run of duplicates field by field. The greatest filled value wins, so order cannot matter."""
    involved = _either_side(repeats)
    starts_run = np.concatenate(([True], ~repeats))
    duplicates = items.filter(involved).to_pylist()
    bounds = [*np.flatnonzero(starts_run[involved]).tolist(), len(duplicates)]
    merged = [
        {
            name: max((item[name] for item in duplicates[start:end]), key=_filled_last)
            for name in items.column_names
        }
        for start, end in pairwise(bounds)
    ]
    return (
        pa.concat_tables([items.filter(~involved), pa.Table.from_pylist(merged, items.schema)]),
        np.concatenate((owners[~involved], owners[involved & starts_run])),
    )


def _filled_last(value: Any) -> tuple[bool, Any]:
    return bool(value), value or 0


def _either_side(pairs: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """From a mark on each pair of neighbours, mark the rows that are in a marked pair."""
    marks = np.zeros(len(pairs) + 1, np.bool_)
    marks[1:] |= pairs
    marks[:-1] |= pairs
    return marks
