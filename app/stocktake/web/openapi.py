"""The OpenAPI description, made from the views themselves."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from stocktake.web.parameters import Parameter
from stocktake.web.views import View

_FAILURES = {
    "400": "A parameter cannot be used.",
    "401": "The token is missing, revoked or expired.",
    "404": "There is no such tenant or asset for this token.",
    "503": "A store or the broker is down. Try again.",
}


def describe(views: Sequence[View]) -> dict[str, Any]:
    error = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stocktake", "version": version("stocktake")},
        "security": [{"token": []}],
        "paths": {view.api_path: {"get": _operation(view)} for view in views},
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {"Error": error},
        },
    }


def _operation(view: View) -> dict[str, Any]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", view.path)
    ]
    row = {"type": "object", "description": "Flat, with the fields that the command line's JSON has."}
    properties = {
        "items": {"type": "array", "items": row},
        "next": {"type": ["string", "null"], "description": "Pass it as `after`. Null on the last page."},
    } | {name: {"description": meaning} for name, meaning in view.about.items()}
    answer = {"type": "object", "required": list(properties), "properties": properties}
    content = {"application/json": {"schema": answer}, "text/csv": {"schema": {"type": "string"}}}
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {
        "operationId": view.name,
        "summary": view.summary,
        "parameters": [*in_path, *map(_parameter, view.parameters)],
        "responses": {"200": {"description": "One page of rows.", "content": content}}
        | {status: {"description": meaning, "content": error} for status, meaning in _FAILURES.items()},
    }


def _parameter(parameter: Parameter) -> dict[str, Any]:
    schema = dict(parameter.schema)
    if default := parameter.default:
        schema["default"] = default if schema["type"] == "string" else parameter.read(default)
    return {"name": parameter.name, "in": "query", "description": parameter.description, "schema": schema}
