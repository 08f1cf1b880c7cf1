"""Who has something, who lacks it, and of whom that cannot be told."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from stocktake.errors import InputError
from stocktake.inventory.changes import Entry, name_of
from stocktake.inventory.kinds import OPERATING_SYSTEM
from stocktake.inventory.question import SEARCHED_FIELDS, Question, Verdict
from stocktake.inventory.versions import sort_key
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.first_seen import FirstSeen, sightings
from stocktake.stores.clickhouse.holdings import AssetKey, Host, Layer
from stocktake.stores.clickhouse.reads import Inventory, Tenants, scope

_AGENTS_PER_QUERY = 500
_MAX_MATCHES = 2_000_000  # An answer is held in memory, also by a web server that many share.


class Match(Struct, gc=False):
    host: Host
    entry: Entry
    verdict: Verdict
    last_seen: int
    first_seen: FirstSeen | None = None  # Only if asked for, and never for a process.


class Spread(NamedTuple):
    name: str
    version: str
    manager: str
    comparable: bool
    hosts: int
    oldest_seen: int


@dataclass(frozen=True)
class Answer:
    """Hosts are in the order of tenant and agent, and a host's matches in the order of their fields."""

    question: Question
    matches: list[Match]  # With those whose version cannot be compared.
    searched: list[Host]  # Fully scanned, within retention.
    unknown: list[Host]  # The rest. One that sent only deltas can have matches too.
    managers: dict[str, int]  # How many of the searched hosts have packages of each manager.

    def missing(self) -> list[tuple[Host, bool]]:
        """The searched hosts with no certain match, and whether it is certain that they lack it."""
        certain = {match.host.key for match in self.matches if match.verdict.comparable}
        possible = {match.host.key for match in self.matches}
        return [(host, host.key not in possible) for host in self.searched if host.key not in certain]

    def spread(self) -> list[Spread]:
        """Hosts per version, by name and then from the lowest version."""
        seen: defaultdict[tuple[str, str, str, bool], dict[AssetKey, int]] = defaultdict(dict)
        for match in self.matches:
            item, verdict = match.entry.item, match.verdict
            group = name_of(item), verdict.version, item.get("manager", ""), verdict.comparable
            seen[group][match.host.key] = match.last_seen
        found = [Spread(*group, len(times), min(times.values())) for group, times in seen.items()]
        return sorted(found, key=lambda each: (each.name, sort_key(each.version, each.manager), each))


def find(inventory: Inventory, tenants: Tenants, question: Question, *, first_seen: bool = False) -> Answer:
    kind = question.kind
    assets, unknown = _candidates(inventory, tenants, question)
    managers: list[Collection[str]] = [()] * len(assets)
    if kind.has_history:
        stacks = holdings.layers(inventory, kind, assets)
        matches = _held_matches(inventory, question, assets, stacks, first_seen)
        managers = _managers(stacks)
    else:
        matches = _running_matches(inventory, question, assets)

    horizon, wanted = holdings.horizon(kind), (question.manager or "").lower()
    searched = []
    counted: list[str] = []
    for host, own in zip(assets, managers, strict=True):
        if host.scanned_at is None or host.scanned_at < horizon:
            unknown.append(host)
        elif not wanted or wanted in own:
            searched.append(host)
            counted += [wanted] if wanted else own
    unknown.sort(key=lambda host: host.key)
    counts = ({wanted: 0} if wanted else {}) | Counter(counted)
    return Answer(question, matches, searched, unknown, dict(sorted(counts.items())))


def _candidates(inventory: Inventory, tenants: Tenants, question: Question) -> tuple[list[Host], list[Host]]:
    """The hosts that the question is about, and those that it may be about, their system being unknown."""
    assets = holdings.hosts(inventory, question.kind, tenants)
    assets = [host for host in assets if question.retired or not host.retired]
    if question.seen_within is not None:
        heard = heard_from(inventory, tenants, question.seen_within)
        assets = [host for host in assets if host.key in heard]
    if not question.os:
        return assets, []
    scanned = holdings.hosts(inventory, OPERATING_SYSTEM, tenants)
    systems = {
        host.key: " ".join(entry.item.values())
        for host, held in zip(scanned, holdings.contents(inventory, OPERATING_SYSTEM, scanned), strict=True)
        for entry, _, _ in held
    }
    stated = {(asset.tenant_id, asset.agent_id): asset.os for asset in inventory.assets(tenants)}
    covered, unknown = [], []
    for host in assets:
        if question.covers_system(f"{systems.get(host.key, '')} {stated.get(host.key, '')}"):
            covered.append(host)
        elif host.key not in systems:
            unknown.append(host)
    return covered, unknown


