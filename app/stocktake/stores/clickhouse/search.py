"""Who has something, who lacks it, and of whom that cannot be told."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

from msgspec import Struct

from stocktake.batching import batches
from stocktake.errors import InputError
from stocktake.inventory.changes import Entry, name_of
from stocktake.inventory.kinds import OPERATING_SYSTEM
from stocktake.inventory.question import SEARCHED_FIELDS, Question, Verdict
from stocktake.inventory.versions import sort_key
from stocktake.stores.clickhouse import catalog, holdings
from stocktake.stores.clickhouse.assets import assets
from stocktake.stores.clickhouse.connection import numbers
from stocktake.stores.clickhouse.first_seen import Sightings, sightings
from stocktake.stores.clickhouse.holdings import Stacks
from stocktake.stores.clickhouse.hosts import Host, hosts, keys_of
from stocktake.stores.clickhouse.items import items
from stocktake.stores.clickhouse.reads import Inventory, Tenants, horizon, together

_AGENTS_PER_QUERY = 1000
MAX_MATCHES = 2_000_000  # An answer is held in memory, also by a web server that many share.


class Match(Struct, gc=False):
    host: Host
    entry: Entry
    verdict: Verdict
    last_seen: int

    @property
    def key(self) -> tuple[str, ...]:
        """Unique, and rising along an answer."""
        return *self.host.key, *_order(self.entry)


def _order(entry: Entry) -> tuple[str, ...]:
    """Short and never a secret, since it goes into addresses as a cursor."""
    item = entry.item
    return name_of(item), item.get("version", ""), item.get("architecture", ""), entry.item_id


class Spread(NamedTuple):
    name: str
    version: str
    manager: str
    comparable: bool
    hosts: int
    oldest_seen: int


@dataclass(frozen=True)
class Answer:
    """Hosts are in the order of tenant and agent, and a host's matches by name and version."""

    question: Question
    matches: list[Match]  # With those whose version cannot be compared.
    searched: list[Host]  # Fully scanned, within retention.
    unknown: list[Host]  # The rest. One that sent only deltas can have matches too.
    managers: dict[str, int]  # How many of the searched hosts have packages of each manager.
    sightings: Sightings | None  # Only if asked for, and never for a process.

    @cached_property
    def holders(self) -> set[Host]:
        """The hosts with a certain match."""
        return {match.host for match in self.matches if match.verdict.comparable}

    @cached_property
    def incomparable(self) -> list[Match]:
        return [match for match in self.matches if not match.verdict.comparable]

    def missing(self) -> list[tuple[Host, bool]]:
        """The searched hosts with no certain match, and whether it is certain that they lack it."""
        holders, possible = self.holders, {match.host for match in self.incomparable}
        return [(host, host not in possible) for host in self.searched if host not in holders]

    def spread(self) -> list[Spread]:
        """Hosts per version, by name and then from the lowest version."""
        by_entry: defaultdict[Entry, list[Match]] = defaultdict(list)
        for match in self.matches:
            by_entry[match.entry].append(match)
        groups: defaultdict[tuple[str, str, str, bool], list[Match]] = defaultdict(list)
        for entry, alike in by_entry.items():
            item, verdict = entry.item, alike[0].verdict
            groups[name_of(item), verdict.version, item.get("manager", ""), verdict.comparable] += alike
        found = [
            Spread(*group, len({each.host for each in alike}), min([each.last_seen for each in alike]))
            for group, alike in groups.items()
        ]
        return sorted(found, key=lambda each: (each.name, sort_key(each.version, each.manager), each))


def find(inventory: Inventory, tenants: Tenants, question: Question, *, first_seen: bool = False) -> Answer:
    kind, seen = question.kind, None
    candidates, unknown = _candidates(inventory, tenants, question)
    if kind.has_history:
        stacks = Stacks.read(inventory, kind, candidates)
        (matches, related), managers = together(
            partial(_held_matches, question, candidates, stacks), partial(_managers, stacks)
        )
        if first_seen and matches:
            seen = sightings(inventory, kind, keys_of(candidates), related)
    else:
        matches, managers = _running_matches(inventory, question, candidates), [()] * len(candidates)

    oldest, wanted = horizon(kind), (question.manager or "").lower()
    searched = []
    counted: list[str] = []
    for host, own in zip(candidates, managers, strict=True):
        if not host.is_scanned or host.line < oldest:
            unknown.append(host)
        elif not wanted or wanted in own:
            searched.append(host)
            counted += [wanted] if wanted else own
    unknown.sort(key=lambda host: host.key)
    counts = ({wanted: 0} if wanted else {}) | Counter(counted)
    return Answer(question, matches, searched, unknown, dict(sorted(counts.items())), seen)


