import sys
from pathlib import Path

import click

from stocktake.cli.options import with_settings
from stocktake.cli.output import counted, say
from stocktake.settings import Settings


@click.command()
@with_settings
@click.pass_context
def demo(context: click.Context, settings: Settings) -> None:
    """Start the local stack, send it this machine's inventory and read it back."""
    import asyncio
    import shlex
    import shutil

    from stocktake.cli.show import show
    from stocktake.cli.stack import up
    from stocktake.cli.status import wait_for_workers
    from stocktake.sources.host import collect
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
    asyncio.run(wait_for_workers(settings))
    click.echo()
    context.invoke(show, agent=origin.agent_id, tenant=origin.tenant_id, limit=5, **local)

    program = Path(sys.executable).with_name("stocktake")
    command = "stocktake" if shutil.which("stocktake") == str(program) else shlex.quote(str(program))
    click.secho("\nThat came back out of ClickHouse, through the broker and a Faust worker. Next:", bold=True)
    for arguments in (f"show {origin.agent_id} --kind package", "assets", "status", "--help"):
        click.echo(f"  {command} {arguments}")
    click.echo(f"Stop the stack with:\n  {command} down")
