"""What assets have now."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stocktake.errors import InputError
from stocktake.inventory.kinds import KINDS, Item, Kind
from stocktake.inventory.record import RETIRE_COLLECTOR
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.schema import READ, Generation, generation
from stocktake.stores.clickhouse.shards import POSITION_COPIES
from stocktake.times import format_time

# Only these tenants, or all if None.
Tenants = Sequence[str] | None


@dataclass(frozen=True)
class KindState:
    """What is known of one kind on one asset."""

    scanned_at: int | None  # None if only deltas came: it was never fully scanned.
    last_seen: int  # The time of its newest record.
    expired: bool  # Its scan is past retention, so what it has is unknown.
    retired: bool = False  # Nothing of the kind has come since a retirement, which is no scan.


@dataclass
class Asset:
    tenant_id: str
    agent_id: str
    hostname: str = ""
    ip: str = ""
    os: str = ""
    architecture: str = ""
    collector: str = ""  # Of its newest record.
    last_seen: int = 0  # By its own clock.
    received_at: int = 0  # By the broker's.
    kinds: dict[str, KindState] = field(default_factory=dict)

    @property
    def retired(self) -> bool:
        return self.collector == RETIRE_COLLECTOR


@dataclass(frozen=True)
class HeldItem:
    agent_id: str
    item_id: str
    item: Item  # Every field of the kind; an absent time is None.
    last_seen: int
    is_current: bool


def positions(store: ClickHouse, source: Generation) -> dict[int, int]:
    """For each partition, the offset up to which the generation holds it."""
    statement = """SELECT partition, min(reached) FROM (
        SELECT partition, copy, max(next_offset) AS reached FROM progress${g} GROUP BY partition, copy
    ) GROUP BY partition HAVING count() = %(copies)s"""
    return dict(store.query(source.sql(statement), {"copies": POSITION_COPIES}))


def scope(tenants: Tenants, agents: Sequence[str] | None = None) -> tuple[str, dict[str, Any]]:
    """A condition on tenant_id and agent_id, and its parameters."""
    chosen = {"tenant_id": tenants, "agent_id": agents}
    parameters = {name: list(values) for name, values in chosen.items() if values is not None}
    return " AND ".join(f"{name} IN %({name})s" for name in parameters) or "1", parameters


class Inventory:
    """Reads one generation throughout, so make one for each request."""

    def __init__(self, store: ClickHouse) -> None:
        self.store = store
        self.generation = generation(store, READ)

    def query(self, sql: str, parameters: dict[str, Any], **options: Any) -> list[tuple[Any, ...]]:
        return self.store.query(self.generation.sql(sql), parameters, **options)

    def assets(self, tenants: Tenants = None, agents: Sequence[str] | None = None) -> list[Asset]:
        """Every asset that ever reported, retired ones too, by tenant and agent."""
        where, parameters = scope(tenants, agents)
        # Scans are read as well because they outlive the records.
        rows = self.query(
            f"""SELECT tenant_id, agent_id,
                argMaxIf(host, newest, host != ('', '', '', '')), argMax(collector, newest), max(received),
                groupArray((kind, line, newest.1, by_retirement))
            FROM (
                SELECT tenant_id, agent_id, toString(kind) AS kind, max(rank) AS newest,
                    if(argMaxIf(who, rank, scan IS NOT NULL) = %(retire)s, NULL, max(scan)) AS line,
                    argMax(who, rank) = %(retire)s AS by_retirement,
                    argMaxIf(sender, rank, sender != ('', '', '', '')) AS host,
                    argMax(who, rank) AS collector, toUnixTimestamp64Nano(max(received_at)) AS received
                FROM (
                    SELECT tenant_id, agent_id, kind, toNullable(toUnixTimestamp64Nano(scanned_at)) AS scan,
                        (toUnixTimestamp64Nano(scanned_at), position, 0) AS rank, received_at,
                        collector AS who, (toString(hostname), '', '', '') AS sender
                    FROM asset_inventory_scans${{g}} WHERE {where}
                    UNION ALL
                    SELECT tenant_id, agent_id, kind, NULL,
                        (toUnixTimestamp64Nano(collected_at), position, 1), received_at, collector,
                        (toString(hostname), toString(ip), toString(os), toString(architecture))
                    FROM asset_inventory_records${{g}} WHERE {where}
                ) GROUP BY tenant_id, agent_id, kind
            ) GROUP BY tenant_id, agent_id ORDER BY tenant_id, agent_id""",
            parameters | {"retire": RETIRE_COLLECTOR},
        )
        cutoffs = {name: time.time_ns() - kind.retention for name, kind in KINDS.items()}
        assets = []
        for tenant_id, agent_id, (hostname, ip, os, architecture), collector, received_at, states in rows:
            found = {
                name: KindState(
                    line, last_seen, (last_seen if line is None else line) < cutoffs[name], bool(retired)
                )
                for name, line, last_seen, retired in states
            }
            kinds = {name: found[name] for name in KINDS if name in found}
            last_seen = max(state.last_seen for state in kinds.values())
            assets.append(
                Asset(
                    tenant_id,
                    agent_id,
                    hostname,
                    ip,
                    os,
                    architecture,
                    collector,
                    last_seen,
                    received_at,
                    kinds,
                )
            )
        return assets

    def asset(self, agent_id: str, tenants: Tenants = None) -> Asset:
        """The one asset with this id, or `InputError`."""
        found = self.assets(tenants, [agent_id])
        if not found:
            raise InputError(f"no asset has the id {agent_id}; `stocktake assets` lists them")
        if len(found) > 1:
            owners = ", ".join(asset.tenant_id for asset in found)
            raise InputError(f"{agent_id} is in several tenants ({owners}); choose one with --tenant")
        return found[0]

    def items(
        self,
        tenant_id: str,
        agents: Sequence[str],
        kind: Kind,
        *,
        gone: bool = False,
        only: tuple[str, Mapping[str, str]] = ("1", {}),
    ) -> Iterator[HeldItem]:
        """The current items of some agents of one tenant, and with `gone` also those that they once had.

        `only` is a further condition, with its parameters.
        """
        where, parameters = scope([tenant_id], agents)
        names = [each.name for each in kind.fields]
        columns = [f"toUnixTimestamp64Nano({name})" if name == kind.time_field else name for name in names]
        rows = self.query(
            f"""SELECT agent_id, lower(hex(item_id)), toUnixTimestamp64Nano(last_seen), is_current,
                {", ".join(columns)}
            FROM item_states${{g}} WHERE {where} AND kind = %(kind)s AND (is_current OR %(gone)s)
                AND {only[0]}
            ORDER BY agent_id, {", ".join(columns)}""",
            parameters | {"kind": kind.name, "gone": int(gone), **only[1]},
        )
        for agent_id, item_id, last_seen, is_current, *values in rows:
            item = dict(zip(names, values, strict=True))
            if kind.time_field:
                item[kind.time_field] = format_time(item[kind.time_field]) if item[kind.time_field] else None
            yield HeldItem(agent_id, item_id, item, last_seen, bool(is_current))
