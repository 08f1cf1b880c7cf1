from typing import TYPE_CHECKING, Any

import click

from stocktake.cli.options import DURATION, format_option, with_settings
from stocktake.cli.output import print_listing, print_table, progress_bar, say
from stocktake.errors import SetupError, UnavailableError
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.settings import Settings
    from stocktake.streams.feeds import FeedStatus

_COLUMNS = ("worker", "topic", "group", "members", "lag", "quarantined", "overtaken")
_NO_WORKER_SECONDS = 30


@click.command()
@click.option("--wait", is_flag=True, help="First wait until the stores hold all that has been sent.")
@click.option("--timeout", type=DURATION, help="Give up waiting after this long, such as 5m.")
@format_option
@with_settings
def status(settings: "Settings", wait: bool, timeout: int | None, form: str) -> None:
    """Show the workers, and how far each store is behind its topic."""
    import asyncio
    from dataclasses import asdict

    from stocktake.local import describe
    from stocktake.streams.feeds import feed_status, feeds_of

    failures: list[Exception] = []
    if settings.is_local and form == "table" and (processes := describe(settings.home)):
        print_table(map(asdict, processes), ["name", "state", "pid", "address"])
        click.echo()
    if wait:
        try:
            asyncio.run(wait_for_workers(settings, timeout))
        except (UnavailableError, SetupError) as error:
            failures.append(error)
    feeds, rows = [], []
    for name in feeds_of(settings):
        try:
            feeds.append(feed := asyncio.run(feed_status(settings, name)))
        except (UnavailableError, SetupError) as error:
            failures.append(error)
            rows.append(_row_without_store(settings, name, error))
        else:
            rows.append(
                {"worker": name, "topic": feed.topic.name, "group": feed.group, "members": len(feed.members)}
                | {"lag": feed.lag, "quarantined": feed.quarantined.total(), "overtaken": feed.overtaken}
            )
    print_listing(rows, _COLUMNS, form, table_columns=_COLUMNS[:-1])
    if form == "table":
        _print_details(feeds)
    if failures:
        for other in dict.fromkeys(map(str, failures)).keys() - {str(failures[0])}:
            say(f"error: {other}")
        raise failures[0]


def _row_without_store(settings: "Settings", name: str, error: Exception) -> dict[str, Any]:
    import asyncio
    from contextlib import suppress

    from stocktake.streams.feeds import TOPICS, count_quarantined

    row: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"worker": name, "topic": TOPICS[name].name}
    if not (isinstance(error, UnavailableError) and error.service == "the broker"):
        with suppress(UnavailableError, SetupError):
            row["quarantined"] = asyncio.run(count_quarantined(settings, name))
    return row


def _print_details(feeds: list["FeedStatus"]) -> None:
    from dataclasses import asdict

    if shares := [{"worker": feed.name} | asdict(member) for feed in feeds for member in feed.members]:
        click.echo()
        print_table(shares, ["worker", "client", "host", "partitions"])
    for feed in feeds:
        if feed.quarantined:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in feed.quarantined.most_common())
            say(f"In the {feed.name} quarantine: {reasons}. See: stocktake quarantine list")
        if feed.overtaken:
            say(f"{counted(feed.overtaken, 'message')} left {feed.topic.name} unread.")


async def wait_for_workers(settings: "Settings", timeout: int | None = None) -> None:
    """Wait until both stores are level. Give up at the timeout, or if nothing is there to make them so."""
    import asyncio

    from stocktake.streams.feeds import feed_status, feeds_of, wait_until_level

    with progress_bar() as bar:

        async def follow(name: str) -> None:
            task = bar.add_task(f"Waiting for the {name} worker", total=None)

            def on_lag(lag: int) -> None:
                total = bar.tasks[task].total or lag
                bar.update(task, total=total, completed=total - lag)

            waiting = asyncio.create_task(wait_until_level(settings, name, on_lag))
            absences = 0
            while not (await asyncio.wait([waiting], timeout=_NO_WORKER_SECONDS / 3))[0]:
                absences = 0 if (await feed_status(settings, name)).members else absences + 1
                if absences == 3:
                    raise UnavailableError(f"the {name} worker", "none is running")
            await waiting

        try:
            async with asyncio.timeout(None if timeout is None else timeout / 10**9):
                await asyncio.gather(*map(follow, feeds_of(settings)))
        except TimeoutError:
            raise UnavailableError("the workers", "they have not caught up in time") from None
