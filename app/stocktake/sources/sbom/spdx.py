"""SPDX 2.x. The tag-value reader fills the same structures, so the two forms cannot disagree."""

import re

import msgspec
from msgspec import Struct, field

from stocktake.errors import InputError
from stocktake.inventory import purls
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

DOCUMENT_ID = "SPDXRef-DOCUMENT"
_NOT_STATED = frozenset({"NOASSERTION", "NONE", "UNKNOWN"})
_LAYER = re.compile(r"(?:sha256:)?[0-9a-f]{64}")
_TRIVY_SOURCE = "built package from: "


class Reference(Struct, gc=False):
    type: str = field(default="", name="referenceType")
    locator: str = field(default="", name="referenceLocator")


class Package(Struct, rename="camel", gc=False):
    name: str | None = None
    id: str = field(default="", name="SPDXID")
    version_info: str | None = None
    supplier: str | None = None
    originator: str | None = None
    source_info: str | None = None
    primary_package_purpose: str | None = None
    external_refs: list[Reference] | None = None


class Relationship(Struct, gc=False):
    element: str = field(default="", name="spdxElementId")
    type: str = field(default="", name="relationshipType")
    related: str = field(default="", name="relatedSpdxElement")


class File(Struct, gc=False):
    """Only counted."""


class CreationInfo(Struct):
    created: str | None = None


class Spdx(Struct, rename="camel"):
    spdx_version: str = ""
    name: str | None = None
    creation_info: CreationInfo | None = None
    document_describes: list[str] | None = None
    packages: list[Package] | None = None
    files: list[File] | None = None
    relationships: list[Relationship] | None = None


def read(text: bytes) -> Document:
    return interpret(msgspec.json.decode(text, type=Spdx))


def interpret(spdx: Spdx) -> Document:
    if not spdx.spdx_version.strip().upper().startswith("SPDX-2."):
        raise InputError(f"is {spdx.spdx_version[:20]!r}, and only SPDX-2.x can be read")
    root = _root(spdx)
    if root:
        named = subject(root.name or "", _stated(root.version_info), _purl(root))
    else:
        named = subject(spdx.name or "")
    document = Document("spdx", named, (spdx.creation_info or CreationInfo()).created or "")
    document.skipped[FILES] = len(spdx.files or ())
    for number, package in enumerate(spdx.packages or (), 1):
        _add(document, package, number, is_root=package is root)
    return document


def _root(spdx: Spdx) -> Package | None:
    """Return the package that stands for the asset. A document that describes several has none."""
    described = set(spdx.document_describes or ())
    for link in spdx.relationships or ():
        if link.element == DOCUMENT_ID and link.type in ("DESCRIBES", "DESCRIBE"):  # Old Trivy drops the S.
            described.add(link.related)
        elif link.related == DOCUMENT_ID and link.type == "DESCRIBED_BY":
            described.add(link.element)
    roots = [package for package in spdx.packages or () if package.id in described]
    return roots[0] if len(roots) == 1 else None


def _add(document: Document, entry: Package, number: int, *, is_root: bool) -> None:
    name, version = (entry.name or "").strip(), _stated(entry.version_info)
    purl = _purl(entry)
    package = purls.read(purl, version) if purl else None
    if not is_from_an_ecosystem(package):
        purpose = (entry.primary_package_purpose or "").strip().upper().replace("_", "-")
        # Before SPDX 2.3 gave packages a purpose, Trivy said it in the id.
        if purpose == "OPERATING-SYSTEM" or entry.id.startswith("SPDXRef-OperatingSystem-"):
            document.set_operating_system(operating_system(name, version))
            return
        is_image = package["manager"] in IMAGE_TYPES if package else _LAYER.fullmatch(name)
        if is_root or is_image or purpose == "CONTAINER":
            document.skipped[IMAGES] += 1
            return
        if purpose == "FILE" or (entry.id.startswith("SPDXRef-Application-") and not version):
            document.skipped[FILES if purpose == "FILE" else GROUPS] += 1
            return
    if package is None:
        package = {"name": name, "version": version}
    elif not package["source"] and entry.source_info and entry.source_info.startswith(_TRIVY_SOURCE):
        source, _, source_version = entry.source_info.removeprefix(_TRIVY_SOURCE).partition(" ")
        set_source(package, source, source_version.strip())
    if vendor := _stated(entry.supplier) or _stated(entry.originator):
        package["vendor"] = vendor.removeprefix("Organization:").removeprefix("Person:").strip()
    document.add(package, purl, f"package {number}")


def _purl(entry: Package) -> str:
    for reference in entry.external_refs or ():
        if "purl" in reference.type.lower():  # Some tools write the type's whole URL.
            return reference.locator.strip()
    return ""


def _stated(text: str | None) -> str:
    return "" if text is None or text in _NOT_STATED else text.strip()
