from typing import TYPE_CHECKING

import click

from stocktake.cli.filters import kind_filter
from stocktake.cli.options import TIME, format_option, with_settings
from stocktake.cli.output import print_listing, print_table, say
from stocktake.text import printable

if TYPE_CHECKING:
    from stocktake.settings import Settings
    from stocktake.stores.clickhouse.host import KindView


@click.command()
@click.argument("agent")
@kind_filter
@click.option("--at", type=TIME, help="What it had then, such as 2027-01-02T10:00:00Z, 2027-01-02 or 7d.")
@click.option("--tenant", help="Needed only if several tenants have this agent.")
@click.option("--retired", is_flag=True, help="Include items that are gone, with when they were last seen.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many items of each kind.")
@format_option
@with_settings
def show(
    settings: "Settings",
    agent: str,
    kind_name: str | None,
    at: int | None,
    tenant: str | None,
    retired: bool,
    limit: int | None,
    form: str,
) -> None:
    """Show what one asset has, or had."""
    from functools import partial

    from stocktake.cli.reading import inventory_of, kind_named, tenants
    from stocktake.inventory.kinds import KINDS
    from stocktake.stores.clickhouse.assets import asset_named
    from stocktake.stores.clickhouse.history import with_history
    from stocktake.stores.clickhouse.host import view
    from stocktake.stores.clickhouse.reads import together
    from stocktake.stores.clickhouse.trust import assess
    from stocktake.stores.listings import describe_scan, item_columns, item_row
    from stocktake.times import SECOND, format_time

    if retired and at is not None:
        raise click.UsageError("--retired cannot be used with --at")
    only = kind_named(kind_name)
    kinds = with_history(only) if at is not None else [only] if only else list(KINDS.values())
    with inventory_of(settings) as inventory:
        asset = asset_named(inventory, agent, tenants(tenant))
        views = together(*(partial(view, inventory, asset, kind, at=at, gone=retired) for kind in kinds))
        assessed = assess(inventory, [asset.tenant_id], [agent]) if form == "table" else []

    if form != "table":
        rows = (item_row(each, held) for each in views for held in each.items[:limit])
        print_listing(rows, item_columns(kinds), form)
        if at is not None and not any(each.state for each in views):
            say(f"{agent}: {describe_scan(views[0])}")
        return
    facts = [asset.hostname, asset.ip, f"tenant {asset.tenant_id}", "retired" if asset.retired else ""]
    when = "" if at is None else f" at {format_time(at // SECOND * SECOND)}"
    click.secho(printable(f"{agent} ({', '.join(filter(None, facts))}){when}"), bold=True)
    for flag in (flag for each in assessed for flag in each.flags):
        click.secho(printable(f"warning: {flag.detail}"), fg="yellow")
    for each in views:
        _print_kind(each, limit, gone=retired)


def _print_kind(shown: "KindView", limit: int | None, *, gone: bool) -> None:
    from stocktake.stores.listings import describe_scan, first_seen_text, item_row

    rows = [item_row(shown, held) for held in shown.items[:limit]]
    click.echo(f"\n{click.style(shown.kind.name, fg='cyan')}: {describe_scan(shown)}")
    print_table(
        [row | {"first_seen": first_seen_text(row)} for row in rows],
        [*(field.name for field in shown.kind.fields), "first_seen", *(["current", "last_seen"] * gone)],
    )
    if more := len(shown.items) - len(rows):
        click.secho(f"... and {more:,} more", dim=True)
