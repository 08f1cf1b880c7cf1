"""Options that the commands which ask the fleet share."""

import click

from stocktake.cli.options import DURATION, KIND

retired_filter = click.option("--retired", is_flag=True, help="Include retired assets.")
seen_within_filter = click.option(
    "--seen-within", type=DURATION, help="Only assets that the broker heard from this recently, such as 7d."
)
kind_filter = click.option(
    "--kind", "kind_name", type=KIND, metavar="KIND", help=f"Only one of: {', '.join(KIND.choices)}."
)
