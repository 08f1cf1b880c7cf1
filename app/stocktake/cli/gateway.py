from pathlib import Path
from typing import TYPE_CHECKING

import click

from stocktake.cli.gateway_options import authority_options
from stocktake.cli.options import FILE, parse_address, with_settings
from stocktake.tuning import tune_for_streaming

if TYPE_CHECKING:
    from stocktake.settings import Settings


@click.command()
@click.option(
    "--listen",
    metavar="ADDRESS:PORT",
    default="127.0.0.1:8443",
    show_default=True,
    callback=parse_address,
    help="Where agents connect.",
)
@click.option(
    "--name", "names", metavar="HOST", multiple=True, help="A name or address that agents use for it."
)
@click.option(
    "--id", "gateway_id", default="ingest-gateway", show_default=True, help="Stamped on each record."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="For status pages. Default: any free one."
)
@click.option("--bind", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="For status pages.")
@click.option("--cert", type=FILE, help="The gateway's own certificate. Default: one signed by the CA.")
@click.option("--key", type=FILE, help="The key of --cert.")
@authority_options
@with_settings
def gateway(
    settings: "Settings",
    listen: tuple[str, int],
    names: tuple[str, ...],
    gateway_id: str,
    port: int,
    bind: str,
    cert: Path | None,
    key: Path | None,
    ca_cert: Path | None,
    ca_key: Path | None,
) -> None:
    """Take inventory and bundles from enrolled agents, over mutual TLS."""
    tune_for_streaming()

    import asyncio

    from stocktake.gateway.authority import authority_files, load_authority
    from stocktake.gateway.server import run_gateway
    from stocktake.gateway.tls import TlsFiles, issue_gateway_certificate, server_context
    from stocktake.inventory.record import ID
    from stocktake.logs import start_logging

    if not ID.fullmatch(gateway_id):
        raise click.BadParameter("use 1 to 64 letters, digits, '.', '_', ':' or '-'", param_hint="--id")
    if bool(cert) != bool(key) or (cert and names):
        raise click.UsageError("--cert and --key go together, and in place of --name")
    broker = settings.broker
    if not (cert and ca_cert):  # With a certificate of its own, a gateway needs no key of the CA.
        ca_cert, ca_key = authority_files(settings.home, ca_cert, ca_key)
    if not (cert and key):
        assert ca_key
        hosts = names if listen[0] in ("0.0.0.0", "::") else (*names, listen[0])
        cert = key = issue_gateway_certificate(
            load_authority(ca_cert, ca_key), hosts, settings.home / "gateway"
        )
    tls = server_context(TlsFiles(cert, key, ca_cert))
    start_logging()
    asyncio.run(run_gateway(broker, tls, listen, (bind, port), gateway_id))
