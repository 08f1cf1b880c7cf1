"""The overview, the assets, one host, the search and the changes."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from stocktake.errors import InputError
from stocktake.inventory.changes import name_of
from stocktake.inventory.kinds import KINDS, PACKAGE
from stocktake.inventory.question import Question as Search
from stocktake.inventory.versions import Range
from stocktake.stores import listings
from stocktake.stores.clickhouse import history, host, overview, search, trust
from stocktake.stores.clickhouse.assets import assets
from stocktake.stores.clickhouse.items import HeldItem
from stocktake.stores.clickhouse.reads import Inventory, together
from stocktake.text import cell
from stocktake.web import parameters
from stocktake.web.parameters import RETIRED, SEEN_WITHIN, Parameter
from stocktake.web.views import Answer, Key, Listing, NotFoundError, Question, View, by, rows_by

T = TypeVar("T")

_CHART_DAYS = 28
_TIMELINE_CHANGES = 200

_daily_changes = overview.DailyChanges()


async def _overview(question: Question) -> Answer:
    reads: list[Any] = [trust.assess, overview.systems, partial(_daily_changes.count, days=_CHART_DAYS)]
    assessed, systems, days = await question.ask(
        lambda inventory: together(*(partial(read, inventory, question.tenants) for read in reads))
    )
    ages = overview.scan_ages(each.asset for each in assessed)
    flagged = [listings.asset_row(each) for each in assessed if each.flags]
    series = {
        "assets": [("all", len(assessed)), ("flagged", len(flagged))],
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
    shown = {"assets": len(assessed), "flagged": flagged, "systems": systems, "ages": ages, "days": days}
    return Answer(rows_by(by("figure", "label"), rows, ("figure", "label", "count")), shown=shown)


async def _assets(question: Question) -> Answer:
    found = await question.ask(
        lambda inventory: trust.assess(
            inventory, question.tenants, seen_within=question["seen_within"], retired=question["retired"]
        )
    )
    texts = attrgetter("asset.agent_id", "asset.hostname", "asset.ip", "asset.os")
    found = _containing([each for each in found if each.flags or not question["flagged"]], question, texts)
    return Answer(Listing(found, attrgetter("asset.key"), listings.asset_row, listings.ASSET_COLUMNS))


async def _host(question: Question) -> Answer:
    kind, agents = KINDS[question["kind"]], [question["agent"]]
    if question["at"] is not None:
        history.with_history(kind)

    def assessed_view(inventory: Inventory) -> tuple[trust.Assessed, host.KindView]:
        found = trust.assess(inventory, question.tenants, agents, retired=True)
        if not found:
            raise NotFoundError("there is no such asset")
        if len(found) > 1:
            raise InputError("several tenants have this agent; choose one with the parameter tenant")
        return found[0], host.view(inventory, found[0].asset, kind, at=question["at"])

    def timeline(inventory: Inventory) -> list[history.Change]:
        if not question.is_page:
            return []
        return history.changes(inventory, question.tenants, 0, agents=agents, retired=True)

    (assessed, held), changes = await question.ask(
        lambda inventory: together(partial(assessed_view, inventory), partial(timeline, inventory))
    )
    about = {"asset": listings.asset_row(assessed), "scan": listings.describe_scan(held)}
    shown = {
        "kind": kind,
        "is_known": held.is_known,
        "reported": list(assessed.asset.kinds),
        "at": listings.stamp(question["at"]),
        "timeline": [listings.change_row(each) for each in changes[:_TIMELINE_CHANGES]],
        "change_count": len(changes),
    }
    found = sorted(_containing(held.items, question, lambda each: each.item.values()), key=_item_key)
    listing = Listing(found, _item_key, partial(listings.item_row, held), listings.item_columns([kind]))
    return Answer(listing, about, shown)


async def _find(question: Question) -> Answer:
    if question["name"] is None:
        if question.is_page and not question["range"]:
            return Answer(rows_by(by(), [], ()), shown={"coverage": None})
        raise InputError("name: is required; * matches any name")
    kind, show = KINDS[question["kind"]], question["show"]
    narrowing = [question[name] for name in ("os", "manager", "seen_within", "retired")]
    asked = Search(question["name"], question["range"], kind, *narrowing)
    first_seen = show == "matches" and question["first_seen"]

    def read(inventory: Inventory) -> Answer:
        answer = search.find(inventory, question.tenants, asked, first_seen=first_seen)
        coverage = {
            "found": len(answer.holders),
            "missing": sum(certain for _, certain in answer.missing()),
            "incomparable": len(answer.incomparable),
            "searched": len(answer.searched),
            "unknown": len(answer.unknown),
            "managers": answer.managers,
            "text": listings.coverage(answer),
        }
        shown: dict[str, Any] = {"kind": kind, "show": show}
        if question.is_page:  # The chart also shows the versions outside the range, which is where to go.
            spread = answer.spread()
            shown["inside"] = inside = {each[:3]: each.comparable for each in spread}
            if asked.versions:
                spread = search.find(inventory, question.tenants, replace(asked, versions=None)).spread()
            shown["spread"] = sorted(spread, key=lambda each: (True, False, None).index(inside.get(each[:3])))
        return Answer(_found(answer, show, first_seen), {"coverage": coverage}, shown)

    return await question.ask(read)


def _found(answer: search.Answer, show: str, first_seen: bool) -> Listing[Any]:
    if show == "matches":
        columns = [*listings.match_columns(answer.question.kind), *listings.FIRST_SEEN_COLUMNS * first_seen]
        return Listing(answer.matches, attrgetter("key"), partial(listings.match_row, answer), columns)
    if show == "summary":
        rows = map(listings.spread_row, answer.spread())
        return rows_by(by("name", "version", "manager", "status"), rows, listings.SPREAD_COLUMNS)
    hosts = listings.missing_rows(answer) if show == "missing" else listings.unknown_rows(answer)
    return rows_by(by("tenant_id", "agent_id"), hosts, listings.HOST_COLUMNS)


async def _changes(question: Question) -> Answer:
    agents = question["agent"] and [question["agent"]]
    if question["until"] is not None and question["since"] > question["until"]:
        raise InputError("since: is after until")

    def read(inventory: Inventory) -> Answer:
        if agents and not assets(inventory, question.tenants, agents):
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
        found = _containing(found, question, lambda each: [name_of(each.difference.item)])
        listing = Listing(found, attrgetter("key"), listings.change_row, listings.CHANGE_COLUMNS)
        return Answer(listing, {"counts": dict(Counter(each.difference.change for each in found))})

    return await question.ask(read)


def _containing(found: list[T], question: Question, texts: Callable[[T], Iterable[Any]]) -> list[T]:
    if not (wanted := (question["q"] or "").casefold()):
        return found
    return [each for each in found if any(wanted in cell(text or "").casefold() for text in texts(each))]


def _item_key(held: HeldItem) -> Key:
    """The variants of one id differ in their name or their version."""
    return [held.item.get("name", ""), held.item_id, held.item.get("version", "")]


VIEWS = [
    View("overview", "/", "The figures behind the charts.", _overview),
    View(
        "assets",
        "/assets",
        "The machines that have reported, and which to distrust.",
        _assets,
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
