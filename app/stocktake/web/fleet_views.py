"""The overview, the assets, one host, the search and the changes."""

import asyncio
from collections import Counter
from functools import lru_cache, partial
from typing import Any

from stocktake.errors import InputError
from stocktake.inventory.kinds import KINDS, PACKAGE
from stocktake.inventory.question import Question as Search
from stocktake.inventory.versions import Range
from stocktake.stores import listings
from stocktake.stores.clickhouse import history, host, overview, search, trust
from stocktake.stores.clickhouse.reads import Inventory
from stocktake.times import parse_time
from stocktake.web import parameters
from stocktake.web.parameters import RETIRED, SEEN_WITHIN, Parameter
from stocktake.web.views import Answer, Key, NotFoundError, Question, Row, View, by

_CHART_DAYS = 28
_TIMELINE_CHANGES = 200

_instant = lru_cache(maxsize=1 << 14)(parse_time)


async def _overview(question: Question) -> Answer:
    queries: list[Any] = [
        trust.assess,
        overview.systems,
        overview.scan_ages,
        partial(overview.changes_per_day, days=_CHART_DAYS),
    ]
    assets, systems, ages, days = await asyncio.gather(
        *(question.ask(partial(query, tenants=question.tenants)) for query in queries)
    )
    flagged = [listings.asset_row(each) for each in assets if each.flags]
    series = {
        "assets": [("all", len(assets)), ("flagged", len(flagged))],
        "system": systems,
        "scan_age": ages,
    }
    for change in overview.Day._fields[1:]:
        series[change] = [(day.day, getattr(day, change)) for day in days]
    rows = [
        {"figure": figure, "label": label, "count": count}
        for figure, counts in series.items()
        for label, count in counts
    ]
    shown = {"assets": len(assets), "flagged": flagged, "systems": systems, "ages": ages, "days": days}
    return Answer(rows, ("figure", "label", "count"), shown=shown)


async def _assets(question: Question) -> Answer:
    found = await question.ask(
        lambda inventory: trust.assess(
            inventory, question.tenants, seen_within=question["seen_within"], retired=question["retired"]
        )
    )
    rows = [listings.asset_row(each) for each in found if each.flags or not question["flagged"]]
    return Answer(_containing(rows, question, "agent_id", "hostname", "ip", "os"), listings.ASSET_COLUMNS)


async def _host(question: Question) -> Answer:
    kind, agents = KINDS[question["kind"]], [question["agent"]]
    if question["at"] is not None:
        history.with_history(kind)

    def read(inventory: Inventory) -> Answer:
        found = trust.assess(inventory, question.tenants, agents, retired=True)
        if not found:
            raise NotFoundError("there is no such asset")
        if len(found) > 1:
            raise InputError("several tenants have this agent; choose one with the parameter tenant")
        asset = found[0].asset
        held = host.view(inventory, asset, kind, at=question["at"])
        about = {"asset": listings.asset_row(found[0]), "scan": listings.describe_scan(held)}
        changes = (
            history.changes(inventory, [asset.tenant_id], 0, agents=agents, retired=True)
            if question.is_page
            else []
        )
        shown = {
            "kind": kind,
            "is_known": held.is_known,
            "reported": list(asset.kinds),
            "at": listings.stamp(question["at"]),
            "timeline": [listings.change_row(each) for each in changes[:_TIMELINE_CHANGES]],
            "change_count": len(changes),
        }
        rows = _containing(listings.item_rows(held), question, *(field.name for field in kind.fields))
        return Answer(rows, listings.item_columns([kind]), about, shown)

    return await question.ask(read)


async def _find(question: Question) -> Answer:
    if question["name"] is None:
        if question.is_page and not question["range"]:
            return Answer([], (), shown={"coverage": None})
        raise InputError("name: is required; * matches any name")
    kind, show = KINDS[question["kind"]], question["show"]

    async def run(versions: Range | None, first_seen: bool = False) -> search.Answer:
        narrowing = (question[name] for name in ("os", "manager", "seen_within", "retired"))
        asked = Search(question["name"], versions, kind, *narrowing)
        return await question.ask(
            lambda store: search.find(store, question.tenants, asked, first_seen=first_seen)
        )

    first_seen = show == "matches" and question["first_seen"]
    answer = await run(question["range"], first_seen)
    columns: Any = listings.HOST_COLUMNS
    if show == "matches":
        rows = [listings.match_row(match, kind) for match in answer.matches]
        columns = [*listings.match_columns(kind), *listings.FIRST_SEEN_COLUMNS * first_seen]
    elif show == "summary":
        rows, columns = [listings.spread_row(each) for each in answer.spread()], listings.SPREAD_COLUMNS
    else:
        rows = listings.missing_rows(answer) if show == "missing" else listings.unknown_rows(answer)
    coverage = {
        "found": len({match.host.key for match in answer.matches if match.verdict.comparable}),
        "missing": sum(certain for _, certain in answer.missing()),
        "incomparable": sum(not match.verdict.comparable for match in answer.matches),
        "searched": len(answer.searched),
        "unknown": len(answer.unknown),
        "managers": answer.managers,
        "text": listings.coverage(answer),
    }
    shown: dict[str, Any] = {"kind": kind, "show": show}
    if question.is_page:  # The chart also shows the versions outside the range, which is where to upgrade to.
        shown["inside"] = {each[:3]: each.comparable for each in answer.spread()}
        spread = (await run(None) if question["range"] else answer).spread()
        shown["spread"] = sorted(
            spread, key=lambda each: (True, False, None).index(shown["inside"].get(each[:3]))
        )
    return Answer(rows, columns, {"coverage": coverage}, shown)


