"""Templates, and what they need to write addresses, times and hosts' text."""

import time
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from aiohttp import web
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from stocktake.inventory.kinds import KINDS, Field
from stocktake.stores.listings import Row, first_seen_text
from stocktake.text import cell, counted
from stocktake.times import format_age, parse_time
from stocktake.web import charts

_HEADINGS = {name: name.upper() for name in ("mac", "mtu", "uid", "gid", "pid")} | {
    "size_bytes": "Size",
    "memory_total_bytes": "Memory",
    "cpu_name": "CPU",
    "cpu_cores": "Cores",
    "cpu_mhz": "MHz",
    "parent_pid": "Parent",
}


def link(path: str, *parts: str, **query: Any) -> str:
    return _with_query("/".join([path, *(quote(part, safe="") for part in parts)]), query)


def _with_query(address: str, query: dict[str, Any]) -> str:
    kept = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{address}?{urlencode(kept)}" if kept else address


def _age(when: str | None) -> Markup:
    if not when:
        return Markup()
    age = format_age(time.time_ns() - parse_time(when))
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(when, age)


def _clock(when: str | None) -> Markup:
    if not when:
        return Markup()
    return Markup('<time datetime="{0}" title="{0}">{1} {2}</time>').format(when, when[:10], when[11:16])


def _filled(rows: Sequence[Row], fields: Sequence[Field]) -> dict[str, str]:
    """The fields that some row has a value for, with their headings."""
    names = [field.name for field in fields if any(row.get(field.name) for row in rows)]
    return {name: _HEADINGS.get(name, name.replace("_", " ").capitalize()) for name in names}


def _tenant_column(rows: Sequence[Row]) -> dict[str, str]:
    return {"tenant_id": "Tenant"} if len({row["tenant_id"] for row in rows}) > 1 else {}


def _as_text(value: Any) -> Any:
    """Escaping keeps markup out. This also shows the characters that would hide or reorder text."""
    return value if isinstance(value, Markup) else cell(value)


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "link": link,
    "charts": charts,
    "filled": _filled,
    "tenant_column": _tenant_column,
    "kinds": KINDS,
    "first_seen_text": first_seen_text,
}
_TEMPLATES.filters |= {
    "age": _age,
    "clock": _clock,
    "short_day": lambda day: "{0.day} {0:%b}".format(date.fromisoformat(day)),
    "number": "{:,}".format,
    "words": lambda name: name.replace("_", " "),
    "counted": counted,
}


def render(request: web.Request, template: str, *, status: int = 200, **values: Any) -> web.Response:
    given = dict(request.query)

    def here(**changes: Any) -> str:
        """This view with some parameters changed, from its first row."""
        return _with_query(request.rel_url.raw_path, given | {"after": None} | changes)

    tenant = given.get("tenant")
    frame = {"path": request.path, "given": given, "here": here, "tenant": tenant, "token": None}
    text = _TEMPLATES.get_template(template).render(frame | values)
    return web.Response(text=text, status=status, content_type="text/html")
