"""Current items as CSV, JSON Lines or CycloneDX."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from stocktake.errors import InputError
from stocktake.inventory.changes import Entry
from stocktake.inventory.cyclonedx import host_document
from stocktake.inventory.kinds import KINDS, OPERATING_SYSTEM, PACKAGE, Kind
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.holdings import Holding, Host
from stocktake.stores.clickhouse.host import view
from stocktake.stores.clickhouse.reads import Asset, Inventory, Tenants
from stocktake.stores.clickhouse.search import heard_from
from stocktake.stores.listings import Row, describe_scan, stamp
from stocktake.text import csv_cell
from stocktake.times import DAY, format_time, parse_time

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
    heard = None if seen_within is None else heard_from(inventory, tenants, seen_within)
    if form == "csv":
        yield ",".join([*_HOST_COLUMNS, *shared, *times, "last_seen"]) + "\n"
    for each in kinds:
        assets = holdings.hosts(inventory, each, tenants, agents)
        assets = [host for host in assets if heard is None or host.key in heard]
        for _, batch in holdings.batches(assets, _HOSTS_PER_BATCH):
            yield from _lines(each, batch, _contents(inventory, each, batch), form, shared, times)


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


def _contents(inventory: Inventory, kind: Kind, batch: Sequence[Host]) -> list[list[Holding]]:
    if kind.has_history:
        return holdings.contents(inventory, kind, batch)
    found: dict[str, list[Holding]] = {host.agent_id: [] for host in batch}
    for held in inventory.items(batch[0].tenant_id, list(found), kind):
        own_time = held.item.pop(kind.time_field or "")
        entry = Entry(held.item_id, held.item)
        found[held.agent_id].append((entry, parse_time(own_time) if own_time else 0, held.last_seen))
    return list(found.values())


def _lines(
    kind: Kind,
    batch: Sequence[Host],
    contents: Sequence[Sequence[Holding]],
    form: str,
    shared: Sequence[str],
    times: Sequence[str],
) -> Iterator[str]:
    """A line is four pieces, each written once however many lines have it."""
    write: Callable[[Row, Sequence[str]], str] = _csv_piece if form == "csv" else _json_piece
    start, end = ("", "\n") if form == "csv" else ("{", "}\n")

    @cache
    def fields(entry: Entry) -> str:
        return write({"item_id": entry.item_id, **entry.item}, shared)

    # Times need no quoting, and nearly every line can have its own.
    if form == "csv":
        around = "".join(",%s" if name == kind.time_field else "," for name in times)
        absent = around.replace("%s", "")
    else:
        around = f',"{kind.time_field}":"%s"'
        absent = f',"{kind.time_field}":null' if kind.time_field else ""

    @cache
    def seen(instant: int) -> str:
        return write({"last_seen": stamp(instant)}, ["last_seen"])

    for host, held in zip(batch, contents, strict=True):
        facts = *host.key, host.hostname, kind.name, stamp(host.scanned_at)
        who = start + write(dict(zip(_HOST_COLUMNS, facts, strict=True)), _HOST_COLUMNS)
        yield "".join(
            [
                f"{who},{fields(entry)}{around % _time(own) if own else absent},{seen(at)}{end}"
                for entry, own, at in held
            ]
        )


def _time(instant: int) -> str:
    """As `format_time`, but from days and times of day, which repeat where whole times do not."""
    return _date(instant // DAY) + _clock(instant % DAY)


@lru_cache(maxsize=1 << 14)
def _date(day: int) -> str:
    return format_time(day * DAY)[:10]


@lru_cache(maxsize=1 << 17)
def _clock(instant: int) -> str:
    return format_time(instant)[10:]


def _csv_piece(row: Row, columns: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow([csv_cell(row.get(column)) for column in columns])
    return text.getvalue()


def _json_piece(row: Row, _: Sequence[str]) -> str:
    return json.dumps(row, separators=(",", ":"))[1:-1]
