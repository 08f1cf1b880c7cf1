"""A host as a CycloneDX 1.6 document, which `convert` reads back to the same packages."""

import uuid
from typing import Any

from stocktake.inventory import purls
from stocktake.inventory.kinds import OPERATING_SYSTEM, PACKAGE, Item, Kind
from stocktake.times import format_time

# A field that the standard ones cannot carry exactly goes in a property of its own name.
PROPERTY_PREFIX = "stocktake:"
OWN_MARK = f"{PROPERTY_PREFIX}kind"


def host_document(
    tenant_id: str,
    agent_id: str,
    hostname: str,
    scanned_at_ns: int,
    operating_system: Item | None,
    packages: list[Item],
) -> dict[str, Any]:
    """Return the document for JSON. Items are as a JSON record has them; other keys are ignored."""
    system = operating_system or {}
    distribution = system.get("platform", "")
    release = system.get("version", "").partition(" ")[0]
    components = [_operating_system(system)] if system else []
    components += [_package(package, distribution, release) for package in packages]
    scan = f"stocktake:{tenant_id}/{agent_id}/{scanned_at_ns}"
    return {
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, scan).urn,
        "version": 1,
        "metadata": {
            "timestamp": format_time(scanned_at_ns),
            "lifecycles": [{"phase": "operations"}],
            "tools": {"components": [{"type": "application", "name": "stocktake"}]},
            "component": {
                "bom-ref": "host",
                "type": "device",
                "name": hostname or agent_id,
                "properties": _properties({"tenant_id": tenant_id, "agent_id": agent_id}),
            },
        },
        "components": [
            {"bom-ref": f"component-{number}", **component} for number, component in enumerate(components, 1)
        ],
    }


def _operating_system(system: Item) -> dict[str, Any]:
    # Scanners look for the os-release ID in the name, to choose their advisories.
    name = system.get("platform") or system["name"]
    return _component("operating-system", OPERATING_SYSTEM, system, name, {"platform": name})


def _package(package: Item, distribution: str, release: str) -> dict[str, Any]:
    purl = purls.write(package, distribution, release)
    read_back = purls.read(purl, package.get("version", "")) or {}
    read_back["vendor"] = package.get("vendor")
    component = _component("library", PACKAGE, package, package["name"], read_back) | {"purl": purl}
    return component | ({"publisher": package["vendor"]} if package.get("vendor") else {})


def _component(type_: str, kind: Kind, item: Item, name: str, read_back: Item) -> dict[str, Any]:
    exact = {
        field.name: value
        for field in kind.fields
        if (value := item.get(field.name) or "") != (read_back.get(field.name) or "")
    }
    return {
        "type": type_,
        "name": name,
        **({"version": item["version"]} if item.get("version") else {}),
        "properties": _properties({"kind": kind.name} | exact),
    }


def _properties(values: dict[str, Any]) -> list[dict[str, str]]:
    return [{"name": PROPERTY_PREFIX + name, "value": str(value)} for name, value in values.items()]
