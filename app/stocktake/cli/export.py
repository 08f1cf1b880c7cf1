from typing import IO, TYPE_CHECKING

import click

from stocktake.cli.filters import kind_filter, seen_within_filter
from stocktake.cli.options import tenant_filter, with_settings

if TYPE_CHECKING:
    from stocktake.settings import Settings


@click.command()
@click.argument("agent", required=False)
@click.option("--agent", "named", metavar="AGENT", help="The same as the argument.")
@click.option(
    "--format", "form", type=click.Choice(["csv", "jsonl", "cyclonedx"]), default="csv", help="Default: csv."
)
@click.option(
    "--output",
    type=click.File("w", encoding="utf-8", lazy=True),
    default="-",
    help="Default: standard output.",
)
@kind_filter
@seen_within_filter
@tenant_filter
@with_settings
def export(
    settings: "Settings",
    agent: str | None,
    named: str | None,
    form: str,
    output: IO[str],
    kind_name: str | None,
    seen_within: int | None,
    tenant: str | None,
) -> None:
    """Write what the fleet or one asset has as CSV, JSON Lines or CycloneDX."""
    import json

    from stocktake.cli.reading import inventory_of, kind_named, tenants
    from stocktake.stores.clickhouse.assets import asset_named
    from stocktake.stores.exporting import export_cyclonedx, export_items

    if agent is not None and named is not None:
        raise click.UsageError("name one agent, as the argument or with --agent")
    agent = named if agent is None else agent
    if form == "cyclonedx" and (agent is None or kind_name or seen_within is not None):
        raise click.UsageError(
            "CycloneDX describes one whole host: name an AGENT, and no --kind or --seen-within"
        )
    with inventory_of(settings) as inventory:
        asset = None if agent is None else asset_named(inventory, agent, tenants(tenant))
        if asset and form == "cyclonedx":
            text = json.dumps(export_cyclonedx(inventory, asset), indent=2)
            output.write(f"{text}\n")
            return
        pieces = export_items(
            inventory,
            [asset.tenant_id] if asset else tenants(tenant),
            form,
            agents=[asset.agent_id] if asset else None,
            kind=kind_named(kind_name),
            seen_within=seen_within,
        )
        output.writelines(pieces)
