from typing import TYPE_CHECKING

import click

from stocktake.cli.filters import retired_filter, seen_within_filter
from stocktake.cli.options import DURATION, format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, print_table, say
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.settings import Settings


@click.command()
@tenant_filter
@seen_within_filter
@retired_filter
@click.option("--flagged", is_flag=True, help="Only assets whose answers there is a reason to distrust.")
@click.option("--silent-after", type=DURATION, help="Flag assets not heard from for this long. Default: 2d.")
@format_option
@with_settings
def assets(
    settings: "Settings",
    tenant: str | None,
    seen_within: int | None,
    retired: bool,
    flagged: bool,
    silent_after: int | None,
    form: str,
) -> None:
    """List the machines that have reported, and which to distrust."""
    from stocktake.cli.reading import inventory_of, tenants, who_columns
    from stocktake.stores.clickhouse.trust import SILENT_AFTER, assess
    from stocktake.stores.listings import ASSET_COLUMNS, asset_row

    with inventory_of(settings) as inventory:
        found = assess(
            inventory,
            tenants(tenant),
            seen_within=seen_within,
            retired=retired,
            silent_after=SILENT_AFTER if silent_after is None else silent_after,
        )
    rows = [asset_row(each) for each in found if each.flags or not flagged]
    if form == "table":
        shown = [row | {"warnings": "retired" if row["retired"] else row["warnings"]} for row in rows]
        facts = ["ip", "os", "architecture", "heard", "scan_age", "warnings"]
        print_table(shown, ["tenant_id", *who_columns(rows, with_tenant=False), *facts])
    else:
        print_listing(rows, ASSET_COLUMNS, form)
    if not found and seen_within is None:
        say("No assets. Send this machine with: stocktake collect | stocktake send -")
    elif form == "table":
        say(f"{counted(len(found), 'asset')}, {sum(bool(each.flags) for each in found):,} flagged.")
