from typing import TYPE_CHECKING

import click

from stocktake.cli.options import KIND, format_option, with_settings
from stocktake.cli.output import counted, print_listing, print_table
from stocktake.text import printable

if TYPE_CHECKING:
    from stocktake.settings import Settings
    from stocktake.stores.clickhouse.reads import KindState


@click.command()
@click.argument("agent")
@click.option(
    "--kind", "kind_name", type=KIND, metavar="KIND", help=f"Only one of: {', '.join(KIND.choices)}."
)
@click.option("--tenant", help="Needed only if several tenants have this agent.")
@click.option("--retired", is_flag=True, help="Include items that are gone, with when they were last seen.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many items of each kind.")
@format_option
@with_settings
def show(
    settings: "Settings",
    agent: str,
    kind_name: str | None,
    tenant: str | None,
    retired: bool,
    limit: int | None,
    form: str,
) -> None:
    """Show what one asset has."""
    from stocktake.cli.reading import inventory_of, tenants
    from stocktake.inventory.kinds import KINDS
    from stocktake.times import format_time

    kinds = [KINDS[kind_name]] if kind_name else list(KINDS.values())
    with inventory_of(settings) as inventory:
        asset = inventory.asset(agent, tenants(tenant))
        listed = {}
        for kind in kinds:
            line = state.scanned_at if (state := asset.kinds.get(kind.name)) else None
            listed[kind] = [
                {"tenant_id": asset.tenant_id, "agent_id": agent, "kind": kind.name, "item_id": held.item_id}
                | held.item
                | {"last_seen": format_time(held.last_seen), "current": held.is_current}
                | {"scanned_at": None if line is None else format_time(line)}
                for held in (inventory.items(asset.tenant_id, [agent], kind, gone=retired) if state else ())
            ]

    if form != "table":
        fields = dict.fromkeys(field.name for kind in kinds for field in kind.fields)
        columns = ["tenant_id", "agent_id", "kind", "item_id", *fields, "last_seen", "current", "scanned_at"]
        print_listing((row for rows in listed.values() for row in rows[:limit]), columns, form)
        return
    facts = [asset.hostname, asset.ip, f"tenant {asset.tenant_id}", "retired" if asset.retired else ""]
    click.secho(printable(f"{agent} ({', '.join(filter(None, facts))})"), bold=True)
    for kind, rows in listed.items():
        current = sum(row["current"] for row in rows)
        click.echo(f"\n{click.style(kind.name, fg='cyan')}: {_describe(asset.kinds.get(kind.name), current)}")
        print_table(
            rows[:limit],
            [field.name for field in kind.fields] + (["current", "last_seen"] if retired else []),
        )
        if limit and len(rows) > limit:
            click.secho(f"... and {len(rows) - limit:,} more", dim=True)


def _describe(state: "KindState | None", count: int) -> str:
    import time

    from stocktake.times import SECOND, format_age, format_time

    if state is None:
        return "never reported"
    if state.scanned_at is None:
        return f"{counted(count, 'item')}, never fully scanned"
    when = f"{format_time(state.scanned_at // SECOND * SECOND)} ({format_age(time.time_ns() - state.scanned_at)})"
    if state.expired:
        return f"unknown, because its last full scan, at {when}, has expired"
    return f"{counted(count, 'item')}, last fully scanned {when}"
