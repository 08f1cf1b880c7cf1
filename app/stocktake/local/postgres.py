"""A Postgres server on loopback, with a password."""

import os
import pwd
import shutil
import signal
from pathlib import Path

from stocktake.local.children import Child
from stocktake.local.home import DATABASE, HOST, USER
from stocktake.local.processes import Launch


def url(port: int, password: str) -> str:
    return f"postgresql://{USER}:{password}@{HOST}:{port}/{DATABASE}"


def prepare(
    directory: Path, programs: Path, port: int, password: str, extra_config: dict[str, str] | None = None
) -> Child:
    """Create the server's data if it has none. No server may be running on it."""
    directory.mkdir(mode=0o700, exist_ok=True)
    data = directory / "data"
    if not data.exists():
        _create(data, programs, password)
    # Postgres would take any process that has inherited the pid in here for a running server.
    lock = data / "postmaster.pid"
    lock.unlink(missing_ok=True)
    settings = {
        "listen_addresses": HOST,
        "port": port,
        "unix_socket_directories": "",
        "max_connections": 200,
        "shared_buffers": "512MB",  # Appends land all over two indexes, which should fit.
        "max_wal_size": "4GB",
    } | (extra_config or {})
    launch = _launch(programs / "postgres", data, *(f"--{name}={value}" for name, value in settings.items()))
    launch.stop_signal = signal.SIGINT.value  # SIGTERM would wait for every client to leave.
    return Child("postgres", launch, port, f"postgresql://{HOST}:{port}", ready_file=str(lock))


def _create(data: Path, programs: Path, password: str) -> None:
    # Aside and then renamed, so that an interrupted first start leaves nothing half made.
    draft = data.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700)
    if account := _account():
        os.chown(draft, *account)
    options = (f"--username={USER}", "--encoding=UTF8", "--no-locale", "--auth=reject", "--set=timezone=UTC")
    _launch(programs / "initdb", draft, *options).run("create Postgres's data")
    (draft / "pg_hba.conf").write_text(f"host all all {HOST}/32 scram-sha-256\n")
    statements = f"ALTER ROLE {USER} PASSWORD '{password}'\nCREATE DATABASE {DATABASE}\n"
    quiet = ("--exit_on_error=on", "--log_min_error_statement=panic")
    _launch(programs / "postgres", draft, "--single", *quiet, "postgres").run("set Postgres up", statements)
    draft.rename(data)


def _launch(program: Path, data: Path, *arguments: str) -> Launch:
    account = _account()
    # The other user may not pass through the home. It starts inside the data directory,
    # and this name leads there directly.
    path = "/proc/self/cwd" if account else str(data)
    return Launch([str(program), *arguments], str(data), {"PGDATA": path, "LC_ALL": "C"}, account)


def _account() -> tuple[int, int] | None:
    """Who runs Postgres in place of root, which it refuses."""
    if os.geteuid() != 0:
        return None
    nobody = pwd.getpwnam("nobody")
    return nobody.pw_uid, nobody.pw_gid
