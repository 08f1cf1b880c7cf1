"""The operator's commands for the roster."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from stocktake.cli.agent_run import run
from stocktake.cli.gateway_options import authority_options
from stocktake.cli.options import DIRECTORY, DURATION, FILE, format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, say

if TYPE_CHECKING:
    from stocktake.settings import Settings

_COLUMNS = ("agent_id", "tenant_id", "state", "may_send_bundles", "expires_at", "changed_at", "fingerprint")


@click.group()
def agent() -> None:
    """Enrol, revoke and list agents, or be one."""


@agent.command()
@click.argument("agent_id", metavar="AGENT")
@click.option("--tenant", default="default", show_default=True, help="Whose asset it is.")
@click.option("--output", metavar="DIR", type=DIRECTORY, required=True, help="For its credentials.")
@click.option("--csr", type=FILE, help="Certify the key of this signing request, and make no key.")
@click.option("--bundles", is_flag=True, help="Let it send bundles, about any asset of its tenant.")
@click.option("--valid-for", type=DURATION, help="Such as 90d. Default: as long as the CA.")
@authority_options
@with_settings
def enroll(
    settings: "Settings",
    agent_id: str,
    tenant: str,
    output: Path,
    csr: Path | None,
    bundles: bool,
    valid_for: int | None,
    ca_cert: Path | None,
    ca_key: Path | None,
) -> None:
    """Issue credentials and put the agent on the roster.

    Enrolling again replaces its certificate, tenant and rights.
    """
    import asyncio

    from stocktake.gateway import enrolment
    from stocktake.gateway.authority import authority_files, load_authority
    from stocktake.gateway.certificates import read_request

    if valid_for == 0:
        raise click.BadParameter("must be longer than that", param_hint="--valid-for")
    application = enrolment.Application(
        agent_id, tenant, bundles, valid_for, read_request(csr) if csr else None
    )
    broker = settings.broker
    authority = load_authority(*authority_files(settings.home, ca_cert, ca_key))
    previous = asyncio.run(enrolment.enroll(broker, authority, application, output))
    say(f"Enrolled {agent_id} in tenant {tenant}. Its credentials are in {output}")
    if previous:
        say(f"This replaces its earlier certificate, for tenant {previous.tenant_id}.")


@agent.command()
@click.argument("agent_id", metavar="AGENT")
@click.option("--output", metavar="DIR", type=DIRECTORY, required=True, help="For the key and the request.")
def request(agent_id: str, output: Path) -> None:
    """Make a key that stays on this host, and a request for `enroll --csr`."""
    from stocktake.errors import InputError
    from stocktake.gateway.certificates import AGENT_KEY, AGENT_REQUEST, new_request
    from stocktake.gateway.files import write_files

    if (output / AGENT_KEY).exists():
        raise InputError(f"{output / AGENT_KEY}: exists, and may be in use; choose another directory")
    write_files(output, new_request(agent_id))
    say(f"Sign {output / AGENT_REQUEST} with: stocktake agent enroll {agent_id} --csr FILE --output DIR")


@agent.command()
@click.argument("agent_ids", metavar="AGENT...", nargs=-1, required=True)
@with_settings
def revoke(settings: "Settings", agent_ids: tuple[str, ...]) -> None:
    """Stop agents from sending. What they sent is kept."""
    import asyncio

    from stocktake.gateway import enrolment

    asyncio.run(enrolment.revoke(settings.broker, agent_ids))
    say(f"Revoked {', '.join(agent_ids)}.")


@agent.command("list")
@tenant_filter
@format_option
@with_settings
def list_agents(settings: "Settings", tenant: str | None, form: str) -> None:
    """Show each agent's state, and when its certificate expires."""
    import asyncio
    import time

    from stocktake.streams.roster import read_roster
    from stocktake.times import SECOND, format_time

    def shown(instant: int) -> str | None:
        return format_time(instant - instant % SECOND) if instant else None

    now = time.time_ns()
    rows = [
        {
            "agent_id": entry.agent_id,
            "tenant_id": entry.tenant_id,
            "state": "expired" if entry.may_send and 0 < entry.expires_at < now else entry.state,
            "may_send_bundles": entry.may_send_bundles,
            "expires_at": shown(entry.expires_at),
            "changed_at": shown(entry.changed_at),
            "fingerprint": entry.fingerprint,
        }
        for _, entry in sorted(asyncio.run(read_roster(settings.broker)).items())
        if tenant in (None, entry.tenant_id)
    ]
    print_listing(rows, _COLUMNS, form, table_columns=_COLUMNS[:-1])
    if not rows and form == "table":
        say("No agent is enrolled. Add one with: stocktake agent enroll AGENT --output DIR")


agent.add_command(run)
