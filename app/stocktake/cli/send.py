from typing import TYPE_CHECKING

import click

from stocktake.cli.gateway_options import gateway_options
from stocktake.cli.options import with_settings
from stocktake.cli.output import say
from stocktake.errors import InputError
from stocktake.text import counted
from stocktake.tuning import tune_for_streaming

if TYPE_CHECKING:
    from pathlib import Path

    from stocktake.settings import Settings


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@click.option("--agent", help="For records that name no agent.")
@click.option("--tenant", help="For records that name no tenant. Default: default.")
@gateway_options
@with_settings
def send(
    settings: "Settings",
    files: tuple[str, ...],
    agent: str | None,
    tenant: str | None,
    gateway: str | None,
    credentials: "Path | None",
) -> None:
    """Publish records from files, or from standard input (-).

    A file holds JSON Lines, one JSON record or an array of them, and may be gzipped. The good records are
    sent and the bad ones named.
    """
    tune_for_streaming()

    import asyncio

    from stocktake.cli.sending import Tally, send_files, to_broker, to_gateway
    from stocktake.sources.outbox import Outbox

    async def run() -> Tally:
        route = to_gateway(gateway, credentials) if credentials and gateway else to_broker(settings.broker)
        async with route as (deliver, only_agent):
            return await send_files(files, Outbox(agent=agent, tenant=tenant, only_agent=only_agent), deliver)

    tally = asyncio.run(run())
    say(f"Sent {counted(tally.sent, 'record')}.")
    if tally.refused:
        raise InputError(f"{counted(tally.refused, 'record')} refused")


@click.command()
@click.argument("agent")
@click.option("--tenant", help="Needed only if several tenants have this agent.")
@with_settings
def retire(settings: "Settings", agent: str, tenant: str | None) -> None:
    """Take an asset out of listings and searches, until it reports again."""
    import asyncio
    import time

    from stocktake.cli.reading import inventory_of, tenants
    from stocktake.inventory.compose import retirement, tidy_host
    from stocktake.inventory.record import Origin
    from stocktake.stores.clickhouse.assets import asset_named
    from stocktake.streams.records import publish_records

    with inventory_of(settings) as inventory:
        asset = asset_named(inventory, agent, tenants(tenant))
    origin = Origin(asset.tenant_id, agent, tidy_host(asset.hostname, asset.ip, asset.os, asset.architecture))
    # The asset's clock may have been ahead of ours, and the retirement must come after its last word.
    asyncio.run(
        publish_records(settings.broker, retirement(origin, max(time.time_ns(), asset.last_seen + 1)))
    )
    say(f"Retired {agent}.")
