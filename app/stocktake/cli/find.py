from typing import TYPE_CHECKING

import click

from stocktake.cli.filters import retired_filter, seen_within_filter
from stocktake.cli.options import KIND, format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, print_table, say
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.settings import Settings
    from stocktake.stores.clickhouse.search import Answer


@click.command()
@click.argument("name")
@click.argument("versions", metavar="[RANGE]", required=False)
@click.option("--missing", is_flag=True, help="List the fully scanned hosts that lack it.")
@click.option("--unknown", is_flag=True, help="List the hosts that could not be searched.")
@click.option("--summary", is_flag=True, help="Count hosts per version.")
@click.option("--first-seen", is_flag=True, help="Also say since when each host has had it.")
@click.option(
    "--kind",
    "kind_name",
    type=KIND,
    default="package",
    metavar="KIND",
    help=f"One of: {', '.join(KIND.choices)}. Default: package.",
)
@click.option("--os", "system", metavar="WORDS", help="Only hosts on this system, such as 'debian 12'.")
@click.option("--manager", help="Only packages of this manager, such as dpkg, rpm, apk, pypi or npm.")
@seen_within_filter
@retired_filter
@tenant_filter
@format_option
@with_settings
def find(
    settings: "Settings",
    name: str,
    versions: str | None,
    missing: bool,
    unknown: bool,
    summary: bool,
    first_seen: bool,
    kind_name: str,
    system: str | None,
    manager: str | None,
    seen_within: int | None,
    retired: bool,
    tenant: str | None,
    form: str,
) -> None:
    """Find the hosts that have something, or lack it.

    NAME matches a package or its source package in any case, and may hold *. RANGE is compared in each
    package manager's own order.

    \b
      stocktake find openssl '<3.0.11-1~deb12u2' --first-seen
      stocktake find 'log4j*' '>=2.0,<2.17.1' --summary
      stocktake find auditd --missing --os debian
      stocktake find 10.0.0.7 --kind network_interface
    """
    from stocktake.cli.reading import inventory_of, tenants, who_columns
    from stocktake.inventory.kinds import KINDS
    from stocktake.inventory.question import Question
    from stocktake.inventory.versions import Range
    from stocktake.stores import listings
    from stocktake.stores.clickhouse import search

    if missing + unknown + summary + first_seen > 1:
        raise click.UsageError("choose one of --missing, --unknown, --summary and --first-seen")
    bounds = None if versions is None else Range.parse(versions)
    question = Question(name, bounds, KINDS[kind_name], system, manager, seen_within, retired)
    with inventory_of(settings) as inventory:
        answer = search.find(inventory, tenants(tenant), question, first_seen=first_seen)

    if missing or unknown:
        rows = listings.missing_rows(answer) if missing else listings.unknown_rows(answer)
        shown = [*who_columns(rows), "status", "scan_age"]
        print_listing(rows, listings.HOST_COLUMNS, form, table_columns=shown)
    elif summary:
        rows = [listings.spread_row(each) for each in answer.spread()]
        shown = ["name", "version", "manager", "hosts", "oldest", *["status"] * bool(answer.incomparable)]
        print_listing(rows, listings.SPREAD_COLUMNS, form, table_columns=shown)
    else:
        _print_matches(answer, form, first_seen)
    _say_totals(answer, missing, unknown)


def _print_matches(answer: "Answer", form: str, first_seen: bool) -> None:
    from stocktake.cli.reading import who_columns
    from stocktake.stores import listings

    kind = answer.question.kind
    listed = (listings.match_row(answer, match) for match in answer.matches)
    if form != "table":
        print_listing(
            listed, [*listings.match_columns(kind), *listings.FIRST_SEEN_COLUMNS * first_seen], form
        )
        return
    fields = [field.name for field in kind.shared_fields]
    if kind.name == "package":
        fields = ["name", "version", "architecture", "manager", "source"]
    for row in (rows := list(listed)):
        row["first_seen"] = listings.first_seen_text(row, "version_first_seen")
        row["scan_age"] = row["scan_age"] if row["scanned_at"] else "never fully scanned"
        row["note"] = "cannot compare" if row["status"] == listings.INCOMPARABLE else ""
    print_table(rows, [*who_columns(rows), *fields, "first_seen", "scan_age", "note"])


def _say_totals(answer: "Answer", missing: bool, unknown: bool) -> None:
    from stocktake.stores.listings import coverage

    if missing:
        say(f"Missing on {counted(sum(certain for _, certain in answer.missing()), 'asset')}.")
    elif not unknown:
        say(f"Found on {counted(len(answer.holders), 'asset')}.")
    if count := len(answer.incomparable):
        say(f"{counted(count, 'version')} could not be compared, and may be in the range.")
    say(coverage(answer) + (" List the unknown with --unknown." if answer.unknown and not unknown else ""))
