"""A view is one question. Its page, its JSON, its CSV and its OpenAPI entry all follow from it."""

import asyncio
import base64
import json
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from stocktake.errors import InputError
from stocktake.settings import Settings
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory, Tenants
from stocktake.web.parameters import TENANT, Parameter, choice, number

API = "/api/v1"

Row = Mapping[str, Any]
Key = list[Any]
T = TypeVar("T")

NOT_A_CURSOR = "must be the `next` of an earlier answer of this view"


class NotFoundError(InputError):
    """It does not exist, or belongs to another tenant. The two must look the same."""


@dataclass(frozen=True)
class Question:
    settings: Settings
    store: ClickHouse
    tenants: Tenants  # What the token may read, narrowed by the address.
    is_page: bool
    arguments: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def may_see(self, tenant_id: str | None) -> bool:
        return self.tenants is None or tenant_id in self.tenants

    async def ask(self, query: Callable[[Inventory], T]) -> T:
        """Run blocking queries in a thread."""
        return await asyncio.to_thread(lambda: query(Inventory(self.store)))


@dataclass(frozen=True)
class Listing(Generic[T]):
    """An answer can be a million rows and a page a hundred, so a row is made only to be sent."""

    found: Sequence[T]  # In the order of `key`.
    key: Callable[[T], Sequence[Any]]  # Unique, and the same after a trip through JSON.
    row: Callable[[T], Row]
    columns: Sequence[str]

    def page(self, after: Key | None, limit: int) -> tuple[list[Row], str | None]:
        """Go on from a key, not from a count, so rows that come or go meanwhile shift nothing."""
        try:
            start = bisect_right(self.found, after, key=lambda each: list(self.key(each))) if after else 0
        except TypeError:
            raise InputError(f"after: {NOT_A_CURSOR}") from None
        rows = list(map(self.row, shown := self.found[start : start + limit]))
        if start + limit >= len(self.found):
            return rows, None
        cursor = base64.urlsafe_b64encode(json.dumps(self.key(shown[-1]), ensure_ascii=False).encode())
        return rows, cursor.decode().rstrip("=")


def rows_by(key: Callable[[Row], Key], rows: Iterable[Row], columns: Sequence[str]) -> Listing[Row]:
    return Listing(sorted(rows, key=key), key, lambda row: row, columns)


@dataclass(frozen=True)
class Answer:
    listing: Listing[Any]
    about: Mapping[str, Any] = field(default_factory=dict)  # For the page and the JSON.
    shown: Mapping[str, Any] = field(default_factory=dict)  # For the page alone.


@dataclass(frozen=True)
class View:
    name: str  # Of its template and its operation.
    path: str
    summary: str
    answer: Callable[[Question], Awaitable[Answer]]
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


def by(*names: str) -> Callable[[Row], Key]:
    return lambda row: [row[name] for name in names]


def _read_cursor(text: str) -> Key:
    try:
        key = json.loads(base64.urlsafe_b64decode(text + "=="))
    except (ValueError, RecursionError):
        key = None
    if not isinstance(key, list):
        raise ValueError(NOT_A_CURSOR)
    return key


_LIMIT = number("limit", "The most rows to return.", most=10_000, default=100)
_AFTER = Parameter("after", "The `next` of the previous answer.", _read_cursor)
_FORMAT = choice("format", "CSV holds every row, whatever `limit` and `after` say.", ("json", "csv"))
