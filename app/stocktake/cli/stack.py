"""`up`, `down`, `env` and `download`: the local stack."""

from pathlib import Path

import click

from stocktake.cli.options import home_directory
from stocktake.cli.output import print_table, say

_home_option = click.option(
    "--home",
    metavar="DIR",
    envvar="STOCKTAKE_HOME",
    show_envvar=True,
    callback=lambda context, parameter, given: home_directory(given),
    help="Where the local stack keeps its data.",
)


@click.command()
@click.option("--detach", "-d", is_flag=True, help="Return once it is ready, and leave it running.")
@click.option("--services-only", is_flag=True, help="Start the broker and the databases, and no more.")
@click.option(
    "--workers",
    type=click.IntRange(1, 64),
    metavar="N",
    help="How many inventory workers to run. Default: as last time, at first 1.",
)
@click.option(
    "--from",
    "saved",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="Install the servers from a folder made by `stocktake download`, with no network.",
)
@_home_option
def up(home: Path, detach: bool, services_only: bool, workers: int | None, saved: Path | None) -> None:
    """Start Kafka, ClickHouse, Postgres and the workers on this machine.

    The first start downloads the servers. Running it again starts only what is missing.
    """
    import signal
    import time
    from contextlib import suppress
    from dataclasses import asdict

    from stocktake.local import processes, stack
    from stocktake.local.downloads import Downloads
    from stocktake.local.home import Home
    from stocktake.local.sign_in import owner_link

    if services_only and workers:
        raise click.UsageError("--services-only starts no workers, so leave out --workers")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    place = Home(home)
    say(f"Starting the local stack in {home}")
    was_down = stack.up(place, Downloads(say, saved), services_only=services_only, workers=workers)
    print_table(map(asdict, stack.describe(home)), ["name", "state", "pid", "address"])
    if link := owner_link(place):
        click.echo(f"Sign in to the pages: {link}")
    if detach or not was_down:
        say(f"The stack is {'up' if was_down else 'already up'}. Stop it with: stocktake down")
        return
    supervisor = processes.running(place, stack.SUPERVISOR)
    with suppress(KeyboardInterrupt):
        say("The stack is up. Stop it with Ctrl-C.")
        while supervisor and supervisor.is_alive:
            time.sleep(0.2)
    if processes.running(place, stack.SUPERVISOR) in (None, supervisor):  # Else a later `up` owns it.
        stack.down(place)
    say("The stack is stopped.")


@click.command()
@_home_option
def down(home: Path) -> None:
    """Stop the local stack, and keep its data."""
    from stocktake.local import stack
    from stocktake.local.home import Home

    if stack.down(Home(home)):
        say(f"The stack is stopped. Its data stays in {home}")
    else:
        say(f"No stack is running in {home}")


@click.command()
@_home_option
def env(home: Path) -> None:
    """Print the local stack's settings as shell exports.

    They hold its passwords. Use them with: eval "$(stocktake env)"
    """
    import shlex

    from stocktake.errors import UnavailableError
    from stocktake.settings import SERVERS, Settings

    try:
        values = {"home": str(home)} | {name: Settings(home).url(name) for name in (*SERVERS, "gateway")}
    except UnavailableError as error:
        error.add_note("Start it with: stocktake up --detach")
        raise
    for name, value in values.items():
        click.echo(f"export STOCKTAKE_{name.upper()}={shlex.quote(value)}")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
def download(folder: Path) -> None:
    """Save all that a machine with no network needs to install and start.

    That machine must have the same system, processor type and Python version as this one.
    """
    from stocktake.local.offline import COMMANDS, save_everything

    save_everything(folder, say)
    say("Saved. Carry the folder over, and there run:")
    for command in COMMANDS:
        say(f"  {command}")
