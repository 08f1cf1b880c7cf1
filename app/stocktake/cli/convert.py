"""`stocktake convert`."""

import sys

import click

from stocktake.cli.options import TIME
from stocktake.cli.output import say


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--agent", help="The asset's id. Default: made from what each file describes.")
@click.option("--tenant", help="Default: default, or a bundle's own.")
@click.option("--collected-at", type=TIME, help="Date the records so, such as now. Default: the file's time.")
@click.option(
    "--home", metavar="DIR", envvar="STOCKTAKE_HOME", show_envvar=True, help="Where osquery state is kept."
)
def convert(
    files: tuple[str, ...], agent: str | None, tenant: str | None, collected_at: int | None, home: str | None
) -> None:
    """Turn SBOMs, osquery logs and sync bundles into records.

    Reads CycloneDX, SPDX, osquery result logs and sync bundles from files, folders or standard input (-),
    gzipped or not, and prints records as JSON Lines:

    \b
        stocktake convert sboms/ | stocktake send -
    """
    from pathlib import Path

    from stocktake.inventory import json_form
    from stocktake.inventory.record import Origin, check_origin
    from stocktake.settings import default_home
    from stocktake.sources import convert as converter
    from stocktake.sources.conversion import Options, Report

    options = Options(Path(home).expanduser() if home else default_home(), tenant, agent, collected_at)
    check_origin(Origin(options.tenant_id, "any" if agent is None else agent))
    report = Report(say)
    for record in converter.convert(files, options, report):
        sys.stdout.buffer.write(json_form.encode(record) + b"\n")
        sys.stdout.buffer.flush()
    for line in report.summary():
        say(line)
    if report.dropped:
        sys.exit(1)
