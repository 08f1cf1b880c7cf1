"""The `stocktake` command. A command imports what it needs when it runs, so that the rest start fast."""

import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from stocktake.errors import InputError, SettingsError, SetupError, UnavailableError
from stocktake.tuning import collect_less_often

EXIT_REFUSED, EXIT_USAGE, EXIT_UNREACHABLE = 1, 2, 3

# Each heading of --help, and under it each command with the module that defines it.
_SECTIONS = {
    "Ask the fleet": {
        "assets": "assets",
        "show": "show",
        "find": "find",
        "changes": "history",
        "diff": "history",
        "export": "export",
        "web": "web",
        "token": "web",
    },
    "Bring inventory in": {
        "collect": "collect",
        "convert": "convert",
        "send": "send",
        "retire": "send",
        "agent": "agent",
        "gateway": "gateway",
        "quarantine": "quarantine",
    },
    "Carry it between sites": {"registry": "registry", "bundle": "bundle"},
    "Run the servers": {
        "up": "stack",
        "down": "stack",
        "env": "stack",
        "download": "stack",
        "demo": "demo",
        "status": "status",
        "migrate": "migrate",
        "worker": "worker",
        "rebuild": "rebuild",
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _MODULES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in _SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name, _load(name).get_short_help_str(70)) for name in names])


def _load(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="stocktake")
def stocktake() -> None:
    """Know what is installed on every machine you own."""


class _WithoutPandas:
    """pandas comes with the local ClickHouse. Arrow would load it, slowly, only to look for its types."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def main() -> None:
    sys.meta_path.insert(0, _WithoutPandas())
    collect_less_often()
    try:
        stocktake(prog_name="stocktake")
    except InputError as error:
        _fail(error, EXIT_REFUSED)
    except SettingsError as error:
        _fail(error, EXIT_USAGE)
    except UnicodeEncodeError as error:
        if not any("\udc80" <= character <= "\udcff" for character in "".join(sys.argv)):
            raise
        _fail(SettingsError(f"an argument is not UTF-8 text ({error.reason})"), EXIT_USAGE)
    except (UnavailableError, SetupError) as error:
        _fail(error, EXIT_UNREACHABLE)
    except OSError as error:  # The stores and the broker translate theirs, so this is about a file.
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        _fail(InputError(f"{place}{error.strerror or error}"), EXIT_REFUSED)


def _fail(error: Exception, code: int) -> NoReturn:
    from stocktake.cli.output import say

    say(f"error: {error}")
    for note in getattr(error, "__notes__", ()):
        say(note)
    sys.exit(code)
