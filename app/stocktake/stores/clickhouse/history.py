"""What changed, worked out from the records each time, so that their order and repetition cannot matter."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct

from stocktake.batching import batches
from stocktake.errors import InputError
from stocktake.inventory.changes import Difference, State, Step, name_of, replay, state_of
from stocktake.inventory.kinds import KINDS, PACKAGE, Kind
from stocktake.stores.clickhouse import catalog
from stocktake.stores.clickhouse.connection import external
from stocktake.stores.clickhouse.hosts import Host, hosts, scope_of
from stocktake.stores.clickhouse.reads import Inventory, Tenants, horizon, scope, together
from stocktake.times import DAY, month_of_day

KINDS_WITH_HISTORY = [kind for kind in KINDS.values() if kind.has_history]
_STEPS_PER_QUERY = 10_000  # At worst, the server holds all their entries at once.
_STEPS_WORTH_TWO_PASSES = 200


class Change(Struct, gc=False):
    host: Host
    kind: Kind
    step: Step  # It happened between this scan and the one before.
    difference: Difference

    @property
    def key(self) -> tuple[int, str, str, int, str, str, str]:
        """Unique, and rising along a listing."""
        item, kind = self.difference.item, self.kind
        variant = item.get(kind.variant or "", "")
        return -self.step.at, *self.host.key, kind.number, name_of(item), self.difference.item_id, variant


class Timeline(NamedTuple):
    host: Host
    kind: Kind
    steps: tuple[Step, ...]  # From its last full scan before the time asked about.


def with_history(kind: Kind | None) -> list[Kind]:
    """The one kind that was asked for, or all that have a history."""
    if kind and not kind.has_history:
        raise InputError(
            "processes come and go too fast to have a history, so only the current ones are kept"
        )
    return [kind] if kind else KINDS_WITH_HISTORY


def changes(inventory: Inventory, tenants: Tenants, since: int, **narrowing: Any) -> list[Change]:
    """What the scans of some `timelines` showed to have changed. Newest first."""
    read = timelines(inventory, tenants, since, **narrowing)
    found = [
        Change(timeline.host, timeline.kind, step, difference)
        for timeline, step, differences in replayed(inventory, read, since)
        for difference in differences
    ]
    return sorted(found, key=lambda change: change.key)


def timelines(
    inventory: Inventory,
    tenants: Tenants,
    since: int,
    *,
    until: int | None = None,
    agents: Sequence[str] | None = None,
    kind: Kind | None = None,
    seen_within: int | None = None,
    retired: bool = False,
) -> list[Timeline]:
    """Those whose scans from `since` to `until`, both included, are not all like the one before."""
    where, parameters = scope(tenants, agents)
    parameters |= {"kinds": [each.name for each in with_history(kind)]}
    parameters |= {"horizon": horizon(), "since": since, "until": until or 0}
    statement = f"""WITH records AS (
            SELECT tenant_id, agent_id, kind, toUnixTimestamp64Nano(collected_at) AS at, position, digest,
                mode = 'snapshot' AS is_snapshot, collector = %(retire)s AS retires
            FROM asset_inventory_records${{g}} WHERE {where} AND kind IN %(kinds)s AND at >= %(horizon)s
                {"" if until is None else "AND at <= %(until)s"}
        ),
        arraySort(groupArray((at, position, digest, is_snapshot, retires))) AS sorted,
        arraySplit((each, earlier) -> each.1 != earlier, sorted, arrayShiftRight(sorted.1, 1)) AS scans,
        arrayMap(scan -> scan[1].1, scans) AS times,
        arrayMap(scan -> arrayZip(scan.3, scan.4, scan.5), scans) AS parts
        SELECT toJSONString((tenant_id, agent_id, kind, arrayFilter(
            (step, earlier) -> step.3 != earlier,
            arrayZip(times, arrayShiftRight(times, 1), parts), arrayShiftRight(parts, 1)
        ))) FROM records JOIN (
            SELECT tenant_id, agent_id, kind, maxIf(at, is_snapshot AND at < %(since)s) AS base FROM records
            GROUP BY tenant_id, agent_id, kind HAVING max(at) >= %(since)s AND min(digest) != max(digest)
        ) AS bases USING (tenant_id, agent_id, kind)
        WHERE at >= base GROUP BY tenant_id, agent_id, kind
        HAVING min(digest) != max(digest) AND max(is_snapshot) ORDER BY kind, tenant_id, agent_id"""
    assets, rows = together(
        partial(hosts, inventory, PACKAGE, tenants, agents, seen_within=seen_within, retired=retired),
        partial(inventory.read_json, tuple[str, str, str, tuple[Step, ...]], statement, parameters),
    )
    by_key = {host.key: host for host in assets}
    return [Timeline(host, KINDS[row[2]], row[3]) for row in rows if (host := by_key.get(row[:2]))]


def replayed(
    inventory: Inventory, wanted: Iterable[Timeline], since: int
) -> Iterator[tuple[Timeline, Step, list[Difference]]]:
    for kind, of_kind in groupby(wanted, key=lambda timeline: timeline.kind):
        for batch in batches(of_kind, _STEPS_PER_QUERY, lambda timeline: len(timeline.steps)):
            contents = _unsettled_contents(inventory, kind, batch)
            for timeline in batch:
                for step, differences in replay(kind, timeline.steps, contents):
                    if step.at >= since:
                        yield timeline, step, differences


def _unsettled_contents(inventory: Inventory, kind: Kind, batch: Sequence[Timeline]) -> dict[int, State]:
    """What each digest holds, less the entries that the host had throughout, which are nearly all.

    An entry was there throughout if one snapshot of each full scan has it, and no other record touches
    its bucket.
    """
    uses = []
    last_days: dict[int, int] = {}  # By digest. Each month that it came in has its holdings, so one will do.
    for place, timeline in enumerate(batch):
        snapshots, others = set[int](), set[int]()
        for step in timeline.steps:
            parts = [part for part in step.parts if not part.is_retirement]
            chosen = [part.digest for part in parts if part.is_snapshot][:1]
            snapshots.update(chosen)
            others.update(part.digest for part in parts if part.digest not in chosen)
            last_days |= {part.digest: step.at // DAY for part in parts}
        uses += [(digest, place, len(snapshots), digest in others) for digest in snapshots | others]
    where, parameters = scope_of([timeline.host.key for timeline in batch])

    def buckets(column: str) -> str:
        return f"""(SELECT digest, bucket, {column} FROM holdings${{g}}
            PREWHERE digest IN (SELECT digest FROM uses)
            WHERE {where} AND kind = %(kind)s AND month IN %(months)s
        ) AS held JOIN uses USING digest"""

    key, everywhere = "place * 256 + bucket", "NOT max(is_other) AND uniqExact(digest) = any(snapshots)"
    # Entries are hashes, so their sum tells buckets apart. Gathering only those that differ halves the time.
    differing = f"""{key} IN (SELECT {key} AS key FROM {buckets("arraySum(entries) AS total")}
        GROUP BY key HAVING NOT ({everywhere}) OR min(total) != max(total))"""
    rows = inventory.read_json(
        tuple[int, list[int]],
        f"""SELECT toJSONString((digest, groupUniqArrayArray(unsettled))) FROM (
            SELECT digests, lists, if(everywhere, arrayReduce('groupArrayIntersect', lists), []) AS settled
            FROM (
                SELECT groupArray(digest) AS digests, groupArray(entries) AS lists, {everywhere} AS everywhere
                FROM {buckets("entries")} WHERE {differing if len(uses) > _STEPS_WORTH_TWO_PASSES else "1"}
                GROUP BY {key}
            )
        ) ARRAY JOIN digests AS digest, arrayMap(each -> arrayExcept(each, settled), lists) AS unsettled
        GROUP BY digest""",
        parameters | {"kind": kind.name, "months": list(set(map(month_of_day, last_days.values())))},
        external("uses", uses, digest="UInt64", place="UInt32", snapshots="UInt32", is_other="UInt8"),
    )
    known = catalog.entries_numbered(inventory, kind, set().union(*(entries for _, entries in rows)))
    return {digest: state_of(map(known.__getitem__, entries)) for digest, entries in rows}
