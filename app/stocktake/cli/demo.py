import sys
from pathlib import Path

import click

from stocktake.cli.options import with_settings
from stocktake.cli.output import say
from stocktake.settings import Settings
from stocktake.text import counted


@click.command()
@with_settings
@click.pass_context
def demo(context: click.Context, settings: Settings) -> None:
    """Start the local stack, and fill it with this machine and a made-up fleet."""
    import asyncio
    import time

    from stocktake.cli.show import show
    from stocktake.cli.stack import up
    from stocktake.cli.status import wait_for_workers
    from stocktake.local.home import Home, load, save
    from stocktake.local.sign_in import owner_link
    from stocktake.sources import demo_fleet
    from stocktake.sources.host import collect
    from stocktake.streams.backdated import publish_backdated
    from stocktake.streams.records import publish_records

    # Always the local stack: a demonstration must not write to servers that the environment names.
    settings = Settings(settings.home)
    local = {"home": str(settings.home), "broker": None, "clickhouse": None, "postgres": None}
    context.invoke(up, home=settings.home, detach=True)

    scans = collect()
    records = [record for scan in scans for record in scan.records]
    origin = records[0].origin
    say("")
    say(f"Sending {counted(sum(scan.item_count for scan in scans), 'item')} found on this machine")
    asyncio.run(publish_records(settings.broker, records))

    # Kept, so that a second run repeats the same history and does not weave another through it.
    now, kept = time.time_ns(), settings.home / "demo-started.json"
    save(kept, started := load(kept, int) or now)
    fleet = list(demo_fleet.records(started, now))
    hosts = counted(len({record.origin.agent_id for record in fleet}), "made-up host")
    say(f"Sending four weeks of history of {hosts}, in the tenant {demo_fleet.TENANT}")
    asyncio.run(publish_backdated(settings.broker, fleet))
    asyncio.run(wait_for_workers(settings))
    asyncio.run(_record_in_registry(settings, demo_fleet.TENANT, now))

    click.echo()
    context.invoke(show, agent=origin.agent_id, tenant=origin.tenant_id, limit=5, **local)
    click.echo("\nThat came back out of ClickHouse, through the broker and a Faust worker.")
    click.secho("\nOpen the pages (this link signs you in):", bold=True)
    click.echo(f"  {owner_link(Home(settings.home))}")
    questions = [
        f"find openssl '{demo_fleet.OLD_OPENSSL}' --first-seen",
        "changes --since 3d",
        "assets --flagged",
    ]
    _suggest("Ask the fleet:", *questions, f"show {origin.agent_id} --kind package", "--help")
    _suggest("Stop the stack with:", "down")


async def _record_in_registry(settings: Settings, tenant: str, now: int) -> None:
    from stocktake.cli.reading import inventory_of
    from stocktake.stores import recording
    from stocktake.stores.postgres.registry import open_registry

    with inventory_of(settings) as inventory:
        async with open_registry(settings.postgres) as registry:
            await recording.record(inventory, registry, [tenant], now)


def _suggest(heading: str, *commands: str) -> None:
    import shlex
    import shutil

    program = Path(sys.executable).with_name("stocktake")
    name = "stocktake" if shutil.which("stocktake") == str(program) else shlex.quote(str(program))
    click.secho(f"\n{heading}", bold=True)
    for arguments in commands:
        click.echo(f"  {name} {arguments}")
