"""`web` and `token`: the pages, the API and who may read them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stocktake.cli.options import DURATION, FILE, format_option, parse_address, with_settings
from stocktake.cli.output import print_listing, say

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    from stocktake.settings import Settings
    from stocktake.stores.postgres.tokens import Tokens

_COLUMNS = ("token_id", "name", "state", "all_tenants", "tenants", "created_at", "expires_at")
_LONGEST_LIFETIME_DAYS = 36_500


@click.command()
@click.option(
    "--listen", metavar="HOST:PORT", default="127.0.0.1:8080", callback=parse_address, show_default=True
)
@click.option("--cert", type=FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--key", type=FILE, help="Its PEM key, unless the same file holds it.")
@click.option(
    "--plain-http", is_flag=True, help="Allow HTTP beyond loopback, as behind a proxy that adds TLS."
)
@with_settings
def web(
    settings: "Settings", listen: tuple[str, int], cert: Path | None, key: Path | None, plain_http: bool
) -> None:
    """Serve the pages and the JSON API. Both need a token."""
    import asyncio

    from stocktake.logs import start_logging
    from stocktake.web.server import is_loopback, serve, tls_context

    host, port = listen
    if key and not cert:
        raise click.UsageError("--key needs --cert")
    if not (cert or plain_http or is_loopback(host)):
        raise click.UsageError(
            "tokens would cross the network in the clear: give --cert and --key, "
            "or --plain-http if a proxy adds TLS"
        )
    start_logging()
    asyncio.run(serve(settings, host, port, tls_context(cert, key) if cert else None))


@click.group()
def token() -> None:
    """Create, list and revoke tokens for the pages and the API."""


@token.command()
@click.argument("name", default="unnamed")
@click.option("--tenant", "tenants", multiple=True, help="A tenant that it may read. Repeat it for more.")
@click.option("--all-tenants", is_flag=True, help="Let it read every tenant, present and future.")
@click.option("--expires", type=DURATION, help="How long it lasts, such as 90d. Default: until revoked.")
@with_settings
def create(
    settings: "Settings", name: str, tenants: tuple[str, ...], all_tenants: bool, expires: int | None
) -> None:
    """Print a new token. It is stored hashed, so it is shown only now.

    NAME says whom or what it is for.
    """
    from datetime import timedelta

    from stocktake.local import describe
    from stocktake.times import DAY
    from stocktake.web.links import sign_in_link

    if bool(tenants) == all_tenants:
        raise click.UsageError("say what it may read: either --tenant or --all-tenants")
    if not all(text and text.encode(errors="ignore").decode() == text for text in (name, *tenants)):
        raise click.UsageError("a name or a tenant must be valid text, and not empty")
    if expires is not None and not 0 < expires <= _LONGEST_LIFETIME_DAYS * DAY:
        raise click.BadParameter(f"must be from 1s to {_LONGEST_LIFETIME_DAYS}d", param_hint="--expires")
    lifetime = timedelta(microseconds=expires // 1000) if expires else None
    made, secret = _ask(settings, lambda store: store.create(name, sorted(set(tenants)) or None, lifetime))
    click.echo(secret)
    say(f"Created the token {made.token_id}. It cannot be shown again.")
    for process in describe(settings.home) if settings.is_local else ():
        if process.name == "web":
            say(f"Sign in with: {sign_in_link(process.address, secret)}")


@token.command("list")
@format_option
@with_settings
def list_tokens(settings: "Settings", form: str) -> None:
    """List tokens, without their secrets."""
    from dataclasses import asdict

    rows = [
        asdict(each)
        | {"all_tenants": each.tenants is None, "tenants": each.tenants or []}
        | {"created_at": f"{each.created_at:%FT%TZ}"}
        | {"expires_at": each.expires_at and f"{each.expires_at:%FT%TZ}"}
        for each in _ask(settings, lambda store: store.all())
    ]
    print_listing(rows, _COLUMNS, form)
    if not rows:
        say("No tokens. Make one with: stocktake token create NAME --tenant TENANT")


@token.command()
@click.argument("token_id", metavar="ID")
@with_settings
def revoke(settings: "Settings", token_id: str) -> None:
    """Stop a token from working, and sign out the browsers that used it."""
    from stocktake.text import printable

    revoked = _ask(settings, lambda store: store.revoke(printable(token_id)))
    say(f"Revoked the token {revoked.token_id} ({revoked.name}).")


def _ask(settings: "Settings", question: "Callable[[Tokens], Awaitable[Any]]") -> Any:
    import asyncio

    from stocktake.stores.postgres.tokens import Tokens

    async def run() -> Any:
        async with Tokens(settings.postgres) as store:
            return await question(store)

    return asyncio.run(run())
