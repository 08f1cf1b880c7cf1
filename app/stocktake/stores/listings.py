"""Answers as flat rows with the record's field names, the same on the command line and on the web.

A row may hold more than its `*_columns`, which are what CSV shows: `scan_age` and `summary` are for people.
"""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from stocktake.inventory.changes import ADDED, CHANGED, REMOVED, Difference, name_of
from stocktake.inventory.kinds import Item, Kind
from stocktake.inventory.question import VERSION_FIELDS
from stocktake.stores.clickhouse.assets import Asset
from stocktake.stores.clickhouse.first_seen import FirstSeen
from stocktake.stores.clickhouse.history import Change
from stocktake.stores.clickhouse.host import Comparison, KindView
from stocktake.stores.clickhouse.hosts import Host
from stocktake.stores.clickhouse.items import HeldItem
from stocktake.stores.clickhouse.search import Answer, Match, Spread
from stocktake.stores.clickhouse.trust import Assessed
from stocktake.text import cell, counted
from stocktake.times import SECOND, format_age, format_time

Row = dict[str, Any]

_WHO = ("tenant_id", "agent_id", "hostname")
_ASSET_FACTS = (*_WHO, "ip", "os", "architecture")
_DIFFERENCE = ("kind", "change", "name", "architecture", "manager", "fields", "before", "after", "item_id")
FIRST_SEEN_COLUMNS = (
    "first_seen",
    "first_seen_or_before",
    "version_first_seen",
    "version_first_seen_or_before",
)
ASSET_COLUMNS = (*_ASSET_FACTS, "last_seen", "received_at", "retired", "scanned_at", "flags", "warnings")
HOST_COLUMNS = (*_WHO, "status", "scanned_at")
SPREAD_COLUMNS = ("name", "version", "manager", "status", "hosts", "oldest_seen")
CHANGE_COLUMNS = ("at", *_WHO, *_DIFFERENCE, "previous_at")
DIFF_COLUMNS = (*_DIFFERENCE, "first_scanned_at", "second_scanned_at")
MATCH, INCOMPARABLE, MISSING, UNKNOWN = "match", "incomparable", "missing", "unknown"

_formatted = lru_cache(maxsize=1 << 14)(format_time)


def stamp(instant: int | None) -> str | None:
    return None if instant is None else _formatted(instant)


def age(instant: int | None) -> str:
    return "never" if instant is None else format_age(time.time_ns() - instant)


def field_columns(kinds: Iterable[Kind]) -> list[str]:
    return list(dict.fromkeys(field.name for kind in kinds for field in kind.fields))


def match_columns(kind: Kind) -> list[str]:
    fields = [field.name for field in (kind.shared_fields if kind.has_history else kind.fields)]
    return [
        *_WHO,
        "kind",
        *fields,
        "status",
        "matched",
        "compared_version",
        "item_id",
        "last_seen",
        "scanned_at",
    ]


def item_columns(kinds: Iterable[Kind]) -> list[str]:
    fields = field_columns(kinds)
    return [*_WHO[:2], "kind", "item_id", *fields, "last_seen", "current", "scanned_at", *FIRST_SEEN_COLUMNS]


def asset_row(assessed: Assessed) -> Row:
    """`scanned_at` is the oldest of the kinds' last full scans, so no answer about the asset is older."""
    asset = assessed.asset
    lines = [state.scanned_at for state in asset.kinds.values() if state.scanned_at is not None]
    return (
        {name: getattr(asset, name) for name in _ASSET_FACTS}
        | {
            "last_seen": stamp(asset.last_seen),
            "received_at": stamp(asset.received_at),
            "retired": asset.retired,
        }
        | _scan(min(lines, default=None))
        | {"flags": list(dict.fromkeys(flag.code for flag in assessed.flags))}
        | {"warnings": "; ".join(flag.detail for flag in assessed.flags), "heard": age(asset.received_at)}
    )


def match_row(answer: Answer, match: Match) -> Row:
    entry, verdict, sightings = match.entry, match.verdict, answer.sightings
    return {
        **_who(match.host),
        "kind": answer.question.kind.name,
        **entry.item,
        "status": MATCH if verdict.comparable else INCOMPARABLE,
        "matched": verdict.matched,
        "compared_version": verdict.version,
        "item_id": entry.item_id,
        "last_seen": stamp(match.last_seen),
        **_scan(match.host.scanned_at),
        **(_first_seen(sightings.of(match.host.key, entry.item_id, entry.item)) if sightings else {}),
    }


def missing_rows(answer: Answer) -> list[Row]:
    return [_host_row(host, MISSING if certain else INCOMPARABLE) for host, certain in answer.missing()]


def unknown_rows(answer: Answer) -> list[Row]:
    return [_host_row(host, UNKNOWN) for host in answer.unknown]


