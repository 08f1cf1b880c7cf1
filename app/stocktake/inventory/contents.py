"""What records hold: their items checked, identified and sorted, with duplicates collapsed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

from stocktake.errors import RefusedError
from stocktake.inventory.checks import first_breaches
from stocktake.inventory.columns import Columns, decode_columns
from stocktake.inventory.entries import Entries, distinct_entries, either_side, ranks
from stocktake.inventory.kinds import KINDS, Kind, Type
from stocktake.inventory.record import DELTA, Encoding, Record, violation
from stocktake.inventory.wire import Piece, split_items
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
    for kind, places, columns, counts in _checked_groups(records, refusals):
        kept = np.repeat(good := np.array([place not in refusals for place in places]), counts)
        contents.update(zip(places, _fold(kind, _Items.of(kind, columns, kept), counts * good), strict=True))
    return [refusals.get(place) or contents[place] for place in range(len(records))]


def check_count(record: Record, count: int) -> None:
    if record.mode == DELTA and not count:
        raise violation("items", "must not be empty in a delta")
    if count > (limit := KINDS[record.kind].max_items):
        raise violation("items", f"holds {count:,} items, over the limit of {limit:,} for {record.kind}")


def _checked_groups(
    records: Sequence[Record], refusals: dict[int, RefusedError]
) -> Iterator[tuple[Kind, list[int], Columns, NDArray[np.int64]]]:
    """Decode and check records of one kind and encoding together, since each Arrow call has a fixed cost."""
    alike: defaultdict[tuple[str, Encoding], list[int]] = defaultdict(list)
    for place, record in enumerate(records):
        alike[record.kind, record.encoding].append(place)
    for (name, encoding), members in alike.items():
        for places, items, counts in _split(records, members, refusals):
            columns = decode_columns(KINDS[name], encoding, items)
            for index, refusal in first_breaches(KINDS[name], columns, counts).items():
                refusals[places[index]] = refusal
            yield KINDS[name], places, columns, counts


def _split(
    records: Sequence[Record], members: list[int], refusals: dict[int, RefusedError]
) -> Iterator[tuple[list[int], list[Piece], NDArray[np.int64]]]:
    """Gather the items of some records into groups: the records' places, the items, and how many each has."""
    places: list[int] = []
    counts: list[int] = []
    items: list[Piece] = []
    for place in members:
        try:
            check_count(records[place], len(own := split_items(records[place])))
        except RefusedError as refusal:
            refusals[place] = refusal
        else:
            places.append(place)
            counts.append(len(own))
            items += own[:]
        if places and (len(items) >= _MAX_GROUP_ITEMS or place == members[-1]):
            yield places, items, np.array(counts, np.int64)
            places, counts, items = [], [], []


class _Items(NamedTuple):
    """Checked items as they are stored: enums spelled out, and times in nanoseconds."""

    distinct: pa.Table
    rows: NDArray[np.int64]  # For each item, its place among the distinct.
    times: NDArray[np.int64]  # For each item; 0 where absent.

    @classmethod
    def of(cls, kind: Kind, columns: Columns, kept: NDArray[np.bool_]) -> "_Items":
        rows, used = columns.rows[kept], np.zeros(len(columns.fields[kind.fields[0].name]), np.bool_)
        used[rows] = True
        distinct = {}
        for field in kind.fields if kind.is_identified_by_time else kind.shared_fields:
            column = columns.fields[field.name] if used.all() else columns.fields[field.name].filter(used)
            if field.type is Type.ENUM:
                column = pa.array(["", *field.choices]).take(column)
            distinct[field.name] = _nanoseconds(column) if field.type is Type.TIME else column
        times = np.zeros(len(rows), np.int64)
        if columns.times is not None:
            times = _nanoseconds(columns.times).fill_null(0).to_numpy()[kept]
        return cls(pa.table(distinct), (np.cumsum(used) - 1)[rows], times)


def _nanoseconds(times: pa.Array) -> pa.Array:
    seconds, nanos = times.flatten()
    return pc.add(pc.multiply(seconds, SECOND), nanos)


def _fold(kind: Kind, items: _Items, counts: NDArray[np.int64]) -> list[Content]:
    owners = np.repeat(np.arange(len(counts)), counts)
    while True:
        entries, places = distinct_entries(kind, items.distinct)
        order = np.argsort(owners << 32 | places[items.rows])
        items, owners = _Items(items.distinct, items.rows[order], items.times[order]), owners[order]
        rows = places[items.rows].astype(np.int32)
        id_ranks, variant_ranks = ranks(entries.table)
        same_id = (np.diff(owners) == 0) & (np.diff(id_ranks[rows]) == 0)
        repeats = same_id & (np.diff(variant_ranks[rows]) == 0) if same_id.any() else same_id
        if not repeats.any():
            break
        items, owners = _collapse(items, owners, repeats)

    shares_id = either_side(same_id)
    bounds = np.searchsorted(owners, np.arange(len(counts) + 1)).tolist()
    return [
        Content(entries, rows[start:end], items.times[start:end], shares_id[start:end], listed)
        for (start, end), listed in zip(pairwise(bounds), counts.tolist(), strict=True)
    ]


def _collapse(
    items: _Items, owners: NDArray[np.int64], repeats: NDArray[np.bool_]
) -> tuple[_Items, NDArray[np.int64]]:
    """Merge each run of duplicates field by field. The greatest filled value wins, so order cannot matter."""
    involved = either_side(repeats)
    starts_run = np.concatenate(([True], ~repeats))
    runs = list(pairwise([*np.flatnonzero(starts_run[involved]).tolist(), int(involved.sum())]))

    def merged(values: list[Any]) -> list[Any]:
        return [max(values[start:end], key=_filled_last) for start, end in runs]

    duplicates = items.distinct.take(items.rows[involved]).to_pydict()
    added = pa.table({name: merged(values) for name, values in duplicates.items()}, items.distinct.schema)
    collapsed = _Items(
        pa.concat_tables([items.distinct, added]),
        np.concatenate((items.rows[~involved], len(items.distinct) + np.arange(len(runs)))),
        np.concatenate((items.times[~involved], merged(items.times[involved].tolist()))),
    )
    return collapsed, np.concatenate((owners[~involved], owners[involved & starts_run]))


def _filled_last(value: Any) -> tuple[bool, Any]:
    return bool(value), value or 0
