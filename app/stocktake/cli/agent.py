import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stocktake.cli.options import DURATION, KIND, Command, format_option, tenant_filter, with_settings
from stocktake.cli.output import print_listing, say
from stocktake.text import counted

if TYPE_CHECKING:
    from stocktake.settings import Settings

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_COLUMNS = ("agent_id", "tenant_id", "state", "may_send_bundles", "expires_at", "changed_at", "fingerprint")


def gateway_options(command: Command) -> Command:
    """Add `gateway` and `credentials`. Given credentials, a command always gets a gateway's URL too."""

    @click.option(
        "--gateway", metavar="URL", envvar="STOCKTAKE_GATEWAY", show_envvar=True, help="https://HOST:PORT"
    )
    @click.option(
        "--credentials",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        envvar="STOCKTAKE_CREDENTIALS",
        show_envvar=True,
        help="Go through the gateway, with what `agent enroll` wrote.",
    )
    @functools.wraps(command)
    def run(**arguments: Any) -> Any:
        if arguments["credentials"] and not arguments["gateway"]:
            arguments["gateway"] = _local_gateway(arguments)
        return command(**arguments)

    return run


def _local_gateway(arguments: dict[str, Any]) -> str:
    from stocktake.settings import LOCAL_URLS_FILE, SERVERS, Settings

    home = _home(arguments["home"])
    if any(map(arguments.get, SERVERS)) or not (home / LOCAL_URLS_FILE).exists():
        raise click.UsageError("--credentials needs the gateway's URL: give --gateway or STOCKTAKE_GATEWAY")
    return Settings(home).url("gateway")


def _home(named: str | None) -> Path:
    from stocktake.settings import default_home

    return Path(named).expanduser() if named else default_home()


def authority_options(command: Command) -> Command:
    command = click.option("--ca-key", type=FILE, help="The key of --ca-cert.")(command)
    return click.option("--ca-cert", type=FILE, help="Your own CA. Default: one made in the home.")(command)


@click.group()
def agent() -> None:
    """Enrol, revoke and list agents, or be one."""


@agent.command()
@click.argument("agent_id", metavar="AGENT")
@click.option("--tenant", default="default", show_default=True, help="Whose asset it is.")
@click.option("--output", metavar="DIR", type=_DIRECTORY, required=True, help="For its credentials.")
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
@click.option("--output", metavar="DIR", type=_DIRECTORY, required=True, help="For the key and the request.")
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


@agent.command()
@gateway_options
@click.option("--once", is_flag=True, help="Collect and send once, then exit.")
@click.option("--interval", type=DURATION, default="1h", show_default=True, help="Between collections.")
@click.option("--spool", metavar="DIR", type=_DIRECTORY, help="For unsent scans. Default: in the home.")
@click.option("--spool-size", metavar="MIB", type=click.IntRange(1), default=64, show_default=True)
@click.option("--kind", "kinds", type=KIND, multiple=True, help="Only these kinds. Default: all.")
@click.option("--root", metavar="DIR", type=_DIRECTORY, help="Read this file tree instead of the machine.")
@click.option("--command-lines", is_flag=True, help="Include those of processes. They may hold secrets.")
@click.option("--home", metavar="DIR", envvar="STOCKTAKE_HOME", show_envvar=True, help="Holds the spool.")
def run(
    home: str | None,
    gateway: str | None,
    credentials: Path | None,
    once: bool,
    interval: int,
    spool: Path | None,
    spool_size: int,
    kinds: tuple[str, ...],
    root: Path | None,
    command_lines: bool,
) -> None:
    """Keep a gateway told what is on this machine."""
    import asyncio
    import logging

    from stocktake.errors import UnavailableError
    from stocktake.gateway.client import GatewayClient
    from stocktake.gateway.endpoint import Endpoint
    from stocktake.gateway.spool import Spool
    from stocktake.logs import start_logging
    from stocktake.sources.host import Scan, collect
    from stocktake.times import SECOND

    if not (credentials and gateway):
        raise click.UsageError("give --credentials, the directory that `agent enroll` wrote")
    if not interval:
        raise click.BadParameter("must be longer than that", param_hint="--interval")

    def connect() -> GatewayClient:
        return GatewayClient(gateway, credentials)

    def scan(agent_id: str, at: int) -> list[Scan]:
        return collect(root=root, agent=agent_id, collected_at=at, kinds=kinds, command_lines=command_lines)

    directory = spool or _home(home) / "spool" / connect().agent_id
    with Spool(directory, spool_size << 20) as opened:
        endpoint = Endpoint(connect, scan, opened, say if once else logging.getLogger(__name__).warning)
        if not once:
            start_logging()
            asyncio.run(endpoint.run_until_stopped(interval / SECOND))
            return
        try:
            outcome = asyncio.run(endpoint.run_once())
        except UnavailableError as error:
            error.add_note(f"{directory} keeps {counted(len(opened.waiting()), 'scan')} for the next run.")
            raise
    say(f"Sent {counted(outcome.sent, 'scan')}; {counted(outcome.unchanged, 'kind')} had not changed.")
    if outcome.problems:
        raise SystemExit(1)
