"""Bringing a home's stack up and down."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from stocktake.errors import SetupError
from stocktake.local import children, clickhouse, downloads, kafka, postgres, processes
from stocktake.local.children import Child, planned
from stocktake.local.downloads import Downloads
from stocktake.local.home import Home, Profile, is_free, load, save
from stocktake.settings import LOCAL_URLS_FILE, SERVERS

SUPERVISOR = "supervisor"
_READY_SECONDS = 300
_MOST_STARTS = 4

State = Literal["running", "starting", "stopped"]


@dataclass(frozen=True)
class ProcessStatus:
    name: str
    state: State
    pid: int | None
    address: str


def describe(home: Path) -> list[ProcessStatus]:
    """Each process of the stack as it was last started, or none if the home never had one."""
    place = Home(home)
    found = [_status(place, child.name, child) for child in planned(place)]
    return [*found, _status(place, SUPERVISOR)] if found else []


def _status(home: Home, name: str, child: Child | None = None) -> ProcessStatus:
    address = child.address if child else ""
    if not (started := processes.running(home, name)):
        return ProcessStatus(name, "stopped", None, address)
    return ProcessStatus(
        name, "starting" if child and not child.is_ready() else "running", started.pid, address
    )


def up(home: Home, source: Downloads, *, services_only: bool, workers: int | None) -> bool:
    """Start whatever is not running, and return once it is ready. Tell whether the stack was down."""
    home.create()
    with FileLock(home.run / "lock"):
        was_down = not processes.running(home, SUPERVISOR)
        profile = load(home.profile, Profile) or Profile()
        profile.workers = workers or profile.workers
        for hold in home.run.glob("*.hold"):
            hold.unlink()
        is_migrating = False
        try:
            if was_down or _has_lost_a_port(home):
                services_only &= was_down or all(child.name in SERVERS for child in planned(home))
                _start_servers(home, profile, source)
            plan = planned(home)
            servers = [child for child in plan if child.name in SERVERS]
            _wait_until_ready(home, servers)
            is_migrating = True
            children.stocktake(home, _urls(profile), "migrate").run("migrate")
            is_migrating = False
            if not services_only:
                _forget_taken_ports(profile, keep={child.name for child in plan})
                programs = children.programs(home, profile, _urls(profile))
                _publish(home, profile, servers + programs)
                _wait_until_ready(home, programs)
        except BaseException as error:
            if is_migrating and isinstance(error, Exception):  # The cure may be `rebuild`, which needs them.
                error.add_note("The servers are still running. Stop them with: stocktake down")
            elif was_down:
                _stop(home)
            raise
    return was_down


def down(home: Home) -> bool:
    """Stop everything, and keep the data. Tell whether anything was running."""
    if not home.run.exists():
        return False
    with FileLock(home.run / "lock"):
        return _stop(home)


def stop_children(home: Home) -> bool:
    """Stop our programs first, while they can still reach the servers to finish their work."""
    names = [path.stem for path in home.run.glob("*.pid") if path.stem not in (SUPERVISOR, *SERVERS)]
    return processes.stop(home, names) | processes.stop(home, list(SERVERS))


def _stop(home: Home) -> bool:
    # A supervisor that was killed has left its children running.
    return processes.stop(home, [SUPERVISOR]) | stop_children(home)


def _start_servers(home: Home, profile: Profile, source: Downloads) -> None:
    _record_versions(home, profile)
    java, jars, postgres_programs = source.java(), source.kafka(), source.postgres()
    _stop(home)
    if moved := _forget_taken_ports(profile, keep=set()):
        source.say(f"Another program has taken the port of {', '.join(moved)}: choosing a new one.")
    port, password = profile.port, profile.password
    broker = (port("broker"), port("broker/controller"), password("broker"))
    _publish(home, profile, planned(home))  # The passwords must be safe before a server holds them.
    with ThreadPoolExecutor() as pool:
        preparing = [
            pool.submit(kafka.prepare, home.path / "broker", java, jars, *broker),
            pool.submit(clickhouse.prepare, home.path / "clickhouse", *_access(profile, "clickhouse")),
            pool.submit(
                postgres.prepare, home.path / "postgres", postgres_programs, *_access(profile, "postgres")
            ),
        ]
    save(home.plan, [future.result() for future in preparing])
    argv = [*processes.PYTHON, "-m", "stocktake.local.supervisor", str(home.path)]
    processes.start(home, SUPERVISOR, processes.Launch(argv, str(home.path)))


def _record_versions(home: Home, profile: Profile) -> None:
    ours = {
        "broker": int(downloads.KAFKA_VERSION.split(".")[0]),
        "clickhouse": clickhouse.major_version(),
        "postgres": downloads.POSTGRES_VERSION,
    }
    for server, version in ours.items():
        written = profile.versions.get(server, version)
        # Kafka and ClickHouse read what older versions wrote. Postgres reads only its own.
        if written > version or (server == "postgres" and written != version):
            raise SetupError(
                f"the {server} data in {home.path} is of version {written}, and this Stocktake runs "
                f"version {version}: use the Stocktake that wrote it, or another home"
            )
    profile.versions = ours


def _has_lost_a_port(home: Home) -> bool:
    return any(child.ports_in_use() and not processes.running(home, child.name) for child in planned(home))


def _forget_taken_ports(profile: Profile, keep: set[str]) -> list[str]:
    """Drop each port that is in use, unless its child is among those to `keep`."""
    taken = [n for n, port in profile.ports.items() if n.partition("/")[0] not in keep and not is_free(port)]
    for name in taken:
        del profile.ports[name]
    return taken


def _access(profile: Profile, server: str) -> tuple[int, str]:
    return profile.port(server), profile.password(server)


def _urls(profile: Profile) -> dict[str, str]:
    forms = {"broker": kafka.url, "clickhouse": clickhouse.url, "postgres": postgres.url}
    return {server: form(*_access(profile, server)) for server, form in forms.items()}


def _publish(home: Home, profile: Profile, plan: list[Child]) -> None:
    urls = _urls(profile) | {"gateway": children.gateway_url(profile)}
    save(home.profile, profile)
    save(home.path / LOCAL_URLS_FILE, urls)
    save(home.plan, plan)


def _wait_until_ready(home: Home, awaited: list[Child]) -> None:
    deadline = time.monotonic() + _READY_SECONDS
    starts: dict[str, set[int]] = {child.name: set() for child in awaited}
    while awaited := [child for child in awaited if _status(home, child.name, child).state != "running"]:
        if not processes.running(home, SUPERVISOR):
            raise _did_not_start(home, SUPERVISOR)
        for child in awaited:
            if started := load(home.pid_file(child.name), processes.Started):
                starts[child.name].add(started.pid)
            if len(starts[child.name]) > _MOST_STARTS or time.monotonic() > deadline:
                raise _did_not_start(home, child.name)
        time.sleep(processes.POLL_SECONDS)


def _did_not_start(home: Home, name: str) -> SetupError:
    return processes.failure(f"{name} did not start; see {home.log(name)}", home.log(name).read_bytes())
