from typing import TYPE_CHECKING

import click

from stocktake.cli.options import Command, format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, progress_bar, say
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.settings import Settings
    from stocktake.streams.quarantine import Entry


@click.group()
def quarantine() -> None:
    """List what the workers refused, and offer it again."""


def _with_filters(command: Command) -> Command:
    options = [
        click.option("--topic", type=click.Choice(["inventory", "bundles"]), help="Default: both."),
        tenant_filter,
        click.option("--agent", help="Only what this agent sent."),
        click.option("--reason", help="Only this reason."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@quarantine.command("list")
@_with_filters
@format_option
@with_settings
def list_entries(settings: "Settings", form: str, **filters: str | None) -> None:
    """List refused records and bundles, oldest first."""
    from stocktake.streams.quarantine import ENTRY_FIELDS

    entries = _entries(settings, **filters)
    print_listing((entry.as_row() for entry in entries), ENTRY_FIELDS, form, table_columns=ENTRY_FIELDS[:-1])
    if not entries:
        say("Nothing is in quarantine.")


@quarantine.command()
@_with_filters
@click.option(
    "--now", is_flag=True, help="Judge records by the present time, not by when they first arrived."
)
@with_settings
def redrive(settings: "Settings", now: bool, **filters: str | None) -> None:
    """Offer refused records and bundles to the workers again.

    What is refused again returns to the list as the same entry.
    """
    import asyncio
    from functools import partial

    from stocktake.errors import InputError
    from stocktake.streams import quarantine

    entries = _entries(settings, **filters)
    with progress_bar() as bar:
        advance = partial(bar.advance, bar.add_task("Redriving", total=len(entries)))
        offered = asyncio.run(quarantine.redrive(settings.broker, entries, now=now, on_sent=advance))
    say(f"Offered {counted(offered, 'message')} again.")
    if left := len(entries) - offered:
        raise InputError(f"too large to offer again, and still listed: {counted(left, 'message')}")


def _entries(
    settings: "Settings", topic: str | None, tenant: str | None, agent: str | None, reason: str | None
) -> list["Entry"]:
    import asyncio

    from stocktake.streams.quarantine import read_entries
    from stocktake.streams.topics import BUNDLES, INVENTORY

    return [
        entry
        for name, source in (("inventory", INVENTORY), ("bundles", BUNDLES))
        if topic in (None, name)
        for entry in asyncio.run(read_entries(settings.broker, source))
        if tenant in (None, entry.tenant_id)
        and agent in (None, entry.agent_id)
        and reason in (None, entry.reason)
    ]
