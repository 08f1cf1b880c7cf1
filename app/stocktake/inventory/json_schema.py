"""Print the JSON Schema of a record, from the declaration of the kinds."""

import json
from typing import Any

from stocktake.inventory import record
from stocktake.inventory.kinds import KINDS, LARGEST, LIST_TYPES, Field, Kind, Type

Schema = dict[str, Any]

_TIME: Schema = {"type": "string", "format": "date-time"}


def record_schema() -> Schema:
    host = _object({name: _text(limit) for name, limit in record.HOST_LIMITS.items()})
    origin = {
        "tenant_id": _text(record.MAX_TENANT_BYTES, True),
        "agent_id": _matching(record.AGENT_ID.pattern),
    }
    collection = {name: _text(limit, name == "collector") for name, limit in record.COLLECTION_LIMITS.items()}
    required = {
        "record_id": _matching(record.ID.pattern) | {"minLength": record.MIN_RECORD_ID_LENGTH},
        "schema_version": {"const": record.SCHEMA_VERSION},
        "kind": {"enum": list(KINDS)},
        "mode": {"enum": list(record.MODES)},
        "collected_at": _TIME,
        "origin": _object(origin | {"host": host}, list(origin)),
        "collection": _object(collection | {"sequence": _number(Type.UINT64)}, ["collector"]),
        "items": {"type": "array"},
    }
    reception = _object({"ingest_time": _TIME, "gateway": {"type": "string"}, "batch_id": {"type": "string"}})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Stocktake inventory record",
        "description": "Each maxLength is enforced in UTF-8 bytes, which JSON Schema cannot say.",
        **_object(required | {"reception": reception}, list(required)),
        "allOf": [
            _items_when("mode", record.DELTA, {"minItems": 1}),
            *(_items_when("kind", name, _items(kind)) for name, kind in KINDS.items()),
        ],
    }


def _items(kind: Kind) -> Schema:
    required = [field.name for field in kind.fields if field.required]
    return {"maxItems": kind.max_items, "items": _object({f.name: _field(f) for f in kind.fields}, required)}


def _field(field: Field) -> Schema:
    if field.type is Type.ENUM:
        return {"enum": [*field.choices, "", None]}
    if field.type is Type.TEXT:
        schema = _text(field.max_bytes, field.required)
    elif field.type in LIST_TYPES:
        schema = {"type": "array", "maxItems": field.max_count, "items": _text(field.max_bytes, True)}
    else:
        schema = _TIME if field.type is Type.TIME else _number(field.type)
    return schema if field.required else schema | {"type": [schema["type"], "null"]}


def _items_when(name: str, value: str, items: Schema) -> Schema:
    return {"if": {"properties": {name: {"const": value}}}, "then": {"properties": {"items": items}}}


def _object(properties: Schema, required: list[str] | None = None) -> Schema:
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | {"required": required} if required else schema


def _text(max_bytes: int, required: bool = False) -> Schema:
    return {"type": "string", "maxLength": max_bytes} | ({"minLength": 1} if required else {})


def _matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _number(of: Type) -> Schema:
    return {"type": "integer", "minimum": 0, "maximum": LARGEST[of]}


if __name__ == "__main__":
    print(json.dumps(record_schema(), indent=2))
