"""The link that signs a home's owner in to its pages."""

import asyncio

from filelock import FileLock

from stocktake.local.children import planned
from stocktake.local.home import Home, load, save
from stocktake.settings import Settings
from stocktake.stores.postgres.tokens import Tokens
from stocktake.web.links import sign_in_link


def owner_link(home: Home) -> str | None:
    """None if the stack has no pages. The token is kept with the passwords, and replaced only if revoked."""
    address = next((child.address for child in planned(home) if child.name == "web"), None)
    if address is None:
        return None
    with FileLock(home.run / "token.lock"):
        return sign_in_link(address, asyncio.run(_owner_secret(home)))


async def _owner_secret(home: Home) -> str:
    kept = home.path / "web-token.json"
    async with Tokens(Settings(home.path).postgres) as tokens:
        secret = load(kept, str)
        if not (secret and await tokens.by_secret(secret)):
            _, secret = await tokens.create("local stack", None)
            save(kept, secret)
    return secret
