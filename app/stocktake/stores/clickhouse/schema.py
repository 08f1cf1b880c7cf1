"""Migrations, and the generations of tables that let a rebuild run beside the tables in use."""

import re
from dataclasses import dataclass
from pathlib import Path
from string import Template

from stocktake.errors import SetupError
from stocktake.resources import SQL
from stocktake.stores.clickhouse import shards
from stocktake.stores.clickhouse.connection import ClickHouse

_SQL = SQL / "clickhouse"
_MIGRATIONS = {int(path.name.partition("_")[0]): path for path in sorted(_SQL.glob("migrations/*.sql"))}
_FIRST_GROUP = "inventory-projector"
# Only our own tables, since the database may hold other people's too.
_OURS = {
    name
    for path in _SQL.rglob("*.sql")
    for name in re.findall(r"(?:EXISTS|VIEW) (\w+)\$\{g\}", path.read_text())
}
_OF_A_GENERATION = re.compile(rf"(?:{'|'.join(_OURS)})_g([0-9]+)(?:{shards.SHARD_SUFFIX})?")
WRITTEN, READ = "written", "read"


@dataclass(frozen=True)
class Generation:
    number: int

    @property
    def suffix(self) -> str:
        return f"_g{self.number}"

    @property
    def group(self) -> str:
        return _FIRST_GROUP if self.number == 1 else f"{_FIRST_GROUP}-g{self.number}"

    def sql(self, template: str) -> str:
        """Fill in `${g}`, which ends the name of each of the generation's tables."""
        return template.replace("${g}", self.suffix)


def generation(store: ClickHouse, mark: str) -> Generation:
    """Return the generation that is WRITTEN or READ. A request of several queries asks only once."""
    if not (number := greatest(store, mark)):
        raise SetupError("ClickHouse has no inventory tables; run `stocktake migrate`")
    return Generation(number)


def greatest(store: ClickHouse, mark: str) -> int:
    """The greatest number with a mark, or 0."""
    [(number,)] = store.query("SELECT max(number) FROM generations WHERE mark = %(mark)s", {"mark": mark})
    return int(number)


def migrate(url: str, cluster: str | None = None) -> list[str]:
    """Bring the tables in use up to date, and return the migrations that ran. Safe to repeat or race."""
    with ClickHouse(url) as store:
        create_control_tables(store, cluster)
        if not greatest(store, WRITTEN):
            if existing(store) - {1}:
                raise SetupError("ClickHouse has tables, but none is in use; run `stocktake rebuild`")
            ran = create_generation(store, Generation(1))
            set_mark(store, Generation(1), WRITTEN)
        else:
            ran = create_generation(store, generation(store, WRITTEN))
        # A rebuild that is handing over will publish its own tables once they are whole.
        if (written := generation(store, WRITTEN)).number in (1, greatest(store, READ)):
            publish(store, written)
        return ran


def create_control_tables(store: ClickHouse, cluster: str | None = None) -> None:
    """`cluster` is remembered for the generations that are still to be created."""
    store.create_database()
    _run(store, _statements(_SQL / "control.sql"), "")
    following = max(existing(store), default=0) + 1
    if cluster:
        # With no generation in use, the tables of shards that outlived the first one are taken up again.
        shards.choose_cluster(store, cluster, following if greatest(store, WRITTEN) else 1)
    is_shard = any(table.endswith(shards.SHARD_SUFFIX) for table in _tables(store))
    if is_shard and not shards.cluster_of(store, following):
        raise SetupError(
            "this ClickHouse is a shard; name the first one, and run `stocktake migrate --cluster`"
        )


def create_generation(store: ClickHouse, target: Generation) -> list[str]:
    # With every table gone there is nothing to lose, and workers will replay into new ones.
    applied = _applied(store, target)[0] if _columns(store, target.suffix) else 0
    ran = []
    for version, path in _MIGRATIONS.items():
        if version > applied:
            _create(store, path, target)
            row = {"number": target.number, "version": version, "columns": _columns(store, target.suffix)}
            store.query("INSERT INTO migrations SELECT %(number)s, %(version)s, %(columns)s", row)
            ran.append(path.stem)
    check_schema(store, target)
    _create(store, _SQL / "views/current.sql", target)
    return ran


