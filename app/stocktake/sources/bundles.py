"""The hosts in another site's sync bundle, as inventory records."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec import structs

from stocktake.errors import InputError, RefusedError
from stocktake.inventory.compose import compose, retirement, tidy_host, tidy_item
from stocktake.inventory.kinds import KINDS, OPERATING_SYSTEM, Item, Kind
from stocktake.inventory.record import Origin, Record, check_origin
from stocktake.registry.contract import Event
from stocktake.registry.host_node import BUNDLE_COLLECTOR, HostNode, SharedItem, read_node
from stocktake.registry.verify import verify
from stocktake.sources.conversion import Options, Report, agent_id, require_storable


def convert(data: bytes, name: str, options: Options, report: Report) -> Iterator[Record]:
    """Yield nothing unless the whole bundle verifies. A host's earlier events become its history."""
    events = verify(data).envelope.events
    hosts = _hosts(events, name, report)
    if events and not hosts:
        raise InputError("is a sync bundle, but holds no host that `registry record` wrote")
    if options.agent and len(hosts) > 1:
        raise InputError(f"holds {len(hosts):,} hosts, which one --agent cannot name")
    report.converted["bundle"] += 1
    for states in hosts.values():
        place = f"{name}: host {states[-1].agent_id[:64]}"
        try:
            records = _history(states, place, options, report)
        except InputError as error:
            report.drop(place, error)
        else:
            report.converted["retirement" if states[-1].tombstone else "host"] += bool(records)
            yield from records


def _hosts(events: list[Event], name: str, report: Report) -> dict[str, list[HostNode]]:
    hosts: dict[str, list[HostNode]] = {}
    for index, event in enumerate(events):
        try:
            node = read_node(event)
        except RefusedError as error:
            report.drop(f"{name}: events[{index}]", error)
            continue
        if node:
            hosts.setdefault(node.asset_id, []).append(node)
        else:
            report.skipped["bundle events of other producers, which hold no inventory"] += 1
    return hosts


def _history(states: list[HostNode], place: str, options: Options, report: Report) -> list[Record]:
    redated = options.collected_at
    if redated is not None:
        if len(states) > 1:
            report.skipped["earlier states of hosts, which --collected-at leaves out"] += len(states) - 1
        states = states[-1:]
        redated += report.claim(_origin(states[0], options), place)
    records: dict[str, Record] = {}  # By id, since each state repeats the scans that have not changed.
    for node in states:
        origin = _origin(node, options)
        times = {KINDS[kind]: scan.scanned_at for kind, scan in node.scans.items()}
        for kind, own_time in ({OPERATING_SYSTEM: node.last_seen} if node.tombstone else times).items():
            collected_at = own_time if redated is None else redated
            try:
                require_storable(kind, collected_at)
                for record in _records(node, kind, origin, collected_at):
                    records.setdefault(record.record_id, record)
            except InputError as error:
                if node is states[-1]:
                    report.drop(f"{place}: {'retirement' if node.tombstone else kind.name}", error)
                else:
                    report.skipped["scans that cannot be stored, and that a later event replaces"] += 1
    return list(records.values())


def _origin(node: HostNode, options: Options) -> Origin:
    """Two sites may each have a web-1, and so may this one."""
    agent = options.agent or agent_id("bundle", node.agent_id, scope=node.asset_id)
    origin = Origin(options.tenant or node.tenant_id, agent, tidy_host(node.agent_id))
    check_origin(origin)
    return origin


@lru_cache(maxsize=1 << 16)  # Hosts repeat each other's items.
def _tidied(kind: Kind, item: SharedItem) -> Item:
    return tidy_item(kind, structs.asdict(item))


def _records(node: HostNode, kind: Kind, origin: Origin, collected_at: int) -> list[Record]:
    if node.tombstone:
        return retirement(origin, collected_at)
    scan = node.scans[kind.name]
    return compose(
        kind,
        [_tidied(kind, item) for item in scan.items],
        origin=origin,
        collected_at=collected_at,
        collector=BUNDLE_COLLECTOR,
        source=f"site {node.site_id}",
        complete=scan.complete,
    )
