from typing import TYPE_CHECKING

import click

from stocktake.cli.options import with_settings
from stocktake.cli.output import say

if TYPE_CHECKING:
    from stocktake.settings import Settings


@click.command()
@click.option(
    "--cluster",
    metavar="NAME",
    help="Spread the inventory over this ClickHouse cluster. Existing tables move at the next rebuild.",
)
@with_settings
def migrate(settings: "Settings", cluster: str | None) -> None:
    """Create or update the topics and tables.

    It is safe to run twice, or from two machines at once. If only some servers are named, it sets up those.
    """
    import asyncio

    from stocktake.settings import SERVERS
    from stocktake.stores import postgres
    from stocktake.stores.clickhouse import schema
    from stocktake.streams.topics import create_topics

    steps = {
        "broker": create_topics,
        "clickhouse": lambda url: asyncio.to_thread(schema.migrate, url, cluster),
        "postgres": postgres.migrate,
    }
    urls = {server: settings.url(server) for server in settings.named or SERVERS}
    if cluster:
        urls["clickhouse"] = settings.clickhouse

    async def migrate_all() -> None:
        await asyncio.gather(*(steps[server](url) for server, url in urls.items()))

    asyncio.run(migrate_all())
    say(f"Up to date: {', '.join(urls)}.")