def publish(store: ClickHouse, target: Generation) -> None:
    """Point readers, and the names that people query, at a generation."""
    _run(store, _statements(_SQL / "views/public.sql"), target.suffix)
    set_mark(store, target, READ)
    if (newest := generation(store, READ)) != target:  # A rebuild finished meanwhile.
        publish(store, newest)


def existing(store: ClickHouse) -> set[int]:
    """The numbers of the generations that have any table left."""
    return {int(match[1]) for table in _tables(store) if (match := _OF_A_GENERATION.fullmatch(table))}


def intact_tables(store: ClickHouse, target: Generation) -> set[str]:
    """A generation's tables that have all their columns on every server, named without the suffix."""
    actual = set(_columns(store, target.suffix))
    with shards.shards_of(store, shards.cluster_of(store, target.number)) as servers:
        for server in servers:
            there = _columns(server, target.suffix + shards.SHARD_SUFFIX)
            names = {column.replace(f"{shards.SHARD_SUFFIX}.", ".", 1) for column in there}
            actual &= names

    def tables(columns: set[str]) -> set[str]:
        return {column.partition(f"{target.suffix}.")[0] for column in columns}

    return tables(actual) - tables(set(_applied(store, target)[1]) - actual)


def is_whole(store: ClickHouse, target: Generation) -> bool:
    version, columns = _applied(store, target)
    return bool(version) and len(intact_tables(store, target)) == len(
        {each.split(".")[0] for each in columns}
    )


def drop_generation(store: ClickHouse, target: Generation) -> None:
    endings = (target.suffix, target.suffix + shards.SHARD_SUFFIX)
    with shards.shards_of(store, shards.cluster_of(store, target.number)) as servers:
        # This server comes last, so that an interrupted drop is found and finished next time.
        for server in [*servers[1:], store]:
            for table in _tables(server):
                if table.endswith(endings) and _OF_A_GENERATION.fullmatch(table):
                    server.query(f"DROP TABLE IF EXISTS {table} SETTINGS max_table_size_to_drop = 0")


def set_mark(store: ClickHouse, target: Generation, mark: str) -> None:
    store.query(
        "INSERT INTO generations SELECT %(number)s, %(mark)s", {"number": target.number, "mark": mark}
    )


def check_schema(store: ClickHouse, target: Generation) -> None:
    version, expected = _applied(store, target)
    if version != (latest := max(_MIGRATIONS)):
        advice = "run `stocktake migrate`" if version < latest else "upgrade Stocktake"
        raise SetupError(f"ClickHouse is at migration {version}, and this release needs {latest}; {advice}")
    actual = set(_columns(store, target.suffix))
    if missing := [column for column in expected if column not in actual]:
        advice = "rebuild" if actual else "migrate"
        raise SetupError(f"ClickHouse lacks the column {missing[0]}; run `stocktake {advice}`")


def _applied(store: ClickHouse, target: Generation) -> tuple[int, list[str]]:
    [(version, columns)] = store.query(
        "SELECT max(version), argMax(columns, version) FROM migrations WHERE generation = %(number)s",
        {"number": target.number},
    )
    return version, columns


def _tables(store: ClickHouse) -> list[str]:
    return [name for (name,) in store.query("SHOW TABLES")]


def _columns(store: ClickHouse, suffix: str) -> list[str]:
    rows = store.query(
        """SELECT concat(table, '.', name, ' ', type) FROM system.columns
        WHERE database = currentDatabase() AND endsWith(table, %(suffix)s)
            AND NOT startsWith(table, 'item_states')
        ORDER BY table, position""",
        {"suffix": suffix},
    )
    return [column for (column,) in rows]


def _create(store: ClickHouse, path: Path, target: Generation) -> None:
    """Run a file where the generation's rows are: on this server, or on each shard."""
    statements = _statements(path)
    if not (cluster := shards.cluster_of(store, target.number)):
        _run(store, statements, target.suffix)
        return
    with shards.shards_of(store, cluster) as servers:
        for server in servers:
            _run(server, statements, target.suffix + shards.SHARD_SUFFIX)
    shards.distribute(store, cluster, target.suffix)


def _statements(path: Path) -> list[str]:
    return [statement for statement in path.read_text().split(";\n") if statement.strip()]


def _run(store: ClickHouse, statements: list[str], suffix: str) -> None:
    for statement in statements:
        store.define(Template(statement).substitute(g=suffix, db=store.database))