def spread_row(spread: Spread) -> Row:
    row = {name: getattr(spread, name) for name in ("name", "version", "manager", "hosts")}
    status = MATCH if spread.comparable else INCOMPARABLE
    return row | {
        "status": status,
        "oldest_seen": stamp(spread.oldest_seen),
        "oldest": age(spread.oldest_seen),
    }


def coverage(answer: Answer) -> str:
    """Say how much of the fleet the answer speaks for."""
    managers = ", ".join(f"{name or 'no manager'} {hosts:,}" for name, hosts in answer.managers.items())
    text = f"Searched {counted(len(answer.searched), 'asset')}{f' ({managers})' if managers else ''}"
    text += f"; {len(answer.unknown):,} unknown."
    if answer.searched:
        text += f" Oldest scan: {age(min(host.line for host in answer.searched))}."
    return text


def item_row(shown: KindView, held: HeldItem) -> Row:
    return {
        "tenant_id": shown.asset.tenant_id,
        "agent_id": shown.asset.agent_id,
        "kind": shown.kind.name,
        "item_id": held.item_id,
        **held.item,
        "last_seen": stamp(held.last_seen),
        "current": held.is_current,
        **_scan(shown.state.scanned_at if shown.state else None),
        **_first_seen(shown.first_seen(held)),
    }


def describe_scan(shown: KindView) -> str:
    """Say how many items there are, and how far to trust that."""
    state, items = shown.state, counted(sum(each.is_current for each in shown.items), "item")
    if state is None:
        return "never reported" if shown.kind.name not in shown.asset.kinds else "unknown at that time"
    if state.retired:
        return "not reported since the asset was retired"
    if state.scanned_at is None:
        return f"{items}, never fully scanned"
    when = f"{format_time(state.scanned_at // SECOND * SECOND)} ({age(state.scanned_at)})"
    if state.expired:
        return f"unknown, because its last full scan, at {when}, has expired"
    return f"{items}, last fully scanned {when}"


def change_row(change: Change) -> Row:
    step = change.step
    times = {"at": stamp(step.at), "previous_at": stamp(step.previous_at), "scan_age": age(step.at)}
    return _who(change.host) | _difference(change.kind, change.difference) | times


def diff_rows(comparisons: Iterable[Comparison]) -> Iterator[Row]:
    """`before` is the first asset's and `after` the second's, so only the second has what is `added`."""
    for each in comparisons:
        first, second = (side.state.scanned_at if side.state else None for side in (each.first, each.second))
        times = {"first_scanned_at": stamp(first), "second_scanned_at": stamp(second)}
        yield from (_difference(each.first.kind, difference) | times for difference in each.differences)


def _who(host: Host | Asset) -> Row:
    return {"tenant_id": host.tenant_id, "agent_id": host.agent_id, "hostname": host.hostname}


def _scan(scanned_at: int | None) -> Row:
    return {"scanned_at": stamp(scanned_at), "scan_age": age(scanned_at)}


def _host_row(host: Host, status: str) -> Row:
    return _who(host) | {"status": status} | _scan(host.scanned_at)


def _first_seen(seen: FirstSeen | None) -> Row:
    if seen is None:
        return dict.fromkeys(FIRST_SEEN_COLUMNS)
    values = stamp(seen.item.at), seen.item.or_before, stamp(seen.version.at), seen.version.or_before
    return dict(zip(FIRST_SEEN_COLUMNS, values, strict=True))


def first_seen_text(row: Row, column: str = "first_seen") -> str:
    """A day for people, from `first_seen` or `version_first_seen`."""
    return (
        f"{'on or before ' if row[f'{column}_or_before'] else ''}{row[column][:10]}"
        if row.get(column)
        else ""
    )


def _difference(kind: Kind, difference: Difference) -> Row:
    """`before` and `after` are the version if that changed or the item came or went, and else what did."""
    item, version = difference.item, VERSION_FIELDS.get(kind.name)
    if version and (
        not difference.fields or (version in difference.fields and "name" not in difference.fields)
    ):
        fields: tuple[str, ...] = (version,)
    else:
        steady = (field.name for field in kind.fields if not field.restless and field.name != "name")
        fields = difference.fields or tuple(name for name in steady if item[name])

    def side(held: Item | None) -> str | None:
        if held is None:
            return None
        if fields == (version,):
            return str(held[fields[0]])
        return "; ".join(f"{name}={cell(held[name])}" for name in fields)

    before, after = side(difference.before), side(difference.after)
    return {
        "kind": kind.name,
        "item_id": difference.item_id,
        **{field.name: item[field.name] for field in kind.shared_fields},
        "name": name_of(item),
        "change": difference.change,
        "fields": list(difference.fields),
        "before": before,
        "after": after,
        **{f"before_{name}": (difference.before or {})[name] for name in difference.fields},
        "summary": {ADDED: after, REMOVED: before, CHANGED: f"{before} -> {after}"}[difference.change],
    }
