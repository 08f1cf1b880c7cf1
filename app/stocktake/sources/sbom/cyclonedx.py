"""CycloneDX 1.x. The XML reader fills the same structures, so the two forms cannot disagree."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from stocktake.errors import InputError
from stocktake.inventory import purls
from stocktake.inventory.cyclonedx import OWN_MARK, PROPERTY_PREFIX
from stocktake.inventory.kinds import OPERATING_SYSTEM, PACKAGE, Item, Kind, Type
from stocktake.sources.sbom.document import (
    FILES,
    GROUPS,
    IMAGE_TYPES,
    IMAGES,
    Document,
    is_from_an_ecosystem,
    operating_system,
    set_source,
    subject,
)
from stocktake.times import parse_time

_NOT_PACKAGES = {
    "file": FILES,
    "container": IMAGES,
    **dict.fromkeys(("data", "device", "cryptographic-asset"), "data, devices and cryptographic assets"),
}
_PARSERS: dict[Type, Callable[[str], Any]] = {Type.UINT64: int, Type.TIME: parse_time}
_SYFT_SIZE_UNITS = {"dpkg": 1024, "apk": 1}


class Property(Struct, gc=False):
    name: str | None = None
    value: Any = None  # Text by the schema, but some tools write numbers.


class Supplier(Struct, gc=False):
    name: str | None = None


class Component(Struct, gc=False):
    type: str | None = None
    group: str | None = None
    name: str | None = None
    version: str | None = None
    purl: str | None = None
    publisher: str | None = None
    supplier: Supplier | None = None
    properties: list[Property] | None = None
    components: "list[Component] | None" = None


class Metadata(Struct):
    timestamp: str | None = None
    component: Component | None = None


class Bom(Struct, rename="camel"):
    spec_version: str | float = "1.6"
    metadata: Metadata | None = None
    components: list[Component] | None = None


def read(text: bytes) -> Document:
    return interpret(msgspec.json.decode(text, type=Bom))


def interpret(bom: Bom) -> Document:
    if not str(bom.spec_version).strip().startswith("1."):
        raise InputError(f"is CycloneDX {str(bom.spec_version)[:20]}, and only 1.x can be read")
    metadata = bom.metadata or Metadata()
    root = metadata.component or Component()
    named = subject(_full_name(root), root.version or "", root.purl or "")
    document = Document("cyclonedx", named, metadata.timestamp or "")
    components = [*(bom.components or ()), *(root.components or ())]
    for number, component in enumerate(components, 1):
        _add(document, component, number)
        if component.components:
            components += component.components  # The loop reaches these too, at any depth.
    # The subject of a library's SBOM is a package too, and the likeliest to be searched for.
    if document.packages and is_from_an_ecosystem(purls.read((root.purl or "").strip())):
        _add(document, root, 0)
    if root.type == "operating-system" and root.name:
        document.set_operating_system(operating_system(root.name, root.version or ""))
    return document


def _add(document: Document, component: Component, number: int) -> None:
    version = (component.version or "").strip()
    purl = (component.purl or "").strip()
    package = purls.read(purl, version) if purl else None
    properties = {entry.name: entry.value for entry in component.properties or ()}
    stated_type = (component.type or "").strip().lower()
    if stated_type != "library" and not is_from_an_ecosystem(package):
        if stated_type == "operating-system":
            system = operating_system(_full_name(component), version)
            document.set_operating_system(system | _exact_fields(OPERATING_SYSTEM, properties))
            return
        why = GROUPS if "aquasecurity:trivy:Class" in properties else _NOT_PACKAGES.get(stated_type)
        if why:
            document.skipped[why] += 1
            return
    if package is None:
        package = {"name": _full_name(component), "version": version}
    elif package["manager"] in IMAGE_TYPES and OWN_MARK not in properties:
        document.skipped[IMAGES] += 1
        return
    elif properties and package["manager"] in purls.SYSTEM_MANAGERS:
        _add_scanner_details(package, properties)
    package["vendor"] = component.publisher or (component.supplier and component.supplier.name)
    if properties:
        package |= _exact_fields(PACKAGE, properties)
    document.add(package, purl, f"component {number}")


def _full_name(component: Component) -> str:
    name = (component.name or "").strip()
    return f"{component.group}/{name}" if name and component.group else name


def _add_scanner_details(package: Item, properties: dict[str | None, Any]) -> None:
    get = properties.get
    if not package["source"]:
        if name := get("aquasecurity:trivy:SrcName"):
            version = str(get("aquasecurity:trivy:SrcVersion") or "")
            if version and (release := get("aquasecurity:trivy:SrcRelease")):
                version = f"{version}-{release}"
            epoch = str(get("aquasecurity:trivy:SrcEpoch") or "")
            set_source(package, str(name), purls.with_epoch(epoch, version))
        elif name := get("syft:metadata:originPackage"):
            package["source"] = str(name)
    unit = _SYFT_SIZE_UNITS.get(package["manager"])
    if size := get("syft:metadata:installedSize" if unit else "syft:metadata:size"):
        with suppress(ValueError, TypeError):
            package["size_bytes"] = int(size) * (unit or 1)


def _exact_fields(kind: Kind, properties: dict[str | None, Any]) -> Item:
    """Read what our own export wrote beside the purl. An empty value says that the field is absent."""
    if OWN_MARK not in properties:
        return {}
    found: Item = {}
    for field in kind.fields:
        if isinstance(value := properties.get(PROPERTY_PREFIX + field.name), str):
            with suppress(ValueError):
                found[field.name] = _PARSERS.get(field.type, str)(value)
    return found
