"""What an SBOM says, whichever format it came in."""

import re
from collections import Counter
from dataclasses import dataclass, field

from stocktake.errors import RefusedError
from stocktake.inventory import purls
from stocktake.inventory.compose import tidy_item
from stocktake.inventory.kinds import PACKAGE, Item

FILES = "files, which are not packages"
IMAGES = "images, layers and the subject itself, which are not packages"
GROUPS = "headings that a scanner puts over packages"
IMAGE_TYPES = frozenset({"oci", "docker"})
# Purl types that scanners also give to files, images and whole products.
_VAGUE_TYPES = IMAGE_TYPES | {"generic", "swid", "github"}

_DIGEST = re.compile(r"sha256[:-]")
# What scanners write when they were pointed at a folder, or told no name. Many assets would share it.
_NO_SUBJECT = re.compile(
    r"[\W_]*|unknown|unnamed|noassertion|none|main|root|sbom|bom|scalibr-generated spdx|[a-z]:[\\/]*"
    r"|\.*[\\/](?:app|build|code|data|host|mnt|project|repo|rootfs|scan|source|src|tmp|work|workspace)[\\/]?",
    re.IGNORECASE,
)


@dataclass
class Document:
    format: str
    subject: str = ""
    created: str = ""
    operating_system: Item | None = None
    distro: str = ""  # From a purl, for a document that lists no operating system.
    packages: dict[tuple[str | None, ...], Item] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    refused: list[tuple[str, RefusedError]] = field(default_factory=list)

    def add(self, found: Item, purl: str, place: str) -> None:
        """Count a package, whose `place` in the file is named if it cannot be kept."""
        try:
            item = tidy_item(PACKAGE, found)
        except RefusedError as error:
            self.refused.append((place[:80], error))
            return
        get = item.get
        key = (item["name"], get("version"), get("architecture"), get("manager"))
        if (first := self.packages.setdefault(key, item)) is not item:
            self.packages[key] = item | first
            self.skipped["repeats of a package that is already counted"] += 1
        if not self.distro and "distro=" in purl:
            self.distro = purls.qualifiers(purl).distro

    def set_operating_system(self, found: Item) -> None:
        if not found["name"]:
            self.skipped["operating systems without a name"] += 1
        elif self.operating_system is None:
            self.operating_system = found
        elif (found["name"], found["version"]) != tuple(map(self.operating_system.get, ("name", "version"))):
            self.skipped["operating systems after a document's first"] += 1


def is_from_an_ecosystem(package: Item | None) -> bool:
    """Whether a purl proves that an entry is a package, whatever else the document calls it."""
    return package is not None and package["manager"] not in _VAGUE_TYPES


def operating_system(name: str, version: str) -> Item:
    """Scanners name a system by its os-release ID, which is our platform."""
    return {"name": name, "version": version, "platform": "" if " " in name else name.lower()}


def set_source(package: Item, name: str, version: str) -> None:
    """Fill in the source package from what a scanner wrote outside the purl."""
    if package["manager"] == "dpkg":
        name = purls.debian_source(package["name"], package["version"], name, version)
    package["source"] = name


def subject(name: str, version: str = "", purl: str = "") -> str:
    """Return a name with its tag, or nothing if it could be any asset's."""
    name, version = name.strip(), version.strip()
    if _NO_SUBJECT.fullmatch(name):
        return ""
    if ":" not in name.rpartition("/")[2] and (not version or _DIGEST.match(version)):
        version = purls.qualifiers(purl).tag or version
    is_digest = _DIGEST.match(version)
    # A digest changes with every build, so beside a tag it would make each build a new asset.
    if not version or name.endswith(f":{version}") or (is_digest and ":" in name.rpartition("/")[2]):
        return name
    return f"{name}{'@' if is_digest else ':'}{version}"
