"""Real servers for a test, driven through the real command."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from stocktake.local import describe, processes
from stocktake.local.children import Child
from stocktake.local.home import HOST, Home, free_port
from stocktake.settings import SERVERS, Settings
from tests.support import wait_until

COMMAND = [sys.executable, "-m", "stocktake"]


class Stack:
    """The local stack in `home`, or other people's servers if `urls` names them.

    As a context manager it starts the servers, and at the end stops them and all that it spawned.
    """

    def __init__(self, home, urls=None):
        self.home = Path(home)
        self._urls = urls or {}
        self._spawned = []

    def __enter__(self):
        self.run(*(["migrate"] if self._urls else ["up", "--detach", "--services-only"]))
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.end_spawned()
        self.run("down")

    @property
    def settings(self):
        return Settings(self.home, self._urls)

    @property
    def broker(self):
        return self.settings.broker

    @property
    def clickhouse(self):
        return self.settings.clickhouse

    @property
    def postgres(self):
        return self.settings.postgres

    @property
    def env(self):
        """A whole environment in which a command uses this stack. It names every server."""
        return self._bare_env() | {f"STOCKTAKE_{name.upper()}": self.settings.url(name) for name in SERVERS}

    def _bare_env(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("STOCKTAKE_")}
        return inherited | {"STOCKTAKE_HOME": str(self.home)}

    def _env_with(self, changes):
        # With no server named, commands find the local stack as a user's would.
        names_one = any(f"STOCKTAKE_{name.upper()}" in (changes or {}) for name in SERVERS)
        env = (self.env if self._urls or names_one else self._bare_env()) | (changes or {})
        return {name: str(value) for name, value in env.items() if value is not None}

    def run(self, *args, input=None, env=None, check=True, timeout=500, **options):
        """Run a command to its end. `env` adds variables, or removes those set to None."""
        done = subprocess.run(
            [*COMMAND, *map(str, args)],
            input=input.encode() if isinstance(input, str) else input or b"",
            env=self._env_with(env),
            capture_output=True,
            timeout=timeout,
            **options,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert not (check and done.returncode), f"{args} exited with {done.returncode}:\n{done.stderr}"
        return done

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--format", "json", **options).stdout)

    def spawn(self, *args, env=None, **options):
        """Start a command. Unless `options` say otherwise, its output goes to the file in `.log`."""
        Home(self.home).create()
        log = Home(self.home).logs / f"test-{os.getpid()}-{len(self._spawned)}-{args[0]}.txt"
        with log.open("wb") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "text": True} | options
            process = subprocess.Popen([*COMMAND, *map(str, args)], env=self._env_with(env), **options)
        process.log = log
        self._spawned.append(process)
        return process

    def worker(self, kind, *args, env=None):
        """Start a worker and wait until it is ready. Its status pages are at `.url`."""
        port = free_port()
        process = self.spawn("worker", kind, "--port", port, *args, env=env)
        process.url = f"http://{HOST}:{port}"
        probe = Child(kind, None, port, process.url, ready_page="/readyz")
        wait_until(lambda: process.poll() is not None or probe.is_ready(), 180)
        assert process.poll() is None, process.log.read_text()
        return process

    def end_spawned(self):
        for process in self._spawned:
            process.terminate()
        for process in self._spawned:
            try:
                process.wait(processes.GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def status(self, service):
        """One of broker, clickhouse, postgres, supervisor, inventory-N, registry, gateway and web."""
        return {process.name: process for process in describe(self.home)}[service]

    def pid(self, service):
        return self.status(service).pid

    def wait_until_running(self, service, other_than=None):
        """Wait until it answers, under another pid than `other_than`."""
        wait_until(lambda: (now := self.status(service)).state == "running" and now.pid != other_than, 180)

    @contextmanager
    def stopped(self, service):
        """Keep a process down inside the block. After the block it answers again."""
        hold = Home(self.home).hold_file(service)
        hold.touch()
        try:
            wait_until(lambda: self.pid(service) is None)
            yield
        finally:
            hold.unlink(missing_ok=True)
            self.wait_until_running(service)


@contextmanager
def serving(child, directory):
    """Run one more server, as the `prepare` of stocktake.local's kafka, clickhouse or postgres gives it."""
    home = Home(Path(directory))
    home.create()
    process = processes.start(home, child.name, child.launch)
    try:
        wait_until(lambda: process.poll() is not None or child.is_ready(), 180)
        assert process.poll() is None, home.log(child.name).read_text()
        yield process
    finally:
        processes.stop(home, [child.name])
        process.wait()
