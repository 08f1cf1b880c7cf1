"""CycloneDX and SPDX. One document is one asset, with an operating system and a package snapshot."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime

from stocktake.errors import InputError
from stocktake.inventory.compose import compose, tidy_item
from stocktake.inventory.kinds import OPERATING_SYSTEM, PACKAGE, Item
from stocktake.inventory.record import Record
from stocktake.sources.conversion import Options, Report, require_storable
from stocktake.sources.sbom.document import FILES, Document, operating_system
from stocktake.times import from_datetime, parse_time

_DISTRO = re.compile(r"([A-Za-z][A-Za-z-]*)-([0-9].*)")


def convert(document: Document, name: str, options: Options, report: Report) -> list[Record]:
    for place, error in document.refused:
        report.drop(f"{name}: {place}", error)
    system = _operating_system(document)
    packages = list(document.packages.values())
    if not (packages or system):
        listed = "only files, and no packages" if document.skipped[FILES] else "no packages"
        raise InputError(f"lists {listed}, so it says nothing about what is installed")
    system_name = f"{system['name']} {system.get('version', '')}".strip() if system else ""
    origin = options.origin("sbom", document.subject, os=system_name)
    earlier = report.claim(origin, name)
    collected_at = _time(document.created) if options.collected_at is None else options.collected_at + earlier
    require_storable(PACKAGE, collected_at)
    records = [
        record
        for kind, items in ((OPERATING_SYSTEM, [system] if system else []), (PACKAGE, packages))
        if items  # An empty snapshot would say that the asset has nothing.
        for record in compose(
            kind, items, origin=origin, collected_at=collected_at, collector=document.format, source=name
        )
    ]
    report.converted.update({"SBOM": 1, "package": len(packages)})
    report.skipped += document.skipped
    if not packages:
        report.warn(f"{name}: lists no packages, so only its operating system is recorded")
    return records


def _operating_system(document: Document) -> Item | None:
    found = document.operating_system
    if found is None and (distro := _DISTRO.fullmatch(document.distro)):
        found = operating_system(distro[1], distro[2])
    return tidy_item(OPERATING_SYSTEM, found) if found else None


def _time(created: str) -> int:
    if not (created := created.strip()):
        return time.time_ns()
    with suppress(ValueError):
        return parse_time(created)
    try:
        moment = datetime.fromisoformat(created)
    except ValueError:
        raise InputError(
            f"its time, {created[:40]!r}, is not ISO 8601; give one with --collected-at"
        ) from None
    return from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
