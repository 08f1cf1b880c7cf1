"""Options and argument types that several commands share."""

import functools
import re
import time
from collections.abc import Callable
from typing import Any

import click

from stocktake.errors import UnavailableError

Command = Callable[..., Any]

_SERVER_FORMS = {
    "broker": "kafka://[USER:PASSWORD@]HOST:PORT",
    "clickhouse": "clickhouse://USER:PASSWORD@HOST:PORT/DATABASE",
    "postgres": "postgresql://USER:PASSWORD@HOST:PORT/DATABASE",
}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"([0-9]{1,9})([smhdw])")


def with_settings(command: Command) -> Command:
    """Add the server options, and pass them to the command as its first argument, a `Settings`."""

    @functools.wraps(command)
    def run(home: str | None, **arguments: Any) -> Any:
        from pathlib import Path

        from stocktake.settings import Settings, default_home

        named = {server: url for server in _SERVER_FORMS if (url := arguments.pop(server))}
        settings = Settings(Path(home).expanduser().resolve() if home else default_home(), named)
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


class _Duration(click.ParamType):
    """A span such as 90s, 12h or 7d, as nanoseconds."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (match := _DURATION.fullmatch(value)):
            self.fail("write a number and a unit, such as 90s, 15m, 12h, 7d or 2w", param, ctx)
        return int(match[1]) * _UNIT_SECONDS[match[2]] * 10**9


class _Time(click.ParamType):
    """An RFC 3339 time, a date (its start, in UTC) or a span before now, as nanoseconds since 1970."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from stocktake.inventory.kinds import EARLIEST_TIME, LATEST_TIME
        from stocktake.times import parse_time

        try:
            if value == "now" or _DURATION.fullmatch(value):
                instant = time.time_ns() - (0 if value == "now" else DURATION.convert(value, param, ctx))
            else:
                instant = parse_time(f"{value}T00:00:00Z" if len(value) == len("2027-01-02") else value)
        except ValueError:
            self.fail(
                "write 2027-01-02T10:00:00Z, 2027-01-02, now, or a span before now such as 7d", param, ctx
            )
        if not EARLIEST_TIME <= instant <= LATEST_TIME:
            self.fail("must be between the years 1900 and 2262", param, ctx)
        return instant


DURATION = _Duration()
TIME = _Time()
# Spelled out so that --help need not load the kinds; a test keeps the two equal.
KIND = click.Choice(
    ["operating_system", "kernel", "package", "service", "network_interface", "user", "hardware", "process"]
)

format_option = click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", help="Default: table."
)
tenant_filter = click.option("--tenant", help="Only this tenant. Default: all.")
