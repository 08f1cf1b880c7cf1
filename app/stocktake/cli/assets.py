from typing import TYPE_CHECKING

import click

from stocktake.cli.options import format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, say

if TYPE_CHECKING:
    from stocktake.settings import Settings

_COLUMNS = (
    "tenant_id",
    "agent_id",
    "hostname",
    "ip",
    "os",
    "architecture",
    "last_seen",
    "received_at",
    "retired",
)


@click.command()
@tenant_filter
@click.option("--retired", is_flag=True, help="Include retired assets.")
@format_option
@with_settings
def assets(settings: "Settings", tenant: str | None, retired: bool, form: str) -> None:
    """List the machines that have reported."""
    from stocktake.cli.reading import inventory_of, tenants
    from stocktake.times import format_time

    with inventory_of(settings) as inventory:
        found = [asset for asset in inventory.assets(tenants(tenant)) if retired or not asset.retired]
    rows = [
        {name: getattr(asset, name) for name in _COLUMNS}
        | {"last_seen": format_time(asset.last_seen), "received_at": format_time(asset.received_at)}
        for asset in found
    ]
    print_listing(rows, _COLUMNS, form)
    if not rows:
        say("No assets. Send this machine with: stocktake collect | stocktake send -")
