from typing import TYPE_CHECKING

import click

from stocktake.cli.options import DURATION, with_settings
from stocktake.cli.output import progress_bar, say
from stocktake.text import counted
from stocktake.tuning import tune_for_streaming

if TYPE_CHECKING:
    from stocktake.settings import Settings


@click.command()
@click.option("--registry", is_flag=True, help="Replay the bundle topic into Postgres instead.")
@click.option("--accept-loss", is_flag=True, help="Go on without what neither the topic nor the tables hold.")
@click.option(
    "--grace",
    type=DURATION,
    default="5s",
    show_default=True,
    help="How long readers have to finish with the old tables.",
)
@with_settings
def rebuild(settings: "Settings", registry: bool, accept_loss: bool, grace: int) -> None:
    """Replay the topic into fresh tables, and switch to them.

    The old tables answer until then, and what the topic no longer holds is carried over from them.
    Workers may be running or not. If it is interrupted, run it again and it carries on.
    """
    tune_for_streaming()

    import asyncio

    from stocktake.errors import InputError, UnavailableError
    from stocktake.streams.rebuild import rebuild_inventory, rebuild_registry
    from stocktake.streams.sink import RestartError

    unfinished = "The rebuild is not finished. Run it again to carry on."
    with progress_bar() as bar:
        task = bar.add_task("Replaying", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        if registry:
            work = rebuild_registry(settings.broker, settings.postgres, show)
        else:
            work = rebuild_inventory(
                settings.broker, settings.clickhouse, show, accept_loss=accept_loss, grace_seconds=grace / 1e9
            )
        try:
            outcome = asyncio.run(work)
        except KeyboardInterrupt:
            say(unfinished)
            raise
        except UnavailableError as error:
            error.add_note(unfinished)
            raise
        except RestartError as error:
            raise InputError(f"{error}. {unfinished}") from None

    parts = [f"replayed {counted(outcome.replayed, 'bundle' if registry else 'record')}"]
    if outcome.carried:
        parts.append(f"carried over {outcome.carried:,} that the topic no longer holds")
    if outcome.quarantined:
        parts.append(f"quarantined {outcome.quarantined:,}")
    say(f"Rebuilt the {'registry' if registry else 'inventory'}: {', '.join(parts)}.")
    if outcome.lost:
        say(f"Lost: {outcome.lost}.")
