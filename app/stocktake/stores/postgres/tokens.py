"""Tokens for the pages and the API, and the sessions that browsers swap them for. Only hashes are stored."""

import asyncio
import hashlib
import secrets
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self

from stocktake.errors import InputError, UnavailableError
from stocktake.stores.postgres.connection import Connection, connect

SESSION_LIFETIME = timedelta(days=7)

_ANSWER_SECONDS = 15
_STATE = """CASE WHEN revoked_at IS NOT NULL THEN 'revoked'
    WHEN web_tokens.expires_at <= now() THEN 'expired' ELSE 'active' END"""
_COLUMNS = f"token_id, name, tenants, created_at, web_tokens.expires_at, {_STATE}"


@dataclass(frozen=True)
class Token:
    token_id: str
    name: str
    tenants: list[str] | None  # None is every tenant.
    created_at: datetime
    expires_at: datetime | None
    state: str


class Tokens:
    """Tasks share its one connection, which it opens when first used and again after an outage."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._turn = asyncio.Lock()
        self._closing = AsyncExitStack()
        self._connection: Connection | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._disconnect()

    async def create(
        self, name: str, tenants: list[str] | None, lifetime: timedelta | None = None
    ) -> tuple[Token, str]:
        """Return the token and its secret, which cannot be had again."""
        secret = f"stk_{secrets.token_hex(32)}"
        [row] = await self._rows(
            f"""INSERT INTO web_tokens (token_id, digest, name, tenants, expires_at)
                VALUES ($1, $2, $3, $4, now() + $5::interval) RETURNING {_COLUMNS}""",
            secrets.token_hex(6),
            _digest(secret),
            name,
            tenants,
            lifetime,
        )
        return Token(*row), secret

    async def all(self) -> list[Token]:
        return [Token(*row) for row in await self._rows(f"SELECT {_COLUMNS} FROM web_tokens ORDER BY 4")]

    async def revoke(self, token_id: str) -> Token:
        rows = await self._rows(
            f"""UPDATE web_tokens SET revoked_at = coalesce(revoked_at, now())
                WHERE token_id = $1 RETURNING {_COLUMNS}""",
            token_id,
        )
        if not rows:  # What was given is not repeated, since it may be the secret.
            raise InputError("no token has that id; `stocktake token list` shows them")
        return Token(*rows[0])

    async def by_secret(self, secret: str) -> Token | None:
        return await self._active("WHERE digest = $1", secret)

    async def by_session(self, session: str) -> Token | None:
        return await self._active(
            "JOIN web_sessions AS s USING (token_id) WHERE s.digest = $1 AND s.expires_at > now()", session
        )

    async def start_session(self, token: Token) -> str:
        session = secrets.token_hex(32)
        await self._rows(
            """WITH old AS (DELETE FROM web_sessions WHERE expires_at <= now())
               INSERT INTO web_sessions VALUES ($1, $2, now() + $3::interval) ON CONFLICT DO NOTHING""",
            _digest(session),
            token.token_id,
            SESSION_LIFETIME,
        )
        return session

    async def end_session(self, session: str) -> None:
        await self._rows("DELETE FROM web_sessions WHERE digest = $1", _digest(session))

    async def _active(self, clause: str, secret: str) -> Token | None:
        rows = await self._rows(
            f"SELECT {_COLUMNS} FROM web_tokens {clause} AND {_STATE} = 'active'", _digest(secret)
        )
        return Token(*rows[0]) if rows else None

    async def _rows(self, query: str, *arguments: object) -> list[Any]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._turn:
                if self._connection:
                    try:
                        return await self._connection.rows(query, *arguments)
                    except UnavailableError:  # The server may have restarted since it was last used.
                        await self._disconnect()
                self._connection = await self._closing.enter_async_context(connect(self._url))
                return await self._connection.rows(query, *arguments)
        except TimeoutError:
            raise UnavailableError("Postgres", "it did not answer in time") from None

    async def _disconnect(self) -> None:
        self._connection = None
        await self._closing.aclose()


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
