"""`stocktake agent run`, the one command of the group that runs on an endpoint."""

from pathlib import Path

import click

from stocktake.cli.gateway_options import gateway_options
from stocktake.cli.options import DIRECTORY, DURATION, KIND, home_directory
from stocktake.cli.output import say
from stocktake.text import counted


@click.command()
@gateway_options
@click.option("--once", is_flag=True, help="Collect and send once, then exit.")
@click.option("--interval", type=DURATION, default="1h", show_default=True, help="Between collections.")
@click.option("--spool", metavar="DIR", type=DIRECTORY, help="For unsent scans. Default: in the home.")
@click.option("--spool-size", metavar="MIB", type=click.IntRange(1), default=64, show_default=True)
@click.option("--kind", "kinds", type=KIND, multiple=True, help="Only these kinds. Default: all.")
@click.option("--root", metavar="DIR", type=DIRECTORY, help="Read this file tree instead of the machine.")
@click.option("--command-lines", is_flag=True, help="Include those of processes. They may hold secrets.")
@click.option("--home", metavar="DIR", envvar="STOCKTAKE_HOME", show_envvar=True, help="Holds the spool.")
def run(
    home: str | None,
    gateway: str | None,
    credentials: Path | None,
    once: bool,
    interval: int,
    spool: Path | None,
    spool_size: int,
    kinds: tuple[str, ...],
    root: Path | None,
    command_lines: bool,
) -> None:
    """Keep a gateway told what is on this machine."""
    import asyncio
    import logging

    from stocktake.errors import UnavailableError
    from stocktake.gateway.client import GatewayClient
    from stocktake.gateway.endpoint import Endpoint
    from stocktake.gateway.spool import Spool
    from stocktake.logs import start_logging
    from stocktake.sources.host import Scan, collect
    from stocktake.times import SECOND

    if not (credentials and gateway):
        raise click.UsageError("give --credentials, the directory that `agent enroll` wrote")
    if not interval:
        raise click.BadParameter("must be longer than that", param_hint="--interval")

    def connect() -> GatewayClient:
        return GatewayClient(gateway, credentials)

    def scan(agent_id: str, at: int) -> list[Scan]:
        return collect(root=root, agent=agent_id, collected_at=at, kinds=kinds, command_lines=command_lines)

    directory = spool or home_directory(home) / "spool" / connect().agent_id
    with Spool(directory, spool_size << 20) as opened:
        endpoint = Endpoint(connect, scan, opened, say if once else logging.getLogger(__name__).warning)
        if not once:
            start_logging()
            asyncio.run(endpoint.run_until_stopped(interval / SECOND))
            return
        try:
            outcome = asyncio.run(endpoint.run_once())
        except UnavailableError as error:
            error.add_note(f"{directory} keeps {counted(len(opened.waiting()), 'scan')} for the next run.")
            raise
    say(f"Sent {counted(outcome.sent, 'scan')}; {counted(outcome.unchanged, 'kind')} had not changed.")
    if outcome.problems:
        raise SystemExit(1)
