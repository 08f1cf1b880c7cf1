from typing import TYPE_CHECKING, Any

import click

from stocktake.cli.options import with_settings
from stocktake.tuning import tune_for_streaming

if TYPE_CHECKING:
    from stocktake.settings import Settings
    from stocktake.streams.sink import Sink


@click.command()
@click.argument("which", type=click.Choice(["inventory", "registry"]))
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="For status pages. Default: any free one."
)
@click.option("--bind", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="For status pages.")
@with_settings
def worker(settings: "Settings", which: str, port: int, bind: str) -> None:
    """Feed a store from its topic. Several workers share the partitions."""
    from stocktake.logs import start_logging
    from stocktake.streams.worker import run_worker

    tune_for_streaming()
    sink: Sink[Any]
    if which == "inventory":
        from stocktake.streams.inventory_sink import InventorySink

        sink = InventorySink(settings.clickhouse)
    else:
        from stocktake.streams.registry_sink import RegistrySink

        sink = RegistrySink(settings.postgres)
    start_logging()
    run_worker(settings.broker, sink, bind=bind, port=port)
