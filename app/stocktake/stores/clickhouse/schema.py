"""Migrations, and the generations of tables that let a rebuild run beside the tables in use."""

from dataclasses import dataclass
from pathlib import Path
from string import Template

from stocktake.errors import SetupError
from stocktake.resources import SQL
from stocktake.stores.clickhouse.connection import ClickHouse

_SQL = SQL / "clickhouse"
_MIGRATIONS = {int(path.name.partition("_")[0]): path for path in sorted(_SQL.glob("migrations/*.sql"))}
_FIRST_GROUP = "inventory-projector"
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
    [(number,)] = store.query("SELECT max(number) FROM generations WHERE mark = %(mark)s", {"mark": mark})
    if not number:
        raise SetupError("ClickHouse has no inventory tables; run `stocktake migrate`")
    return Generation(number)


def migrate(url: str) -> list[str]:
    """Bring the tables in use up to date, and return the migrations that ran. Safe to repeat or race."""
    with ClickHouse(url, enter_database=False) as server:
        if not server.query(f"EXISTS DATABASE {server.database}")[0][0]:
            server.query(f"CREATE DATABASE IF NOT EXISTS {server.database}")
    with ClickHouse(url) as store:
        _run(store, _SQL / "control.sql", Generation(0))
        if not store.query("SELECT 1 FROM generations WHERE mark = %(mark)s", {"mark": READ}):
            ran = create_generation(store, Generation(1))
            set_mark(store, Generation(1), WRITTEN)
            publish(store, Generation(1))
            return ran
        ran = create_generation(store, generation(store, WRITTEN))
        check_schema(store, generation(store, WRITTEN))
        publish(store, generation(store, READ))
        return ran


def create_generation(store: ClickHouse, target: Generation) -> list[str]:
    # With every table gone there is nothing to lose, and workers will replay into new ones.
    applied = _applied(store, target)[0] if _columns(store, target) else 0
    ran = []
    for version, path in _MIGRATIONS.items():
        if version > applied:
            _run(store, path, target)
            row = {"number": target.number, "version": version, "columns": _columns(store, target)}
            store.query("INSERT INTO migrations SELECT %(number)s, %(version)s, %(columns)s", row)
            ran.append(path.stem)
    check_schema(store, target)
    _run(store, _SQL / "views/current.sql", target)
    return ran


def publish(store: ClickHouse, target: Generation) -> None:
    """Point readers, and the names that people query, at a generation."""
    _run(store, _SQL / "views/public.sql", target)
    set_mark(store, target, READ)


def set_mark(store: ClickHouse, target: Generation, mark: str) -> None:
    store.query(
        "INSERT INTO generations SELECT %(number)s, %(mark)s", {"number": target.number, "mark": mark}
    )


def check_schema(store: ClickHouse, target: Generation) -> None:
    version, expected = _applied(store, target)
    if version != (latest := max(_MIGRATIONS)):
        advice = "run `stocktake migrate`" if version < latest else "upgrade Stocktake"
        raise SetupError(f"ClickHouse is at migration {version}, and this release needs {latest}; {advice}")
    actual = set(_columns(store, target))
    if missing := [column for column in expected if column not in actual]:
        advice = "rebuild" if actual else "migrate"
        raise SetupError(f"ClickHouse lacks the column {missing[0]}; run `stocktake {advice}`")


def _applied(store: ClickHouse, target: Generation) -> tuple[int, list[str]]:
    [(version, columns)] = store.query(
        "SELECT max(version), argMax(columns, version) FROM migrations WHERE generation = %(number)s",
        {"number": target.number},
    )
    return version, columns


def _columns(store: ClickHouse, target: Generation) -> list[str]:
    rows = store.query(
        """SELECT concat(table, '.', name, ' ', type) FROM system.columns
        WHERE database = currentDatabase() AND endsWith(table, %(suffix)s) AND NOT startsWith(table, 'item_states')
        ORDER BY table, position""",
        {"suffix": target.suffix},
    )
    return [column for (column,) in rows]


def _run(store: ClickHouse, path: Path, target: Generation) -> None:
    script = Template(path.read_text()).substitute(g=target.suffix, db=store.database)
    for statement in script.split(";\n"):
        if statement.strip():
            store.query(statement)
