"""Options of the commands that send through a gateway, or sign for one."""

import functools
from pathlib import Path
from typing import Any

import click

from stocktake.cli.options import FILE, Command, home_directory


def gateway_options(command: Command) -> Command:
    """Add `gateway` and `credentials`. Given credentials, a command always gets a gateway's URL too."""

    @click.option(
        "--gateway", metavar="URL", envvar="STOCKTAKE_GATEWAY", show_envvar=True, help="https://HOST:PORT"
    )
    @click.option(
        "--credentials",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        envvar="STOCKTAKE_CREDENTIALS",
        show_envvar=True,
        help="Go through the gateway, with what `agent enroll` wrote.",
    )
    @functools.wraps(command)
    def run(**arguments: Any) -> Any:
        if arguments["credentials"] and not arguments["gateway"]:
            arguments["gateway"] = _local_gateway(arguments)
        return command(**arguments)

    return run


def _local_gateway(arguments: dict[str, Any]) -> str:
    from stocktake.settings import LOCAL_URLS_FILE, SERVERS, Settings

    home = home_directory(arguments["home"])
    if any(map(arguments.get, SERVERS)) or not (home / LOCAL_URLS_FILE).exists():
        raise click.UsageError("--credentials needs the gateway's URL: give --gateway or STOCKTAKE_GATEWAY")
    return Settings(home).url("gateway")


def authority_options(command: Command) -> Command:
    command = click.option("--ca-key", type=FILE, help="The key of --ca-cert.")(command)
    return click.option("--ca-cert", type=FILE, help="Your own CA. Default: one made in the home.")(command)
