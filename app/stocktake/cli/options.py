"""Options and argument types that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stocktake.errors import UnavailableError
from stocktake.times import parse_moment, parse_span

Command = Callable[..., Any]

_SERVER_FORMS = {
    "broker": "kafka[s]://[USER:PASSWORD@]HOST:PORT",
    "clickhouse": "clickhouse[s]://USER:PASSWORD@HOST:PORT/DATABASE",
    "postgres": "postgresql://USER:PASSWORD@HOST:PORT/DATABASE",
}


def with_settings(command: Command) -> Command:
    """Add the server options, and pass them to the command as its first argument, a `Settings`."""

    @functools.wraps(command)
    def run(home: str | None, **arguments: Any) -> Any:
        from stocktake.settings import Settings

        named = {server: url for server in _SERVER_FORMS if (url := arguments.pop(server))}
        settings = Settings(home_directory(home), named)
        try:
            return command(settings, **arguments)
        except UnavailableError as error:
            if settings.is_local and not arguments.get("credentials"):
                error.add_note("Start the local stack with: stocktake up --detach")
            raise

    # Click lists options in reverse, so these go in front to come last.
    own = run.__dict__.pop("__click_params__", [])
    for server, form in reversed(_SERVER_FORMS.items()):
        variable = f"STOCKTAKE_{server.upper()}"
        click.option(f"--{server}", metavar="URL", envvar=variable, show_envvar=True, help=form)(run)
    home_help = "Where the local stack keeps its data."
    click.option("--home", metavar="DIR", envvar="STOCKTAKE_HOME", show_envvar=True, help=home_help)(run)
    run.__dict__["__click_params__"] += own
    return run


def home_directory(named: str | None) -> Path:
    from stocktake.settings import default_home

    return (Path(named).expanduser() if named else default_home()).resolve()


def parse_address(ctx: click.Context, param: click.Parameter, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) <= 65535):
        raise click.BadParameter("write an address and a port, such as 0.0.0.0:8443 or [::]:8443")
    return host.strip("[]"), int(port)


class _Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], int]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
# Both give nanoseconds.
DURATION = _Parsed("duration", parse_span)
TIME = _Parsed("time", parse_moment)
# Spelled out so that --help need not load the kinds; a test keeps the two equal.
KIND = click.Choice(
    ["operating_system", "kernel", "package", "service", "network_interface", "user", "hardware", "process"]
)

format_option = click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", help="Default: table."
)
tenant_filter = click.option("--tenant", help="Only this tenant. Default: all.")
