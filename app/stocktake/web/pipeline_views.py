"""The registry's chains, the quarantine and the workers."""

import asyncio
import hmac
from collections import Counter
from dataclasses import asdict
from typing import Any

from stocktake.errors import InputError, SetupError, UnavailableError
from stocktake.registry.audit import Auditor
from stocktake.registry.listing import EVENT_FIELDS, event_row
from stocktake.stores.postgres import reads
from stocktake.stores.postgres.connection import connect
from stocktake.streams.feeds import TOPICS, feed_status, feeds_of
from stocktake.streams.quarantine import ENTRY_FIELDS, Entry, read_entries
from stocktake.web.parameters import Parameter
from stocktake.web.views import NOT_A_CURSOR, Answer, Key, Listing, NotFoundError, Question, View, by, rows_by

_STATUS_FIELDS = ("worker", "state", "quarantined")
_OPERATOR_FIELDS = ("topic", "group", "members", "lag", "overtaken")


async def _registry(question: Question) -> Answer:
    after = question["after"] or ["", ""]
    if len(after) != 2 or not all(isinstance(part, str) and "\0" not in part for part in after):
        raise InputError(f"after: {NOT_A_CURSOR}")
    async with connect(question.settings.postgres) as connection:
        # One more than a page shows that there is another.
        rows = await reads.head_rows(
            connection, question.tenants, after, question["limit"] and question["limit"] + 1
        )
    return Answer(rows_by(by("tenant_id", "asset_id"), rows, EVENT_FIELDS))


async def _chain(question: Question) -> Answer:
    if not (question["tenant"] and question["asset"]):
        raise InputError("a chain is named by both tenant and asset")
    rows, auditor = [], Auditor([])
    async with connect(question.settings.postgres) as connection:
        async for stored in reads.chains(connection, question["tenant"], question["asset"]):
            auditor.add(stored)
            rows.append(event_row(stored))
    if not rows:
        raise NotFoundError("the registry has no such asset")
    faults = [finding._asdict() for finding in auditor.findings()]
    listing = rows_by(lambda row: [-row["position"]], rows, EVENT_FIELDS)
    return Answer(listing, {"faults": faults}, {"head": rows[-1]})


async def _visible_entries(question: Question, feed: str) -> list[Entry]:
    """An entry whose tenant is unknown could be anyone's, so only a token for all of them sees it."""
    entries = await read_entries(question.settings.broker, TOPICS[feed])
    return [entry for entry in entries if question.may_see(entry.tenant_id)]


async def _quarantine(question: Question) -> Answer:
    feeds = await asyncio.gather(*(_visible_entries(question, feed) for feed in feeds_of(question.settings)))
    entries = [entry for feed in feeds for entry in feed]
    # Offsets would tell a tenant how much the others send, so even its cursor holds only a keyed hash.
    hidden = {} if question.tenants is None else dict.fromkeys(("partition", "offset"))
    secret = f"{question.settings.broker} {question.settings.postgres}".encode()

    def key(entry: Entry) -> Key:
        place = [entry.topic.name, entry.partition, -entry.offset]
        return [
            -entry.received_at,
            hmac.digest(secret, str(place).encode(), "sha256").hex() if hidden else place,
        ]

    found = sorted((entry for entry in entries if question["reason"] in (None, entry.reason)), key=key)
    listing = Listing(found, key, lambda entry: entry.as_row() | hidden, ENTRY_FIELDS)
    return Answer(listing, {"reasons": dict(Counter(entry.reason for entry in entries))})


async def _status(question: Question) -> Answer:
    shares: dict[str, list[dict[str, Any]]] = {}

    async def describe(name: str) -> dict[str, Any]:
        try:
            feed = await feed_status(question.settings, name)
        except (UnavailableError, SetupError) as error:
            state = f"cannot reach {error.service}" if isinstance(error, UnavailableError) else "not set up"
            return {"worker": name, "state": state, "quarantined": None}
        row = {"worker": name, "state": "running" if feed.members else "stopped"}
        if question.tenants is not None:  # Lag and totals would tell how much the others send.
            return row | {"quarantined": len(await _visible_entries(question, name))}
        shares[name] = [asdict(member) for member in feed.members]
        figures = feed.topic.name, feed.group, len(feed.members), feed.lag, feed.overtaken
        return (
            row
            | {"quarantined": feed.quarantined.total()}
            | dict(zip(_OPERATOR_FIELDS, figures, strict=True))
        )

    rows = await asyncio.gather(*map(describe, feeds_of(question.settings)))
    columns = _STATUS_FIELDS + (_OPERATOR_FIELDS if question.tenants is None else ())
    return Answer(rows_by(by("worker"), rows, columns), shown={"shares": shares})


VIEWS = [
    View("registry", "/registry", "The latest event of each chain.", _registry),
    View(
        "chain",
        "/registry/chain",
        "One asset's chain, newest first, with its hashes recomputed.",
        _chain,
        [Parameter("asset", "The asset's id. It and `tenant` are required.")],
        {"faults": "What recomputing the hashes and links found. Empty if the chain is intact."},
    ),
    View(
        "quarantine",
        "/quarantine",
        "Refused records and bundles, newest first.",
        _quarantine,
        [Parameter("reason", "Only this reason.")],
        {"reasons": "How many entries have each reason."},
    ),
    View("status", "/status", "The workers. Lag is shown only to a token for all tenants.", _status),
]
