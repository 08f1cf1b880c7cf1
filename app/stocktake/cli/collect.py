"""`stocktake collect`."""

import click

from stocktake.cli.options import KIND, TIME
from stocktake.cli.output import say


@click.command()
@click.option(
    "--root",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="Read a mounted disk or an unpacked image instead of this machine.",
)
@click.option("--agent", help="The id that the asset is known by. Default: its host name.")
@click.option("--tenant", default="default", help="Default: default.")
@click.option("--collected-at", type=TIME, help="Date the records with this time. Default: now.")
@click.option("--kind", "kinds", type=KIND, multiple=True, help="Only this kind. Can be repeated.")
@click.option("--command-lines", is_flag=True, help="Include command lines, which can hold secrets.")
def collect(
    root: str | None,
    agent: str | None,
    tenant: str,
    collected_at: int | None,
    kinds: tuple[str, ...],
    command_lines: bool,
) -> None:
    """Print this machine's inventory as JSON Lines.

    To store it: stocktake collect | stocktake send -
    """
    from pathlib import Path

    from stocktake.errors import InputError
    from stocktake.inventory import json_form
    from stocktake.inventory.record import DELTA
    from stocktake.sources import host

    scans = host.collect(
        root=None if root is None else Path(root),
        agent=agent,
        tenant=tenant,
        collected_at=collected_at,
        kinds=kinds,
        command_lines=command_lines,
    )
    for scan in scans:
        for record in scan.records:
            click.echo(json_form.encode(record))
        for problem in scan.problems:
            say(f"{scan.kind.name}: {problem}")
        if not scan.records and not scan.problems:
            say(f"{scan.kind.name}: found none, so there is no record")
        elif scan.records and scan.records[-1].mode == DELTA:
            say(f"{scan.kind.name}: the {scan.item_count:,} that were read go as a delta, retiring nothing")
    if failed := [scan.kind.name for scan in scans if scan.problems]:
        raise InputError(f"not fully collected: {', '.join(failed)}")
    if not any(scan.records for scan in scans):
        raise InputError(f"found nothing to collect{f' under {root}' if root else ''}")
