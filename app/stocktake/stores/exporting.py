"""Current items as CSV, JSON Lines or CycloneDX."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from stocktake.batching import batches
from stocktake.errors import InputError
from stocktake.inventory.changes import Entry
from stocktake.inventory.cyclonedx import host_document
from stocktake.inventory.kinds import KINDS, OPERATING_SYSTEM, PACKAGE, Kind
from stocktake.stores.clickhouse.assets import Asset
from stocktake.stores.clickhouse.catalog import MOST_REMEMBERED
from stocktake.stores.clickhouse.holdings import Contents, contents
from stocktake.stores.clickhouse.host import view
from stocktake.stores.clickhouse.hosts import Host, hosts, keys_of
from stocktake.stores.clickhouse.items import items
from stocktake.stores.clickhouse.reads import Inventory, Tenants, read_ahead
from stocktake.stores.listings import Row, describe_scan, stamp
from stocktake.text import csv_cells, csv_lines
from stocktake.times import HOUR, format_time, parse_time

_HOSTS_PER_BATCH = 50  # Memory follows this, and not the size of the fleet.
_HOST_COLUMNS = ("tenant_id", "agent_id", "hostname", "kind", "scanned_at")


def export_items(
    inventory: Inventory,
    tenants: Tenants,
    form: str,
    *,
    agents: Sequence[str] | None = None,
    kind: Kind | None = None,
    seen_within: int | None = None,
) -> Iterator[str]:
    """Yield `csv` or `jsonl` text in whole lines, by kind, tenant and agent."""
    kinds = [kind] if kind else list(KINDS.values())
    shared = ["item_id", *dict.fromkeys(field.name for each in kinds for field in each.shared_fields)]
    times = [each.time_field for each in kinds if each.time_field]
    if form == "csv":
        yield from csv_lines([], [*_HOST_COLUMNS, *shared, *times, "last_seen"])
    for each in kinds:
        assets = hosts(inventory, each, tenants, agents, seen_within=seen_within, retired=True)
        write = _writer(each, form, shared, times)
        size = _HOSTS_PER_BATCH * (1 if each.identity else 100)
        for batch, held in read_ahead(partial(_contents, inventory, each), batches(assets, size)):
            yield from map(write, batch, held)


def export_cyclonedx(inventory: Inventory, asset: Asset) -> dict[str, Any]:
    """Refuses a host whose packages are not all known, since a scanner would take the list for complete."""
    system, packages = (
        view(inventory, asset, kind, first_seen=False) for kind in (OPERATING_SYSTEM, PACKAGE)
    )
    if asset.retired or not packages.is_known or not packages.state:
        cause = "it is retired" if asset.retired else f"packages: {describe_scan(packages)}"
        raise InputError(f"{asset.agent_id} has no complete package list to export ({cause})")
    return host_document(
        asset.tenant_id,
        asset.agent_id,
        asset.hostname,
        packages.state.last_seen,
        next((shown.item for shown in system.items), None),
        [shown.item for shown in packages.items],
    )


def _contents(inventory: Inventory, kind: Kind, batch: Sequence[Host]) -> list[Contents]:
    if kind.has_history:
        return contents(inventory, kind, batch)
    found = []
    for held in items(inventory, kind, keys_of(batch)):
        times = [each.item.pop(kind.time_field or "") for each in held]
        entries = [Entry(each.item_id, each.item) for each in held]
        own_times = [parse_time(text) if text else 0 for text in times]
        found.append(Contents(entries, own_times, [each.last_seen for each in held]))
    return found


def _writer(
    kind: Kind, form: str, shared: Sequence[str], times: Sequence[str]
) -> Callable[[Host, Contents], str]:
    """A line is four pieces, each written once however many lines have it."""
    piece: Callable[[Row, Sequence[str]], str] = csv_cells if form == "csv" else _json_piece
    start, end = ("", "\n") if form == "csv" else ("{", "}\n")
    # Times need no quoting, and nearly every line can have its own.
    if form == "csv":
        before, _, after = "".join(",%" if name == kind.time_field else "," for name in times).partition("%")
        absent = before + after
    else:
        before, after = f',"{kind.time_field}":"', '"'
        absent = f',"{kind.time_field}":null' if kind.time_field else ""

    @lru_cache(maxsize=MOST_REMEMBERED if kind.has_history else 0)
    def fields(entry: Entry) -> str:
        return "," + piece({"item_id": entry.item_id, **entry.item}, shared)

    def write(host: Host, held: Contents) -> str:
        facts = *host.key, host.hostname, kind.name, stamp(host.scanned_at)
        who = start + piece(dict(zip(_HOST_COLUMNS, facts, strict=True)), _HOST_COLUMNS)
        seen = {at: f",{piece({'last_seen': stamp(at)}, ['last_seen'])}{end}" for at in set(held.last_seen)}
        return "".join(
            [
                f"{who}{fields(entry)}{before}{_hour(own // HOUR)}{_past_hour(own % HOUR)}{after}{seen[at]}"
                if own
                else f"{who}{fields(entry)}{absent}{seen[at]}"
                for entry, own, at in zip(*held, strict=True)
            ]
        )

    return write


# The two halves of `format_time`, which repeat where whole times do not.
@lru_cache(maxsize=1 << 16)
def _hour(hour: int) -> str:
    return format_time(hour * HOUR)[:13]


@lru_cache(maxsize=1 << 13)
def _past_hour(instant: int) -> str:
    return format_time(instant)[13:]


def _json_piece(row: Row, _: Sequence[str]) -> str:
    return json.dumps(row, separators=(",", ":"))[1:-1]
