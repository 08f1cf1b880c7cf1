"""A rebuild against live ingest, over the same topic and by the same clock."""

import signal
import statistics
import time

import click

from bench import race
from bench.fleet import Fleet
from stocktake.stores.clickhouse import schema
from stocktake.stores.clickhouse.connection import ClickHouse
from tests.support import wait_until
from tests.support.stack import Stack

_HOSTS, _DAYS, _ROUNDS = 2000, 2, 2
_TARGET = 0.9


def run_rebuild(stack: Stack, load: race.Load) -> tuple[race.Result, float]:
    """Also return the seconds from starting the command until readers are on the new tables."""
    target = schema.Generation(2)
    with race.scratch_database(stack) as url, ClickHouse(url) as store:
        schema.migrate(url)
        schema.create_generation(store, target)  # As for the worker, the tables are there to be watched.
        started = time.monotonic()
        process = stack.spawn("rebuild", "--grace", "1h", env={"STOCKTAKE_CLICKHOUSE": url})
        try:
            group = "stocktake-rebuild-inventory"
            result = race.measure("rebuild", stack, url, group, load, process, "", target.suffix)
            wait_until(lambda: schema.generation(store, schema.READ) == target)
            return result, time.monotonic() - started
        finally:
            process.send_signal(signal.SIGINT)  # So that it leaves its group at once.
            process.wait()


@click.command()
@click.option("--scale", type=float, default=1.0, help="Multiplies the number of hosts.")
def main(scale: float) -> None:
    with race.fresh_stack() as stack:
        load = race.publish(stack, Fleet(max(int(_HOSTS * scale), 2)).days(_DAYS))
        print(f"{load.records:,} scans, {load.items:,} items")
        ratios = []
        for _ in range(_ROUNDS):
            print(live := race.run_stocktake(stack, load))
            rebuilt, whole = run_rebuild(stack, load)
            print(f"{rebuilt}   {whole:.1f} s from command to switch")
            ratios.append(rebuilt.rate / live.rate)
    print(f"A rebuild runs at {statistics.mean(ratios):.2f} times live ingest (target: {_TARGET} or more).")


if __name__ == "__main__":
    main()
