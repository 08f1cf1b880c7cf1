"""What changed, worked out from the records each time, so that their order and repetition cannot matter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stocktake.errors import InputError
from stocktake.inventory.changes import Difference, Report, State, name_of, replay, scans_of, state_of
from stocktake.inventory.kinds import KINDS, PACKAGE, Kind
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse import holdings
from stocktake.stores.clickhouse.holdings import Host
from stocktake.stores.clickhouse.reads import Inventory, Tenants, scope
from stocktake.stores.clickhouse.search import heard_from

KINDS_WITH_HISTORY = [kind for kind in KINDS.values() if kind.has_history]
_DIGESTS_PER_QUERY = 1000  # The server holds their entries all at once.


class Change(NamedTuple):
    host: Host
    kind: Kind
    at: int  # Of the scan that showed it.
    previous_at: int  # Of the scan before. It happened between the two.
    difference: Difference

    @property
    def key(self) -> tuple[int, str, str, int, str, str, str]:
        """Unique, and rising along a listing."""
        item, kind = self.difference.item, self.kind
        variant = item.get(kind.variant or "", "")
        return -self.at, *self.host.key, kind.number, name_of(item), self.difference.item_id, variant


class _Timeline(NamedTuple):
    host: Host
    scans: list[list[Report]]


def with_history(kind: Kind | None) -> list[Kind]:
    """The one kind that was asked for, or all that have a history."""
    if kind and not kind.has_history:
        raise InputError(
            "processes come and go too fast to have a history, so only the current ones are kept"
        )
    return [kind] if kind else KINDS_WITH_HISTORY


def changes(
    inventory: Inventory,
    tenants: Tenants,
    since: int,
    *,
    until: int | None = None,
    agents: Sequence[str] | None = None,
    kind: Kind | None = None,
    seen_within: int | None = None,
    retired: bool = False,
) -> list[Change]:
    """What the scans from `since` to `until`, both included, showed to have changed. Newest first."""
    kinds = with_history(kind)
    assets = {
        host.key: host
        for host in holdings.hosts(inventory, PACKAGE, tenants, agents)
        if retired or not host.retired
    }
    if seen_within is not None:
        assets = {key: assets[key] for key in assets.keys() & heard_from(inventory, tenants, seen_within)}
    timelines = defaultdict(list)
    for tenant_id, agent_id, name, reports in _reports(inventory, tenants, agents, kinds, since, until):
        if host := assets.get((tenant_id, agent_id)):
            timelines[KINDS[name]].append(_Timeline(host, scans_of(map(Report._make, reports))))
    found = []
    for each, of_kind in timelines.items():
        for batch in _batches(of_kind):
            contents = _unsettled_contents(inventory, each, batch)
            found += [
                Change(host, each, at, previous_at, difference)
                for host, scans in batch
                for previous_at, at, difference in replay(each, scans, contents)
                if at >= since
            ]
    return sorted(found, key=lambda change: change.key)


def _reports(
    inventory: Inventory,
    tenants: Tenants,
    agents: Sequence[str] | None,
    kinds: Sequence[Kind],
    since: int,
    until: int | None,
) -> list[tuple[str, str, str, list[tuple[int, int, bool, bool]]]]:
    """Each asset's records of a kind from its last snapshot before `since`, unless they are all alike."""
    where, parameters = scope(tenants, agents)
    records = f"""SELECT tenant_id, agent_id, kind, toUnixTimestamp64Nano(collected_at) AS at, position,
            digest, mode = 'snapshot' AS is_snapshot, collector = %(retire)s AS retires
        FROM asset_inventory_records${{g}} WHERE {where} AND kind IN %(kinds)s AND at >= %(horizon)s
            {"" if until is None else "AND at <= %(until)s"}"""
    return inventory.query(
        f"""WITH records AS ({records})
        SELECT tenant_id, agent_id, toString(kind), arrayMap(
            each -> (each.1, each.3, each.4, each.5),
            arraySort(groupArray((at, position, digest, is_snapshot, retires)))
        ) FROM records JOIN (
            SELECT tenant_id, agent_id, kind, maxIf(at, is_snapshot AND at < %(since)s) AS base FROM records
            GROUP BY tenant_id, agent_id, kind HAVING max(at) >= %(since)s AND min(digest) != max(digest)
        ) AS bases USING (tenant_id, agent_id, kind)
        WHERE at >= base GROUP BY tenant_id, agent_id, kind
        HAVING min(digest) != max(digest) AND max(is_snapshot) ORDER BY tenant_id, agent_id""",
        parameters
        | {"kinds": [kind.name for kind in kinds], "retire": RETIRE_COLLECTOR}
        | {"horizon": holdings.horizon(), "since": since, "until": until or 0},
    )


def _batches(timelines: Sequence[_Timeline]) -> Iterator[list[_Timeline]]:
    batch, size = [], 0
    for timeline in timelines:
        batch.append(timeline)
        size += len({part.digest for scan in timeline.scans for part in scan})
        if size >= _DIGESTS_PER_QUERY:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _unsettled_contents(inventory: Inventory, kind: Kind, timelines: Sequence[_Timeline]) -> dict[int, State]:
    """What each digest holds, less the entries that the host had throughout, which are nearly all.

    An entry was there throughout if one snapshot of each full scan has it, and no other record touches
    its bucket.
    """
    uses = []
    for place, (_, scans) in enumerate(timelines):
        snapshots, others = set(), set()
        for scan in scans:
            parts = {part.digest for part in scan if not part.is_retirement}
            snapshot = {part.digest for part in scan if part.is_snapshot} & parts
            chosen = {min(snapshot)} if snapshot else set()
            snapshots |= chosen
            others |= parts - chosen
        uses += [(digest, place, len(snapshots), digest in others) for digest in snapshots | others]
    where, parameters = holdings.scope_of([timeline.host for timeline in timelines])
    rows = inventory.query(
        f"""SELECT digests, arrayMap(each -> arrayExcept(each, settled), lists) FROM (
            SELECT digests, lists, if(everywhere, arrayReduce('groupArrayIntersect', lists), []) AS settled
            FROM (
                SELECT groupArray(digest) AS digests, groupArray(entries) AS lists,
                    NOT max(is_other) AND uniqExact(digest) = any(snapshots) AS everywhere
                FROM (
                    SELECT digest, bucket, entries FROM holdings${{g}}
                    PREWHERE digest IN (SELECT digest FROM uses) WHERE {where} AND kind = %(kind)s
                ) AS held JOIN uses USING digest GROUP BY place, bucket
            ) WHERE NOT everywhere OR length(arrayCompact(lists)) > 1
        )""",
        parameters | {"kind": kind.name},
        external_tables=[
            holdings.external(
                "uses", uses, digest="UInt64", place="UInt32", snapshots="UInt32", is_other="UInt8"
            )
        ],
    )
    held: defaultdict[int, set[int]] = defaultdict(set)
    for digests, lists in rows:
        for digest, entries in zip(digests, lists, strict=True):
            held[digest].update(entries)
    known = holdings.entries_numbered(inventory, kind, set().union(*held.values()))
    return {digest: state_of(known[number] for number in entries) for digest, entries in held.items()}
