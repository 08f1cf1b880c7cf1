"""A view is one question. Its page, its JSON, its CSV and its OpenAPI entry all follow from it."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stocktake.errors import InputError
from stocktake.settings import Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory, Tenants
from stocktake.web.parameters import TENANT, Parameter, choice, number

API = "/api/v1"

Row = Mapping[str, Any]
Key = list[Any]
T = TypeVar("T")

_NOT_A_CURSOR = "must be the `next` of an earlier answer of this view"


class NotFoundError(InputError):
    """It does not exist, or belongs to another tenant. The two must look the same."""


@dataclass(frozen=True)
class Question:
    settings: Settings
    tenants: Tenants  # What the token may read, narrowed by the address.
    is_page: bool
    arguments: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def may_see(self, tenant_id: str | None) -> bool:
        return self.tenants is None or tenant_id in self.tenants

    async def ask(self, query: Callable[[Inventory], T]) -> T:
        """Run blocking queries in a thread, on a connection of their own."""

        def run() -> T:
            with ClickHouse(self.settings.clickhouse) as store:
                return query(Inventory(store))

        return await asyncio.to_thread(run)


@dataclass(frozen=True)
class Answer:
    rows: Sequence[Row]
    columns: Sequence[str]
    about: Mapping[str, Any] = field(default_factory=dict)  # For the page and the JSON.
    shown: Mapping[str, Any] = field(default_factory=dict)  # For the page alone.


@dataclass(frozen=True)
class View:
    name: str  # Of its template and its operation.
    path: str
    summary: str
    answer: Callable[[Question], Awaitable[Answer]]
    key: Callable[[Row], Key]  # Unique to a row, and the order of the rows.
    filters: Sequence[Parameter] = ()
    about: Mapping[str, str] = field(default_factory=dict)  # What each part of `Answer.about` means.

    @property
    def is_of_one_asset(self) -> bool:
        return self.path.count("/") > 1

    @property
    def api_path(self) -> str:
        return API + (f"/{self.name}" if self.path == "/" else self.path)

    @property
    def parameters(self) -> list[Parameter]:
        return [*self.filters, TENANT, _LIMIT, _AFTER, _FORMAT]

    def page(self, rows: Sequence[Row], after: Key | None, limit: int) -> tuple[list[Row], str | None]:
        """Go on from a key, not from a count, so rows that come or go meanwhile shift nothing."""
        try:
            rest = sorted((row for row in rows if after is None or self.key(row) > after), key=self.key)
        except TypeError:
            if after is None:
                raise
            raise InputError(f"after: {_NOT_A_CURSOR}") from None
        if len(rest) <= limit:
            return rest, None
        cursor = base64.urlsafe_b64encode(json.dumps(self.key(rest[limit - 1]), ensure_ascii=False).encode())
        return rest[:limit], cursor.decode().rstrip("=")


def by(*names: str) -> Callable[[Row], Key]:
    return lambda row: [row[name] for name in names]


def _read_cursor(text: str) -> Key:
    try:
        key = json.loads(base64.urlsafe_b64decode(text + "=="))
    except (ValueError, RecursionError):
        key = None
    if not isinstance(key, list):
        raise ValueError(_NOT_A_CURSOR)
    return key


_LIMIT = number("limit", "The most rows to return.", most=10_000, default=100)
_AFTER = Parameter("after", "The `next` of the previous answer.", _read_cursor)
_FORMAT = choice("format", "CSV holds every row, whatever `limit` and `after` say.", ("json", "csv"))
