"""Answer a view as a page, as JSON or as CSV, within the tenants of the token."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import Any

from aiohttp import web

from stocktake.errors import InputError
from stocktake.settings import Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Tenants
from stocktake.stores.postgres.tokens import Token
from stocktake.text import csv_lines
from stocktake.web.access import identify
from stocktake.web.parameters import read_all
from stocktake.web.rendering import render
from stocktake.web.views import API, Listing, NotFoundError, Question, View

SETTINGS = web.AppKey("settings", Settings)
STORE = web.AppKey("store", ClickHouse)
_LINES_AT_ONCE = 2000


async def respond(view: View, request: web.Request) -> web.Response:
    token = await identify(request)
    try:
        return await _answer(view, request, token)
    except InputError as error:
        if request.path.startswith(API):
            raise
        # A view with a form shows it again, with what was typed.
        is_missing = isinstance(error, NotFoundError)
        template = f"{view.name}.html" if not (is_missing or view.is_of_one_asset) else "error.html"
        values = {"heading": "Not found" if is_missing else "That cannot be answered", "error": str(error)}
        return render(request, template, status=404 if is_missing else 400, token=token, **values)


async def _answer(view: View, request: web.Request, token: Token) -> web.Response:
    arguments = read_all(view.parameters, list(request.query.items()))
    arguments.update(request.match_info)
    if any("\0" in part for part in request.match_info.values()):
        raise NotFoundError("nothing has that name")
    form = arguments["format"] or ("json" if request.path.startswith(API) else "page")
    if form == "csv":
        arguments |= {"limit": None, "after": None}
    tenants = _narrow(token, arguments["tenant"])
    question = Question(request.app[SETTINGS], request.app[STORE], tenants, form == "page", arguments)
    answer = await view.answer(question)
    if form == "csv":
        return web.Response(
            body=_csv(answer.listing),
            content_type="text/csv",
            charset="utf-8",
            headers={"Content-Disposition": f'attachment; filename="{view.name}.csv"'},
        )
    rows, cursor = await asyncio.to_thread(answer.listing.page, arguments["after"], arguments["limit"])
    if form == "json":
        return web.json_response({"items": rows, "next": cursor, **answer.about})
    total = len(answer.listing.found)
    values = {"rows": rows, "total": total, "cursor": cursor, **answer.about, **answer.shown}
    if view.is_of_one_asset:  # Its tenant names the asset, and should not narrow the pages that follow.
        values["tenant"] = None
    return render(request, f"{view.name}.html", status=200, token=token, error=None, **values)


def _narrow(token: Token, tenant: str | None) -> Tenants:
    if tenant is None:
        return token.tenants
    allowed: Sequence[str] = [tenant] if token.tenants is None else token.tenants
    if tenant not in allowed:
        raise NotFoundError("this token does not cover that tenant")
    return [tenant]


async def _csv(listing: Listing[Any]) -> AsyncIterator[bytes]:
    lines = csv_lines(map(listing.row, listing.found), listing.columns)
    while text := await asyncio.to_thread("".join, islice(lines, _LINES_AT_ONCE)):
        yield text.encode()