async def _changes(question: Question) -> Answer:
    agents = question["agent"] and [question["agent"]]
    if question["until"] is not None and question["since"] > question["until"]:
        raise InputError("since: is after until")

    def read(inventory: Inventory) -> list[listings.Row]:
        if agents and not inventory.assets(question.tenants, agents):
            raise InputError("agent: there is no such asset")
        found = history.changes(
            inventory,
            question.tenants,
            question["since"],
            until=question["until"],
            agents=agents,
            kind=KINDS.get(question["kind"]),
            seen_within=question["seen_within"],
            retired=question["retired"] or bool(agents),
        )
        return _containing(list(map(listings.change_row, found)), question, "name")

    rows = await question.ask(read)
    return Answer(rows, listings.CHANGE_COLUMNS, {"counts": dict(Counter(row["change"] for row in rows))})


def _containing(rows: list[listings.Row], question: Question, *fields: str) -> list[listings.Row]:
    if not (wanted := (question["q"] or "").casefold()):
        return rows
    return [row for row in rows if any(wanted in str(row[name] or "").casefold() for name in fields)]


def _item_key(row: Row) -> Key:
    """The variants of one id differ in their name or their version."""
    names = ("tenant_id", "agent_id", "name", "item_id", "version", "manager")
    return [row.get(name, "") for name in names]


def _find_key(row: Row) -> Key:
    return [*_item_key(row), row["status"] if "hosts" in row else ""]


VIEWS = [
    View("overview", "/", "The figures behind the charts.", _overview, by("figure", "label")),
    View(
        "assets",
        "/assets",
        "The machines that have reported, and which to distrust.",
        _assets,
        by("tenant_id", "agent_id"),
        [
            Parameter("q", "Only assets whose id, host name, address or system holds this text."),
            parameters.flag("flagged", "Only assets whose answers there is a reason to distrust."),
            SEEN_WITHIN,
            RETIRED,
        ],
    ),
    View(
        "host",
        "/assets/{agent}",
        "What one asset has of one kind, or had.",
        _host,
        _item_key,
        [
            parameters.kind("Which items.", PACKAGE.name),
            parameters.moment("at", "What it had at that time."),
            Parameter("q", "Only items with this text in a field."),
        ],
        {"asset": "Its row among the assets.", "scan": "How far the list can be trusted, in words."},
    ),
    View(
        "find",
        "/find",
        "The hosts that have something, or lack it.",
        _find,
        _find_key,
        [
            Parameter("name", "A package or its source package, in any case. It may hold *. Required."),
            Parameter("range", "Such as >=2.0,<2.17.1, compared in each manager's own order.", Range.parse),
            parameters.kind("What to search.", PACKAGE.name),
            parameters.choice(
                "show",
                "Matches, hosts that lack it, hosts that could not be searched, or hosts per version.",
                ("matches", "missing", "unknown", "summary"),
                "matches",
            ),
            parameters.flag("first_seen", "Also say since when each host has had it."),
            Parameter("os", "Only hosts on this system, such as debian 12."),
            Parameter("manager", "Only packages of this manager, such as dpkg."),
            SEEN_WITHIN,
            RETIRED,
        ],
        {"coverage": "How many assets have it, lack it, were searched (also by manager) and are unknown."},
    ),
    View(
        "changes",
        "/changes",
        "What was added, removed or changed, newest first.",
        _changes,
        lambda row: [-_instant(row["at"]), row["kind"], *_item_key(row)],
        [
            parameters.moment("since", "From this time.", "7d"),
            parameters.moment("until", "Up to this time."),
            Parameter("agent", "Only this asset."),
            parameters.kind("Only this kind."),
            Parameter("q", "Only items whose name holds this text."),
            SEEN_WITHIN,
            RETIRED,
        ],
        {"counts": "How many were added, removed and changed."},
    ),
]
