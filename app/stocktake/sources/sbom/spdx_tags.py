"""SPDX in tag-value form."""

import re

from stocktake.errors import InputError
from stocktake.sources.sbom.document import Document
from stocktake.sources.sbom.spdx import CreationInfo, File, Package, Reference, Relationship, Spdx, interpret

_VERSION = re.compile(r"^[ \t]*SPDXVersion[ \t]*:", re.MULTILINE)
# A <text> value runs over lines, which may look like tags. One that is never closed runs to the end.
_PAIR = re.compile(r"^[ \t]*+(\w++)[ \t]*+:[ \t]*+(?:<text>((?s:.*?))(</text>|\Z)|(.*))", re.MULTILINE)
_PACKAGE_FIELDS = {
    "SPDXID": "id",
    "PackageVersion": "version_info",
    "PackageSupplier": "supplier",
    "PackageOriginator": "originator",
    "PackageSourceInfo": "source_info",
    "PrimaryPackagePurpose": "primary_package_purpose",
}


def recognises(head: str) -> bool:
    return bool(_VERSION.search(head))


def read(text: str) -> Document:
    spdx = Spdx()
    spdx.packages, spdx.files, spdx.relationships = [], [], []
    references: list[Reference] = []
    package = None  # The one that the tags are about, until a file or snippet starts.
    for tag, long_value, closed, value in _PAIR.findall(text):
        if long_value:
            if not closed:
                raise InputError(f"the <text> of a {tag[:40]} is never closed; is the file cut short?")
            value = long_value
        if tag in _PACKAGE_FIELDS:
            if package:
                setattr(package, _PACKAGE_FIELDS[tag], value.strip())
        elif tag == "ExternalRef":
            if package and len(words := value.split()) >= 3:
                references.append(Reference(words[1], words[2]))
        elif tag == "PackageName":
            references = []
            spdx.packages.append(package := Package(value, external_refs=references))
        elif tag == "Relationship":
            if "DESCRIBE" in value and len(words := value.split()) >= 3:
                spdx.relationships.append(Relationship(*words[:3]))
        elif tag == "FileName":
            package = None
            spdx.files.append(File())
        elif tag == "SnippetSPDXID":
            package = None
        elif tag == "SPDXVersion":
            if spdx.spdx_version:
                raise InputError("holds more than one SPDX document; give each in a file of its own")
            spdx.spdx_version = value
        elif tag == "DocumentName":
            spdx.name = value
        elif tag == "Created":
            spdx.creation_info = CreationInfo(value)
    return interpret(spdx)
