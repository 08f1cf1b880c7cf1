"""Who is asking: a token in a header, or the session that a browser swapped one for."""

import re

from aiohttp import web

from stocktake.stores.postgres.tokens import SESSION_LIFETIME, Token, Tokens
from stocktake.web.rendering import render

TOKENS = web.AppKey("tokens", Tokens)

_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]*")


class NotSignedInError(Exception):
    """The request has no token or session that is still good."""


async def identify(request: web.Request) -> Token:
    """Asked of the store on every request, so that revoking a token takes effect at once."""
    tokens, token = request.app[TOKENS], None
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        token = await tokens.by_secret(secret.strip())
    elif session := request.cookies.get(_cookie_name(request)):
        token = await tokens.by_session(session)
    if token is None:
        raise NotSignedInError
    return token


def sign_in_page(request: web.Request, destination: str, *, refused: bool = False) -> web.Response:
    return render(request, "sign_in.html", status=401, destination=destination, refused=refused)


async def sign_in(request: web.Request) -> web.Response:
    """Redirect, so that the token stays neither in the address bar nor in the browser."""
    given = await _form(request) if request.method == "POST" else dict(request.query)
    destination = given["next"] if _OWN_ADDRESS.fullmatch(given.get("next", "")) else "/"
    secret = given.get("token", "").strip()
    if not (token := secret and await request.app[TOKENS].by_secret(secret)):
        return sign_in_page(request, destination, refused=bool(secret))
    response = web.Response(status=303, headers={"Location": destination})
    response.set_cookie(
        _cookie_name(request),
        await request.app[TOKENS].start_session(token),
        max_age=int(SESSION_LIFETIME.total_seconds()),
        httponly=True,
        samesite="Lax",  # With Strict, a link from a ticket or a chat would arrive signed out.
        secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
    )
    return response


async def sign_out(request: web.Request) -> web.Response:
    await _form(request)
    await request.app[TOKENS].end_session(request.cookies.get(_cookie_name(request), ""))
    response = web.Response(status=303, headers={"Location": "/"})
    response.del_cookie(_cookie_name(request))
    return response


async def _form(request: web.Request) -> dict[str, str]:
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise web.HTTPForbidden(reason="This form was sent from another site")
    try:
        return {name: value for name, value in (await request.post()).items() if isinstance(value, str)}
    except (ValueError, LookupError):
        raise web.HTTPBadRequest(reason="This form cannot be read") from None


def _cookie_name(request: web.Request) -> str:
    # Browsers share cookies between a host's ports, and several stacks may run side by side.
    port = request.host.rpartition(":")[2]
    return f"stocktake-{port}" if port.isascii() and port.isdigit() else "stocktake"
