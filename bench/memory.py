"""A worker's peak memory: for a backlog, for ten times that backlog, and while its store is down."""

import time

import click

from bench import race
from bench.fleet import Fleet
from bench.timing import peak_mib
from stocktake.stores.clickhouse.connection import ClickHouse
from tests.support.records import settle
from tests.support.stack import Stack

_HOSTS, _DAYS = 500, 4


def _report(name: str, items: int, mib: int) -> None:
    click.echo(f"{name:34}{items:14,} items   peak {mib:5} MiB")


def _require_stored(stack: Stack, load: race.Load) -> None:
    settle(stack)
    with ClickHouse(stack.clickhouse) as store:
        [(records,)] = store.query("SELECT count() FROM asset_inventory_records")
    if records != load.records:
        raise SystemExit(f"the store holds {records:,} records where {load.records:,} were sent")


def _during_outage(hosts: int, seconds: float) -> None:
    with race.fresh_stack() as stack:
        worker = stack.worker("inventory")
        with stack.stopped("clickhouse"):
            load = race.publish(stack, Fleet(hosts).days(10 * _DAYS))
            for half in ("half", "all"):
                time.sleep(seconds / 2)
                _report(f"store down: {half} of {seconds:g} s", load.items, peak_mib(worker.pid))
        _require_stored(stack, load)
        _report("store back, caught up", load.items, peak_mib(worker.pid))


@click.command()
@click.option("--scale", default=1.0, show_default=True, help="Multiplies the number of hosts.")
@click.option("--outage", default=600.0, show_default=True, metavar="SECONDS")
def main(scale: float, outage: float) -> None:
    hosts = max(round(_HOSTS * scale), 1)
    for times in (1, 10):
        with race.fresh_stack() as stack:
            load = race.publish(stack, Fleet(hosts).days(times * _DAYS))
            worker = stack.worker("inventory")
            _require_stored(stack, load)
            _report(f"backlog x{times}", load.items, peak_mib(worker.pid))
    _during_outage(hosts, outage)


if __name__ == "__main__":
    main()
