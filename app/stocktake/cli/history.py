from typing import TYPE_CHECKING

import click

from stocktake.cli.filters import kind_filter, retired_filter, seen_within_filter
from stocktake.cli.options import TIME, format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, print_table, say
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.settings import Settings


@click.command()
@click.option("--agent", help="Only this asset. Default: the whole fleet.")
@click.option(
    "--since", type=TIME, help="Such as 2027-01-02T10:00:00Z, 2027-01-02 or 7d. Default: all that is kept."
)
@click.option("--until", type=TIME, help="Default: now.")
@kind_filter
@seen_within_filter
@retired_filter
@tenant_filter
@format_option
@with_settings
def changes(
    settings: "Settings",
    agent: str | None,
    since: int | None,
    until: int | None,
    kind_name: str | None,
    seen_within: int | None,
    retired: bool,
    tenant: str | None,
    form: str,
) -> None:
    """List what was added, removed or changed, oldest first."""
    from stocktake.cli.reading import inventory_of, kind_named, tenants, who_columns
    from stocktake.stores.clickhouse import history
    from stocktake.stores.clickhouse.assets import asset_named, assets
    from stocktake.stores.listings import CHANGE_COLUMNS, change_row

    if since is not None and until is not None and since > until:
        raise click.UsageError("--since is after --until")
    with inventory_of(settings) as inventory:
        if agent is not None and not assets(inventory, tenants(tenant), [agent]):
            asset_named(inventory, agent, tenants(tenant))  # Says that there is none.
        found = history.changes(
            inventory,
            tenants(tenant),
            since or 0,
            until=until,
            agents=None if agent is None else [agent],
            kind=kind_named(kind_name),
            seen_within=seen_within,
            retired=retired or agent is not None,
        )
    rows = map(change_row, sorted(found, key=lambda change: change.step.at))
    if form != "table":
        print_listing(rows, CHANGE_COLUMNS, form)
        return
    shown = [row | {"at": f"{row['at'][:19]}Z"} for row in rows]
    print_table(shown, ["at", "scan_age", *who_columns(shown), "kind", "change", "name", "summary"])
    say(f"{counted(len(found), 'change')} on {counted(len({each.host for each in found}), 'asset')}.")


@click.command()
@click.argument("first")
@click.argument("second")
@kind_filter
@click.option("--tenant", help="Needed only if several tenants have one of these agents.")
@format_option
@with_settings
def diff(
    settings: "Settings", first: str, second: str, kind_name: str | None, tenant: str | None, form: str
) -> None:
    """Compare what two assets have.

    What only SECOND has is `added`, and what only FIRST has is `removed`.
    """
    from stocktake.cli.reading import inventory_of, kind_named, tenants
    from stocktake.stores.clickhouse.assets import asset_named
    from stocktake.stores.clickhouse.history import with_history
    from stocktake.stores.clickhouse.host import compare
    from stocktake.stores.listings import DIFF_COLUMNS, age, diff_rows

    kinds = with_history(kind_named(kind_name))
    with inventory_of(settings) as inventory:
        one, other = (asset_named(inventory, agent, tenants(tenant)) for agent in (first, second))
        comparisons = compare(inventory, one, other, kinds)
    rows = list(diff_rows(comparisons))
    if form == "table":
        sides = [row | {"first": _side(row["before"]), "second": _side(row["after"])} for row in rows]
        print_table(sides, ["kind", "change", "name", "first", "second"])
    else:
        print_listing(rows, DIFF_COLUMNS, form)
    for each in comparisons:
        pair = each.first, each.second
        if unknown := [side.asset.agent_id for side in pair if not side.is_known]:
            say(f"{each.first.kind.name}: not compared, for lack of a full scan of {' and '.join(unknown)}.")
        else:
            ages = " and ".join(age(side.state.scanned_at) for side in pair if side.state)
            say(f"{each.first.kind.name}: {counted(len(each.differences), 'difference')}; scanned {ages}.")
    if not comparisons:
        say("Neither asset has reported anything to compare.")


def _side(value: str | None) -> str:
    return "-" if value is None else value or "present"
