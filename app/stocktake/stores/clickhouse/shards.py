"""Tables spread over a cluster: the rows on each shard, and `Distributed` tables in front on the first.

Each shard is set up over a connection of its own, because ON CLUSTER would need Keeper.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stocktake.errors import SetupError
from stocktake.stores.clickhouse.connection import ClickHouse

SHARD_SUFFIX = "_shard"
POSITION_COPIES = 64  # And so the most shards that a cluster can have.

# By the first of these columns that a table has. All rows of an asset meet on one shard, so that it can
# merge them and tell which are current.
_KEYS = {"agent_id": "cityHash64(tenant_id, agent_id)", "entry": "entry", "copy": "copy"}


def cluster_of(store: ClickHouse, generation: int) -> str:
    """The cluster that holds a generation, or nothing if this server holds it alone."""
    [(name,)] = store.query(
        "SELECT argMax(name, first_generation) FROM clusters WHERE first_generation <= %(number)s",
        {"number": generation},
    )
    return str(name)


def choose_cluster(store: ClickHouse, name: str, first_generation: int) -> None:
    if cluster_of(store, first_generation) == name:
        return
    identity = "SELECT uuid FROM system.databases WHERE name = currentDatabase()"
    with shards_of(store, name) as shards:
        if shards[0].query(identity) != store.query(identity):
            raise SetupError(f"ClickHouse's URL must name the first shard of the cluster {name}")
    row = {"first": first_generation, "name": name}
    store.query("INSERT INTO clusters SELECT %(first)s, %(name)s", row)


@contextmanager
def shards_of(store: ClickHouse, cluster: str) -> Iterator[list[ClickHouse]]:
    """A connection to each shard, as the same user. With no cluster there are none."""
    with ExitStack() as stack:
        shards = [stack.enter_context(store.at(host, port)) for host, port in _addresses(store, cluster)]
        for shard in shards:
            shard.create_database()
        yield shards


def distribute(store: ClickHouse, cluster: str, suffix: str) -> None:
    """Give each sharded table and view of a generation the name that it would have on one server."""
    tables = store.query(
        """SELECT table, groupArray((name, type, if(default_kind = 'MATERIALIZED', default_expression, '')))
        FROM (SELECT * FROM system.columns WHERE database = currentDatabase() AND endsWith(table, %(suffix)s)
            ORDER BY table, position)
        GROUP BY table""",
        {"suffix": suffix + SHARD_SUFFIX},
    )
    for table, columns in tables:
        declared = ", ".join(
            f"`{name}` {type_}" + (f" MATERIALIZED {expression}" if expression else "")
            for name, type_, expression in columns
        )
        key = next(key for column, key in _KEYS.items() if any(name == column for name, _, _ in columns))
        store.define(
            f"""CREATE OR REPLACE TABLE {table.removesuffix(SHARD_SUFFIX)} ({declared})
            ENGINE = Distributed(%(cluster)s, {store.database}, {table}, {key})""",
            {"cluster": cluster},
        )


def _addresses(store: ClickHouse, cluster: str) -> list[tuple[str, int]]:
    if not cluster:
        return []
    rows = store.query(
        """SELECT host_name, port, replica_num FROM system.clusters
        WHERE cluster = %(name)s ORDER BY shard_num""",
        {"name": cluster},
    )
    if not rows:
        raise SetupError(f"ClickHouse has no cluster named {cluster} in its remote_servers")
    if any(replica > 1 for _, _, replica in rows):
        raise SetupError(f"the cluster {cluster} has replicas, and Stocktake supports one server a shard")
    if len(rows) > POSITION_COPIES:
        raise SetupError(f"the cluster {cluster} has more than {POSITION_COPIES} shards")
    return [(host, port) for host, port, _ in rows]