def _candidates(inventory: Inventory, tenants: Tenants, question: Question) -> tuple[list[Host], list[Host]]:
    """The hosts that the question is about, and those that it may be about, their system being unknown."""
    hosts_of = partial(
        hosts, inventory, tenants=tenants, seen_within=question.seen_within, retired=question.retired
    )
    if not question.os:
        return hosts_of(question.kind), []

    def reported_systems() -> dict[tuple[str, str], str]:
        scanned = hosts_of(OPERATING_SYSTEM)
        held = holdings.contents(inventory, OPERATING_SYSTEM, scanned)
        return {
            host.key: " ".join(entry.item.values())
            for host, own in zip(scanned, held, strict=True)
            for entry in own.entries
        }

    everyone, systems, senders = together(
        partial(hosts_of, question.kind), reported_systems, partial(assets, inventory, tenants)
    )
    stated, covers = {asset.key: asset.os for asset in senders}, cache(question.covers_system)
    covered, unknown = [], []
    for host in everyone:
        if covers(f"{systems.get(host.key, '')} {stated.get(host.key, '')}"):
            covered.append(host)
        elif host.key not in systems:
            unknown.append(host)
    return covered, unknown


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
    question: Question, candidates: Sequence[Host], stacks: Stacks
) -> tuple[list[Match], dict[int, Entry]]:
    """Also return every entry that shares an id with a match, since a later record may replace it by one."""
    kind = question.kind
    named, parameters = _name_condition(question)
    related = f"item_id IN (SELECT item_id FROM catalog${{g}} WHERE kind = %(kind)s AND {named})"
    known = catalog.entries_where(stacks.inventory, kind, related, parameters)
    verdicts = {number: verdict for number, entry in known.items() if (verdict := question.judge(entry.item))}
    if not verdicts:
        return [], {}
    ids = {known[number].item_id for number in verdicts}
    known = {number: entry for number, entry in known.items() if entry.item_id in ids}
    select = f"""SELECT toJSONString((entry, groupArray(digest))) FROM (
        SELECT DISTINCT digest, arrayJoin(arrayFilter(entry -> entry IN wanted, entries)) AS entry
        FROM live WHERE {catalog.in_buckets(kind, known)} LIMIT {MAX_MATCHES + 1}
    ) GROUP BY entry"""
    digests = dict(stacks.holdings(tuple[int, list[int]], select, numbers("wanted", known)))
    _require_few(sum(map(len, digests.values())))
    held = defaultdict(list)
    for number in sorted(known, key=lambda number: _order(known[number])):
        for digest in digests.get(number, ()):
            held[digest].append(number)

    matches: list[Match] = []
    for host, stack in zip(candidates, stacks.layers, strict=True):
        start = len(matches)
        for layer, current in holdings.uppermost(stack, held, known):
            for number in current:
                if number in verdicts:
                    matches.append(Match(host, known[number], verdicts[number], layer.at))
        if len(stack) > 1:
            matches[start:] = sorted(matches[start:], key=lambda match: match.key)
    return matches, known


def _running_matches(inventory: Inventory, question: Question, candidates: Sequence[Host]) -> list[Match]:
    """Processes have no holdings, so they come from the item table."""
    matches: list[Match] = []
    for batch in batches(candidates, _AGENTS_PER_QUERY):
        held = items(inventory, question.kind, keys_of(batch), only=_name_condition(question))
        matches += [
            Match(host, Entry(each.item_id, each.item), verdict, each.last_seen)
            for host, own in zip(batch, held, strict=True)
            for each in own
            if (verdict := question.judge(each.item))
        ]
        _require_few(len(matches))
    return sorted(matches, key=lambda match: match.key)


def _require_few(matches: int) -> None:
    if matches > MAX_MATCHES:
        raise InputError(f"over {MAX_MATCHES:,} items match; narrow the name, or use `stocktake export`")


def _managers(stacks: Stacks) -> list[set[str]]:
    """The managers of each host's packages, in lower case."""
    parse = cache(json.loads)
    return [{name for layer in stack for name in parse(layer.managers)} for stack in stacks.layers]
