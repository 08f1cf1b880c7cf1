"""Which servers to talk to: those that were named, or else the local stack's."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stocktake.errors import SettingsError, UnavailableError
from stocktake.urls import parse_url, read_secret

SERVERS = ("broker", "clickhouse", "postgres")
LOCAL_URLS_FILE = "urls.json"  # Written by `up`: an object with a URL for each of SERVERS.


def default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "stocktake"


@dataclass(frozen=True)
class Settings:
    home: Path
    named: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        """Add the servers whose whole URL is kept in a file."""
        variables = {server: f"STOCKTAKE_{server.upper()}_FILE" for server in SERVERS}
        filed = {
            server: read_secret(os.environ[variable], variable)
            for server, variable in variables.items()
            if server not in self.named and os.environ.get(variable)
        }
        object.__setattr__(self, "named", {**self.named, **filed})

    @property
    def is_local(self) -> bool:
        return not self.named

    @property
    def broker(self) -> str:
        return self.url("broker")

    @property
    def clickhouse(self) -> str:
        return self.url("clickhouse")

    @property
    def postgres(self) -> str:
        return self.url("postgres")

    def url(self, server: str) -> str:
        if self.is_local:
            try:
                return str(json.loads((self.home / LOCAL_URLS_FILE).read_bytes())[server])
            except FileNotFoundError:
                raise UnavailableError("the local stack", f"there is none in {self.home}") from None
        if server not in self.named:
            # Falling back here would mix one deployment's broker with another's store.
            raise SettingsError(
                f"set STOCKTAKE_{server.upper()} too: other servers are named, but not this one"
            )
        return parse_url(self.named[server], server).spelled()
