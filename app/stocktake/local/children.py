"""The processes of a stack."""

import http.client
import socket
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import msgspec

from stocktake.local.home import HOST, Home, Profile, is_free, load
from stocktake.local.processes import PYTHON, Launch


class Child(msgspec.Struct):
    name: str
    launch: Launch
    port: int  # Answers once the child is ready.
    address: str  # For people, so it holds no password.
    other_ports: tuple[int, ...] = ()
    ready_page: str | None = None
    ready_file: str | None = None  # Postgres listens early, and says here when it takes connections.

    def is_ready(self) -> bool:
        try:
            if self.ready_page:
                with closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
                    connection.request("GET", self.ready_page)
                    return connection.getresponse().status == http.HTTPStatus.OK
            socket.create_connection((HOST, self.port), timeout=5).close()
            return not self.ready_file or Path(self.ready_file).read_bytes().split()[-1:] == [b"ready"]
        except (OSError, http.client.HTTPException):
            return False

    def ports_in_use(self) -> list[int]:
        return [port for port in (self.port, *self.other_ports) if not is_free(port)]


def planned(home: Home) -> list[Child]:
    return load(home.plan, list[Child]) or []


def stocktake(home: Home, urls: Mapping[str, str], *arguments: str) -> Launch:
    env = {f"STOCKTAKE_{server.upper()}": url for server, url in urls.items()}
    env["STOCKTAKE_HOME"] = str(home.path)
    return Launch([*PYTHON, "-m", "stocktake", *arguments], str(home.path), env)


def gateway_url(profile: Profile) -> str:
    return f"https://{HOST}:{profile.port('gateway')}"


def programs(home: Home, profile: Profile, urls: Mapping[str, str]) -> list[Child]:
    """Our own programs, which start once the servers are migrated."""

    def worker(name: str, kind: str) -> Child:
        port = profile.port(name)
        launch = stocktake(home, urls, "worker", kind, "--port", str(port))
        return Child(name, launch, port, f"http://{HOST}:{port}", ready_page="/readyz")

    def gateway() -> Child:
        port, status = profile.port("gateway"), profile.port("gateway/status")
        launch = stocktake(home, urls, "gateway", "--listen", f"{HOST}:{port}", "--port", str(status))
        return Child("gateway", launch, status, gateway_url(profile), (port,), ready_page="/readyz")

    def web() -> Child:
        port = profile.port("web")
        launch = stocktake(home, urls, "web", "--listen", f"{HOST}:{port}")
        return Child("web", launch, port, f"http://{HOST}:{port}", ready_page="/readyz")

    return [
        *(worker(f"inventory-{number}", "inventory") for number in range(1, profile.workers + 1)),
        worker("registry", "registry"),
        gateway(),
        web(),
    ]