def heard_from(inventory: Inventory, tenants: Tenants, within: int) -> set[AssetKey]:
    """The assets of which the broker received a record lately."""
    where, parameters = scope(tenants)
    rows = inventory.query(
        f"""SELECT DISTINCT tenant_id, agent_id FROM asset_inventory_records${{g}}
        WHERE {where} AND toUnixTimestamp64Nano(received_at) >= %(since)s""",
        parameters | {"since": max(time.time_ns() - within, 0)},
    )
    return set(rows)


def _name_condition(question: Question) -> tuple[str, dict[str, str]]:
    """A condition that lets through at least all that `Question.judge` accepts."""
    special = {
        "source": "source ILIKE %(like)s OR source ILIKE concat(%(like)s, ' (%%')",
        "addresses": "arrayExists(a -> a ILIKE %(like)s OR a ILIKE concat(%(like)s, '/%%'), addresses)",
        "groups": "arrayExists(a -> a ILIKE %(like)s, groups)",
    }
    tests = (special.get(name, f"{name} ILIKE %(like)s") for name in SEARCHED_FIELDS[question.kind.name])
    like = re.sub(r"[^A-Za-z0-9*]", "_", question.name.strip()).replace("*", "%")
    return f"({' OR '.join(tests)})", {"like": like}


def _held_matches(
    inventory: Inventory,
    question: Question,
    assets: Sequence[Host],
    stacks: Sequence[Sequence[Layer]],
    first_seen: bool,
) -> list[Match]:
    kind = question.kind
    named, parameters = _name_condition(question)
    # Other entries of the same ids are needed too, because a later record may replace a match with one.
    related = f"item_id IN (SELECT item_id FROM catalog${{g}} WHERE kind = %(kind)s AND {named})"
    known = holdings.catalog(inventory, kind, related, parameters)
    verdicts = {number: verdict for number, entry in known.items() if (verdict := question.judge(entry.item))}
    if not verdicts:
        return []
    ids = {known[number].item_id for number in verdicts}
    known = {number: entry for number, entry in known.items() if entry.item_id in ids}
    select = f"""SELECT digest, arrayJoin(arrayFilter(entry -> entry IN wanted, entries))
        FROM live WHERE {holdings.in_buckets(kind, known)} LIMIT {_MAX_MATCHES + 1}"""
    held = defaultdict(list)
    wanted = holdings.numbers("wanted", known)
    rows = holdings.live_holdings(inventory, kind, assets, stacks, select, wanted)
    if len(rows) > _MAX_MATCHES:
        raise InputError(f"over {_MAX_MATCHES:,} items match; narrow the name, or use `stocktake export`")
    for digest, number in rows:
        held[digest].append(number)

    order = {number: place for place, number in enumerate(verdicts)}
    matches = []
    for host, stack in zip(assets, stacks, strict=True):
        current = holdings.uppermost(stack, held, known)
        for number in sorted(current.keys() & order.keys(), key=order.__getitem__):
            matches.append(Match(host, known[number], verdicts[number], current[number].at))
    if first_seen and matches:
        seen = sightings(inventory, kind, assets, known)
        for match in matches:
            match.first_seen = seen.of(match.host.key, match.entry)
    return matches


def _running_matches(inventory: Inventory, question: Question, assets: Sequence[Host]) -> list[Match]:
    """Processes have no holdings, so they come from the item table."""
    matches = []
    for tenant_id, batch in holdings.batches(assets, _AGENTS_PER_QUERY):
        by_agent = {host.agent_id: host for host in batch}
        matches += [
            Match(by_agent[held.agent_id], Entry(held.item_id, held.item), verdict, held.last_seen)
            for held in inventory.items(
                tenant_id, list(by_agent), question.kind, only=_name_condition(question)
            )
            if (verdict := question.judge(held.item))
        ]
    return matches


def _managers(stacks: Sequence[Sequence[Layer]]) -> list[Collection[str]]:
    """The managers of each host's packages, in lower case."""
    parse = cache(json.loads)
    return [{name for layer in stack for name in parse(layer.managers)} for stack in stacks]
