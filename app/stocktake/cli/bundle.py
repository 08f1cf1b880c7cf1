import re
from typing import TYPE_CHECKING, Any

import click

from stocktake.cli.gateway_options import gateway_options
from stocktake.cli.options import DURATION, Command, format_option, with_settings
from stocktake.cli.output import print_listing, say
from stocktake.text import counted

if TYPE_CHECKING:
    from pathlib import Path

    from stocktake.settings import Settings

_HASH = re.compile(r"(?:sha256:|asset-inventory-sync:)?([0-9a-f]{64})")
_IDS = ("file", "tenant_id", "bundle_id", "bundle_hash")


@click.group()
def bundle() -> None:
    """Export, verify and apply the files that carry the registry."""


def _hashes(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    matches = [match for text in texts if (match := _HASH.fullmatch(text.strip().lower()))]
    if len(matches) < len(texts):
        raise click.BadParameter("write the hash that `bundle export` printed: sha256: and 64 hex digits")
    return [f"sha256:{match[1]}" for match in matches]


def _with_files(command: Command) -> Command:
    expect_help = "Refuse all the files unless each chains to this hash, carried separately. Repeatable."
    options = [
        click.argument("paths", metavar="FILE...", nargs=-1, required=True),
        click.option("--tenant", help="Refuse a bundle of any other tenant."),
        click.option("--expect", metavar="HASH", multiple=True, callback=_hashes, help=expect_help),
        format_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@bundle.command()
@_with_files
def verify(paths: tuple[str, ...], tenant: str | None, expect: list[str], form: str) -> None:
    """Check bundles, or folders of them, without any server."""
    from stocktake.cli.bundle_files import BundleFiles

    files = BundleFiles(paths, tenant, expect)
    rows = [file.summary for file in files]
    columns = (*_IDS, "previous_bundle_hash", "producer_id", "event_count", "dialect")
    print_listing(rows, columns, form, table_columns=("file", "tenant_id", "event_count", "bundle_hash"))
    if rows:
        say(f"Verified {counted(len(rows), 'bundle')}.")
    files.exit_if_refused()


@bundle.command()
@_with_files
@click.option("--dry-run", is_flag=True, help="Say what would happen, and keep nothing.")
@with_settings
def apply(
    settings: "Settings",
    paths: tuple[str, ...],
    tenant: str | None,
    expect: list[str],
    form: str,
    dry_run: bool,
) -> None:
    """Verify bundles and append their events, in chain order.

    Each bundle is stored whole or not at all, and applying one twice is safe. It needs only Postgres.
    """
    import asyncio
    from contextlib import nullcontext

    from msgspec import to_builtins

    from stocktake.cli.bundle_files import BundleFiles
    from stocktake.errors import RefusedError
    from stocktake.stores.postgres.registry import open_registry

    files = BundleFiles(paths, tenant, expect)
    rows: list[dict[str, Any]] = []

    async def apply_all() -> None:
        async with open_registry(settings.postgres) as registry:
            tenants = (file.summary["tenant_id"] for file in files)
            async with registry.rehearsal(tenants) if dry_run else nullcontext():
                for file in files:
                    try:
                        result = await registry.apply(file.load()[1])
                    except RefusedError as error:
                        files.refuse(file.path, error)
                        continue
                    row = {"appended": result.appended, "skipped": result.skipped}
                    rows.append(file.summary | row | {"missing_bundle": result.missing_bundle})
                    if form == "json":
                        rows[-1]["appended_event_ids"] = [event.event_id for event in result.events]
                        rows[-1]["assets"] = to_builtins(result.assets)
                    if result.missing_bundle:
                        say(f"warning: {file.path} follows {result.missing_bundle}, never applied here")

    try:
        if any(files):
            asyncio.run(apply_all())
    finally:  # What was committed before an outage is still reported.
        shown = ("file", "tenant_id", "appended", "skipped", "bundle_hash")
        print_listing(rows, (*_IDS, "appended", "skipped", "missing_bundle"), form, table_columns=shown)
    if dry_run:
        say("This was a dry run: nothing was kept.")
    files.exit_if_refused()


@bundle.command()
@_with_files
@click.option("--agent", help="The key on the topic. Default: each bundle's producer_id.")
@click.option("--wait", is_flag=True, help="Wait for the registry worker, and print each outcome.")
@click.option("--timeout", type=DURATION, default="2m", show_default=True, help="For each outcome.")
@gateway_options
@with_settings
def publish(
    settings: "Settings",
    paths: tuple[str, ...],
    tenant: str | None,
    expect: list[str],
    form: str,
    agent: str | None,
    wait: bool,
    timeout: int,
    credentials: "Path | None",
    gateway: str | None,
) -> None:
    """Verify bundles and send them to the registry worker, in chain order."""
    import asyncio

    from stocktake.cli.bundle_files import BundleFiles
    from stocktake.cli.bundle_publishing import through_broker, through_gateway
    from stocktake.registry.contract import MAX_TOPIC_BYTES
    from stocktake.times import SECOND

    if credentials and (wait or agent):
        raise click.UsageError("--wait and --agent need the broker itself, so not with --credentials")
    files = BundleFiles(paths, tenant, expect, MAX_TOPIC_BYTES)
    rows: list[dict[str, Any]] = []
    try:
        if any(files):
            asyncio.run(
                through_gateway(gateway, credentials, files, rows)
                if credentials and gateway
                else through_broker(settings, files, rows, agent, timeout / SECOND if wait else None)
            )
    finally:
        outcome = ("outcome", "appended", "skipped", "reason")
        columns = (*_IDS, "partition", "offset", *outcome, "detail")
        print_listing(rows, columns, form, table_columns=("file", "tenant_id", *outcome, "bundle_hash"))
    files.exit_if_refused()


@bundle.command()
@click.option("--tenant", required=True, help="Whose events to export.")
@click.option("--output", metavar="DIR", required=True, help="The folder to write to. It is made if need be.")
@click.option("--after", metavar="FILE", help="The last bundle exported. Default: export everything.")
@with_settings
def export(settings: "Settings", tenant: str, output: str, after: str | None) -> None:
    """Write a tenant's events as bundles, and print the last one's hash.

    Carry that hash apart from the files, and give it to `bundle apply --expect`.
    """
    import asyncio
    from pathlib import Path

    from stocktake import durable
    from stocktake.cli.bundle_files import BundleFiles
    from stocktake.errors import InputError
    from stocktake.registry.export import Cursor
    from stocktake.stores.postgres import exports
    from stocktake.stores.postgres.registry import open_registry

    earlier = BundleFiles([after] if after is not None else [], tenant, [])
    earlier.exit_if_refused()
    last = [file.load()[1].envelope for file in list(earlier)[-1:]]
    prefix = re.sub(r"[^A-Za-z0-9_]+", "-", tenant).strip("-")[:64] or "tenant"

    async def export_all() -> str | None:
        async with open_registry(settings.postgres) as registry:
            cursor = await exports.cursor_after(registry, last[0]) if last else Cursor()
            if last and not cursor.sequence:
                say("This registry has no record of exporting that bundle, so everything follows it again.")
            last_hash = cursor.bundle_hash
            async for made in exports.export(registry, tenant, cursor):
                last_hash = made.bundle_hash
                name = f"{prefix}-{made.first_sequence:012}-{last_hash.removeprefix('sha256:')[:12]}.json"
                Path(output).mkdir(parents=True, exist_ok=True)
                durable.write(Path(output, name), made.data, durable.PUBLIC)
                say(f"Wrote {Path(output, name)}: {counted(made.event_count, 'event')}.")
            if last and last_hash == cursor.bundle_hash:
                say("Nothing was appended since that bundle.")
            return last_hash

    if not (last_hash := asyncio.run(export_all())):
        raise InputError(
            f"the registry has no events of the tenant {tenant}; run `stocktake registry record`"
        )
    click.echo(last_hash)
