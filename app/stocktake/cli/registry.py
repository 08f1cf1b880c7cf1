import sys
from typing import TYPE_CHECKING, Any

import click

from stocktake.cli.options import format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, say
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.registry.audit import Head
    from stocktake.registry.export import StoredEvent
    from stocktake.settings import Settings


@click.group()
def registry() -> None:
    """Record the fleet as hash-chained events, and audit them."""


@registry.command()
@tenant_filter
@click.option(
    "--accept-loss", is_flag=True, help="After a restore, go on without events that were never exported."
)
@with_settings
def record(settings: "Settings", tenant: str | None, accept_loss: bool) -> None:
    """Append an event for each host that changed or was retired.

    A host that has not changed gets one too, if it still reports and its last is over 25 days old.
    """
    import asyncio
    import time
    from collections import Counter

    from stocktake.cli.reading import inventory_of, tenants
    from stocktake.registry.bridge import CREATED, TOMBSTONED, UPDATED
    from stocktake.stores import recording
    from stocktake.stores.postgres.registry import open_registry

    async def record_all() -> Counter[str]:
        with inventory_of(settings) as inventory:
            async with open_registry(settings.postgres) as store:
                return await recording.record(
                    inventory, store, tenants(tenant), time.time_ns(), accept_loss=accept_loss
                )

    tally = asyncio.run(record_all())
    unchanged = tally.pop(recording.UNCHANGED, 0)
    say(
        f"Appended {counted(tally.total(), 'event')}: {tally[CREATED]:,} new, {tally[UPDATED]:,} updated, "
        f"{tally[TOMBSTONED]:,} retired. {counted(unchanged, 'host')} had not changed."
    )


@registry.command()
@click.argument("asset", required=False)
@tenant_filter
@format_option
@with_settings
def show(settings: "Settings", asset: str | None, tenant: str | None, form: str) -> None:
    """List each asset's latest event, or one asset's whole chain.

    ASSET is an asset id, or an external id such as a host's agent id. With --format json, the list is a
    copy of the heads for `registry audit --heads`, and a chain includes its payloads.
    """
    import asyncio
    import json

    from stocktake.errors import InputError
    from stocktake.registry.listing import EVENT_FIELDS, event_row
    from stocktake.stores.postgres import reads
    from stocktake.stores.postgres.registry import open_registry

    def with_payload(stored: "StoredEvent") -> dict[str, Any]:
        # A number that a float would change stays text, as it was spelled.
        def number(token: str) -> float | int | str:
            value = json.loads(token) if len(token) < 100 else None
            return value if value is not None and json.dumps(value) == token else token

        try:
            payload = json.loads(bytes(stored.event.payload), parse_float=number, parse_int=number)
        except ValueError:
            raise InputError(f"{stored.event.event_id} is damaged; run `stocktake registry audit`") from None
        return event_row(stored) | {"payload": payload}

    async def read() -> list[dict[str, Any]]:
        async with open_registry(settings.postgres) as store:
            connection, describe = store.connection, with_payload if form == "json" else event_row
            if asset and (
                chain := [describe(each) async for each in reads.chains(connection, tenant, asset)]
            ):
                return chain
            heads = await reads.head_rows(connection, None if tenant is None else [tenant])
            if asset is None:
                return heads
            return [
                describe(each)
                for head in heads
                if head["external_id"] == asset
                async for each in reads.chains(connection, head["tenant_id"], head["asset_id"])
            ]

    rows = asyncio.run(read())
    if asset is not None and not rows:
        raise InputError(f"the registry has no asset {asset}; `stocktake registry show` lists them")
    is_one_chain = asset is not None and len({row["asset_id"] for row in rows}) == 1
    shown = (*EVENT_FIELDS[: EVENT_FIELDS.index("tombstone")], "event_hash" if is_one_chain else "asset_id")
    print_listing(rows, EVENT_FIELDS, form, table_columns=shown)
    if not rows:
        say("The registry is empty. Fill it with `stocktake registry record` or `stocktake bundle apply`.")


@registry.command()
@tenant_filter
@click.option("--heads", metavar="FILE", help="An earlier `registry show --format json`, kept elsewhere.")
@format_option
@with_settings
def audit(settings: "Settings", tenant: str | None, heads: str | None, form: str) -> None:
    """Recompute every hash and link, and name what is broken or missing.

    Only --heads can reveal that the latest events were cut off.
    """
    import asyncio

    from stocktake.registry.audit import Auditor, Finding
    from stocktake.stores.postgres import reads
    from stocktake.stores.postgres.registry import open_registry

    kept = (
        [head for head in _read_heads(heads) if tenant in (None, head.tenant_id)] if heads is not None else []
    )
    auditor = Auditor(kept)

    async def run() -> list[Finding]:
        async with open_registry(settings.postgres) as store:
            return await reads.audit(store.connection, tenant, auditor)

    findings = asyncio.run(run())
    print_listing([finding._asdict() for finding in findings], Finding._fields, form)
    against = f", against {counted(len(kept), 'kept head')}" if heads else ""
    verdict = counted(len(findings), "fault") if findings else "all intact"
    checked = f"{counted(auditor.events, 'event')} of {counted(auditor.assets, 'asset')}"
    say(f"Checked {checked}{against}: {verdict}.")
    if findings:
        sys.exit(1)


def _read_heads(path: str) -> list["Head"]:
    import msgspec

    from stocktake.errors import InputError
    from stocktake.registry.audit import Head
    from stocktake.sources.files import open_text

    with open_text(path) as file:
        try:
            return msgspec.json.decode(file.read(), type=list[Head])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}: is not the output of `registry show --format json`: {error}") from None
