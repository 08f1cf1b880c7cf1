"""What converting an SBOM costs, against the standard library merely parsing it, up to 100 MB."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from stocktake.inventory import json_form
from stocktake.sources.conversion import Options, Report
from stocktake.sources.convert import convert

MAX_RATIO = 5
MAX_GROWTH = 1.5  # Of the cost per byte, over a tenfold size.
MEGABYTES = (10, 100)


def package(number):
    """A package with about as much around it as Syft writes. Half are Debian's, each with its own source."""
    name, version = f"package-{number}", f"{number % 9}.{number % 31}.{number % 7}-1"
    debian = f"pkg:deb/debian/{name}@{version}?arch=amd64&distro=debian-12&upstream=source-{number}"
    purl = debian if number % 2 else f"pkg:npm/%40scope/{name}@{version}"
    cpe = f"cpe:2.3:a:{name}:{name}:{version}:*:*:*:*:*:*:*"
    properties = {
        "syft:package:foundBy": "a-cataloger",
        "syft:package:type": "deb" if number % 2 else "npm",
        "syft:cpe23": cpe,
        "syft:location:0:layerID": f"sha256:{number:064x}",
        "syft:location:0:path": f"/usr/share/doc/{name}/copyright",
        "syft:metadata:installedSize": str(number),
    }
    return name, version, purl, cpe, properties


def cyclonedx(packages):
    components = [
        {
            "bom-ref": purl,
            "type": "library",
            "publisher": "Example",
            "name": name,
            "version": version,
            "licenses": [{"license": {"id": "MIT"}}],
            "cpe": cpe,
            "purl": purl,
            "properties": [{"name": key, "value": value} for key, value in properties.items()],
        }
        for name, version, purl, cpe, properties in packages
    ]
    return json.dumps({"bomFormat": "CycloneDX", "specVersion": "1.6", "components": components})


def cyclonedx_xml(packages):
    components = "".join(
        f'<component bom-ref="{name}" type="library"><publisher>Example</publisher><name>{name}</name>'
        f"<version>{version}</version><licenses><license><id>MIT</id></license></licenses><cpe>{cpe}</cpe>"
        f"<purl>{escape(purl)}</purl><properties>"
        + "".join(f'<property name="{key}">{value}</property>' for key, value in properties.items())
        + "</properties></component>\n"
        for name, version, purl, cpe, properties in packages
    )
    return f'<bom xmlns="http://cyclonedx.org/schema/bom/1.6"><components>{components}</components></bom>'


def spdx(packages):
    entries = [
        {
            "name": name,
            "SPDXID": f"SPDXRef-{name}",
            "versionInfo": version,
            "supplier": "Organization: Example",
            "downloadLocation": "NOASSERTION",
            "filesAnalyzed": False,
            "sourceInfo": f"acquired package info from {properties['syft:location:0:path']}",
            "licenseConcluded": "NOASSERTION",
            "licenseDeclared": "MIT",
            "copyrightText": "NOASSERTION",
            "externalRefs": [
                {"referenceCategory": "SECURITY", "referenceType": "cpe23Type", "referenceLocator": cpe},
                {"referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": purl},
            ],
        }
        for name, version, purl, cpe, properties in packages
    ]
    links = [
        {
            "spdxElementId": "SPDXRef-image",
            "relatedSpdxElement": entry["SPDXID"],
            "relationshipType": "CONTAINS",
        }
        for entry in entries
    ]
    return json.dumps({"spdxVersion": "SPDX-2.3", "packages": entries, "relationships": links})


def spdx_tags(packages):
    return "SPDXVersion: SPDX-2.3\n" + "".join(
        f"\nPackageName: {name}\nSPDXID: SPDXRef-{name}\nPackageVersion: {version}\n"
        "PackageSupplier: Organization: Example\nPackageDownloadLocation: NOASSERTION\nFilesAnalyzed: false\n"
        f"PackageSourceInfo: acquired package info from {properties['syft:location:0:path']}\n"
        "PackageLicenseConcluded: NOASSERTION\nPackageLicenseDeclared: MIT\n"
        "PackageCopyrightText: NOASSERTION\n"
        f"ExternalRef: SECURITY cpe23Type {cpe}\nExternalRef: PACKAGE-MANAGER purl {purl}\n"
        f"Relationship: SPDXRef-image CONTAINS SPDXRef-{name}\n"
        for name, version, purl, cpe, properties in packages
    )


def parse_json(path):
    return json.loads(path.read_bytes())


def split_tags(path):
    """The standard library has no parser for tag-value, so this is the least that one would do."""
    return [line.split(":", 1) for line in path.read_text().splitlines()]


FORMATS = {cyclonedx: parse_json, cyclonedx_xml: ElementTree.parse, spdx: parse_json, spdx_tags: split_tags}


def convert_whole(path, count):
    report = Report(sys.exit)
    for record in convert([str(path)], Options(path.parent, agent="bench"), report):
        json_form.encode(record)
    if report.converted["package"] != count:
        sys.exit(f"converted {report.converted['package']} of {count} packages")


def cpu_seconds(runs, work, *arguments):
    spent = []
    for _ in range(runs):
        start = time.process_time()
        work(*arguments)
        spent.append(time.process_time() - start)
    return min(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiply the sizes by this.")
    scale = parser.parse_args().scale
    missed = []
    print(f"{'format':14} {'MB':>6} {'packages':>9} {'parse s':>8} {'convert s':>10} {'ratio':>6}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sbom")
        for write, parse in FORMATS.items():
            per_package = len(write(map(package, range(50_000, 50_100)))) / 100
            per_byte = []
            for megabytes, runs in zip(MEGABYTES, (3, 1), strict=True):
                count = max(1, int(megabytes * 1e6 * scale / per_package))
                size = path.write_text(write(map(package, range(count))))
                floor, ours = cpu_seconds(runs, parse, path), cpu_seconds(runs, convert_whole, path, count)
                name, ratio = write.__name__, ours / floor
                print(f"{name:14} {size / 1e6:6.1f} {count:9,} {floor:8.3f} {ours:10.3f} {ratio:6.1f}")
                per_byte.append(ours / size)
                if ratio > MAX_RATIO:
                    missed.append(f"{name} at {size / 1e6:.1f} MB costs over {MAX_RATIO} times its parsing")
            if per_byte[1] > MAX_GROWTH * per_byte[0]:
                missed.append(f"{name} costs {per_byte[1] / per_byte[0]:.1f} times more per byte when large")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
