"""The processes of a stack."""

import http.client
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import msgspec

from stocktake.local.home import HOST, Home, Profile, load
from stocktake.local.processes import PYTHON, Launch


class Child(msgspec.Struct):
    name: str
    launch: Launch
    port: int  # Answers once the child is ready.
    address: str  # For people, so it holds no password.
    ready_page: str | None = None
    ready_file: str | None = None  # Postgres listens early, and says here when it takes connections.

    def is_ready(self) -> bool:
        try:
            if self.ready_file:
                return Path(self.ready_file).read_bytes().split()[-1:] == [b"ready"]
            if self.ready_page:
                with closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
                    connection.request("GET", self.ready_page)
                    return connection.getresponse().status == http.HTTPStatus.OK
            socket.create_connection((HOST, self.port), timeout=5).close()
        except (OSError, http.client.HTTPException):
            return False
        return True


def planned(home: Home) -> list[Child]:
    return load(home.plan, list[Child]) or []


def stocktake(home: Home, urls: Mapping[str, str], *arguments: str) -> Launch:
    env = {f"STOCKTAKE_{server.upper()}": url for server, url in urls.items()}
    env["STOCKTAKE_HOME"] = str(home.path)
    return Launch([*PYTHON, "-m", "stocktake", *arguments], str(home.path), env)


def gateway_url(profile: Profile) -> str:
    return f"https://{HOST}:{profile.port('gateway')}"


def programs(home: Home, profile: Profile, urls: Mapping[str, str]) -> Iterator[Child]:
    """Our own programs, which start once the servers are migrated."""

    def with_status(name: str, *command: str, address: str | None = None) -> Child:
        port = profile.port(f"{name}/status")
        launch = stocktake(home, urls, *command, "--port", str(port))
        return Child(name, launch, port, address or f"http://{HOST}:{port}", ready_page="/readyz")

    def listen(name: str) -> tuple[str, str]:
        return "--listen", f"{HOST}:{profile.port(name)}"

    for number in range(1, profile.workers + 1):
        yield with_status(f"inventory-{number}", "worker", "inventory")
    yield with_status("registry", "worker", "registry")
    yield with_status("gateway", "gateway", *listen("gateway"), address=gateway_url(profile))
