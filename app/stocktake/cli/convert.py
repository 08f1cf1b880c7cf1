"""`stocktake convert`."""

import sys

import click

from stocktake.cli.options import TIME, home_directory
from stocktake.cli.output import say


def _print_pack(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        from stocktake.sources.osquery import PACK

        click.echo(PACK.read_bytes(), nl=False)
        context.exit()


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--agent", help="The asset's id. Default: made from what each file describes.")
@click.option("--tenant", help="Default: default, or a bundle's own.")
@click.option("--collected-at", type=TIME, help="Date the records so, such as now. Default: the file's time.")
@click.option("--follow", is_flag=True, help="Keep reading live osquery logs, across rotation.")
@click.option(
    "--command-lines", is_flag=True, help="Include processes' command lines, which may hold secrets."
)
@click.option(
    "--osquery-pack",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_pack,
    help="Print a query pack for osquery, and exit.",
)
@click.option(
    "--home", metavar="DIR", envvar="STOCKTAKE_HOME", show_envvar=True, help="Where osquery state is kept."
)
def convert(
    files: tuple[str, ...],
    agent: str | None,
    tenant: str | None,
    collected_at: int | None,
    follow: bool,
    command_lines: bool,
    home: str | None,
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
    from stocktake.sources import convert as converter
    from stocktake.sources.conversion import Options, Report

    if follow and (others := [path for path in files if path == "-" or not Path(path).is_file()]):
        raise click.UsageError(f"--follow needs log files that exist, and {others[0]!r} is not one")
    options = Options(home_directory(home), tenant, agent, collected_at, command_lines)
    check_origin(Origin(options.tenant_id, "any" if agent is None else agent))
    report = Report(say)
    try:
        for record in (converter.follow if follow else converter.convert)(files, options, report):
            sys.stdout.buffer.write(json_form.encode(record) + b"\n")
            sys.stdout.buffer.flush()  # Before the converter saves its state and goes on.
    except KeyboardInterrupt:
        if not follow:
            raise
    for line in report.summary():
        say(line)
    if report.dropped:
        sys.exit(1)
