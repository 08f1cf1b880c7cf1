import gzip
import json
import subprocess
import sys
import time

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from hypothesis import given, settings
from hypothesis import strategies as st
from packageurl import PackageURL

from stocktake.inventory import purls
from stocktake.inventory.cyclonedx import host_document
from stocktake.inventory.record import AGENT_ID
from stocktake.sources import convert
from stocktake.sources.conversion import agent_id
from stocktake.sources.sbom import cyclonedx
from stocktake.times import DAY, SECOND, format_time
from tests.sources.converting import run

SCANNED = time.time_ns() // SECOND * SECOND - DAY
WHEN = format_time(SCANNED)
LIBSSL = "pkg:deb/debian/libssl3@3.0.11-1~deb12u2%2Bb1?arch=amd64&upstream=openssl%403.0.11-1~deb12u2"
PACKAGES = [
    {
        "name": "libssl3",
        "version": "3.0.11-1~deb12u2+b1",
        "architecture": "amd64",
        "manager": "dpkg",
        "source": "openssl (3.0.11-1~deb12u2)",
        "vendor": "Société",
    },
    {"name": "café", "version": "2"},
]


def bom(*components, subject="shop:1.2", timestamp=WHEN):
    metadata = {"timestamp": timestamp, "component": {"type": "container", "name": subject}}
    document = {
        "components": components,
        "metadata": metadata,
        "specVersion": "1.7",
        "bomFormat": "CycloneDX",
    }
    return json.dumps(document, indent=1, ensure_ascii=False)


def library(purl=None, name="x", **fields):
    return {"type": "library", "name": name, "purl": purl, **fields}


FORMS = {
    "cyclonedx": bom(
        {"type": "operating-system", "name": "debian", "version": "12"},
        {"type": "file", "name": "/bin/sh", "components": [library(name="café", version="2")]},
        library(LIBSSL, publisher="Société"),
    ),
    "cyclonedx-xml": f"""<?xml version="1.0" encoding="UTF-8"?>
<bom xmlns="http://cyclonedx.org/schema/bom/1.2">
  <metadata><timestamp>{WHEN}</timestamp>
    <tools><components><component type="application"><name>scanner</name></component></components></tools>
    <component type="container"><name>shop</name><version>1.2</version></component></metadata>
  <components>
    <component type="operating-system"><name>debian</name><version>12</version></component>
    <component type="file"><name>/bin/sh</name><components>
      <component type="library"><name>café</name><version>2</version></component></components></component>
    <component type="library"><supplier><name>Société</name></supplier><name>libssl3</name>
      <purl> {LIBSSL.replace("&", "&amp;")} </purl></component>
  </components>
</bom>""",
    "spdx": json.dumps(
        {
            "spdxVersion": "SPDX-2.3",
            "name": "a report",
            "creationInfo": {"created": WHEN},
            "documentDescribes": ["SPDXRef-image"],
            "packages": [
                {"SPDXID": "SPDXRef-image", "name": "shop", "versionInfo": "1.2"},
                {"name": "debian", "versionInfo": "12", "primaryPackagePurpose": "Operating_System "},
                {
                    "name": "libssl3",
                    "supplier": "Organization: Société",
                    "externalRefs": [{"referenceType": "PURL ", "referenceLocator": LIBSSL}],
                },
                {"name": "café", "versionInfo": "2", "supplier": "NOASSERTION"},
            ],
            "files": [{"fileName": "/bin/sh"}],
        },
        indent=1,
    ),
    "spdx-tags": f"""# Written for a test
SPDXVersion: SPDX-2.2
SPDXID: SPDXRef-DOCUMENT
DocumentName: a report
Created: {WHEN}

PackageName: shop
SPDXID: SPDXRef-image
PackageVersion: 1.2
FileName: /bin/sh
SPDXID: SPDXRef-file

PackageName: debian
SPDXID: SPDXRef-OperatingSystem-1
PackageVersion: 12

PackageName: libssl3
PackageSupplier: Organization: Société
PackageComment: <text>Not a package:
PackageName: quoted
</text>
ExternalRef: PACKAGE-MANAGER purl {LIBSSL}

PackageName: café
PackageVersion: 2
Relationship: SPDXRef-DOCUMENT DESCRIBES SPDXRef-image
""",
}
SAVED = {
    "plain": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "spaced": lambda text: ("\n \n" + text.replace("\n", " \n")).encode(),
}


@pytest.fixture
def converted(tmp_path):
    def convert_text(text, *options):
        path = tmp_path / "input"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return run(path, *options)

    return convert_text


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_however_saved_gives_the_same_asset(converted, form, saved):
    result = converted(SAVED[saved](FORMS[form]))

    assert result.exit_code == 0
    assert result.items() == PACKAGES
    assert result.items("operating_system") == [{"name": "debian", "version": "12", "platform": "debian"}]
    assert {(record["mode"], record["collected_at"]) for record in result.records} == {("snapshot", WHEN)}
    assert result.records[0]["origin"]["host"]["hostname"] == "shop:1.2"
    assert "1 SBOM, 2 packages" in result.messages
    assert "Skipped 1: files" in result.messages


def test_standard_input_is_read():
    command = [sys.executable, "-m", "stocktake", "convert", "-"]
    done = subprocess.run(command, input=SAVED["gzip"](FORMS["spdx"]), capture_output=True, check=True)

    assert json.loads(done.stdout.splitlines()[-1])["items"] == PACKAGES


def test_converting_twice_gives_the_same_records(converted):
    assert converted(FORMS["spdx"]).records == converted(FORMS["spdx"]).records != []


def test_an_attestation_is_unwrapped(converted):
    assert converted(f'{{"subject": [], "predicate": {FORMS["spdx"]}}}').items() == PACKAGES


@pytest.mark.parametrize(
    ("purl", "stated", "expected"),
    [
        ("pkg:rpm/el/ssl@3-1?epoch=1&upstream=open-ssl-3-1.src.rpm", "1:3-1", "rpm ssl 1:3-1 open-ssl"),
        ("pkg:rpm/el/ssl@1%3A3-1?epoch=1", "", "rpm ssl 1:3-1"),
        ("pkg:rpm/el/ssl@3-1?epoch=0", "0:3-1", "rpm ssl 3-1"),
        ("pkg:rpm/el/ssl@0:3-1", "", "rpm ssl 3-1"),
        ("pkg:deb/debian/libstdc%2B%2B6@12+b1?upstream=gcc", "2:12+b1", "dpkg libstdc++6 2:12+b1 gcc"),
        ("pkg:deb/debian/tar@1?upstream=tar", "", "dpkg tar 1"),
        ("pkg:alpine/libssl3@3-r0?upstream=openssl", "3", "apk libssl3 3-r0 openssl"),
        ("pkg:npm/%40types/node@20.1.0", "", "npm @types/node 20.1.0"),
        ("pkg:npm/@types/node", "20.1.0", "npm @types/node 20.1.0"),
        ("pkg:maven/org.example/core@2?type=jar", "", "maven org.example:core 2 core"),
        ("pkg:golang/example.org/x/net@v0.1.0#http2", "", "golang example.org/x/net v0.1.0"),
    ],
)
def test_a_purl_is_spelled_as_collect_spells_it(converted, purl, stated, expected):
    [item] = converted(bom(library(purl, version=stated))).items()

    assert " ".join(item[key] for key in ("manager", "name", "version", "source") if key in item) == expected


def test_trivy_source_properties_give_the_source_version(converted):
    source = {"SrcName": "util-linux", "SrcVersion": "2.38", "SrcRelease": "5"}
    properties = [{"name": f"aquasecurity:trivy:{key}", "value": value} for key, value in source.items()]
    result = converted(bom(library("pkg:deb/debian/bsdutils@2.38-5?epoch=1", properties=properties)))

    assert result.items()[0]["source"] == "util-linux (2.38-5)"


@pytest.mark.parametrize(
    ("purl", "names"), [("pkg:npm/express@4", ["qs", "express"]), ("pkg:oci/express", ["qs"])]
)
def test_the_subject_counts_if_it_is_a_package_itself(converted, purl, names):
    document = json.loads(bom(library("pkg:npm/qs@6")))
    document["metadata"]["component"] = {"type": "application", "name": "express", "purl": purl}

    assert [item["name"] for item in converted(json.dumps(document)).items()] == names


def test_two_versions_stay_and_repeats_collapse(converted):
    result = converted(bom(*(library(f"pkg:npm/a@{version}") for version in (1, 2, 1))))

    assert [item["version"] for item in result.items()] == ["1", "2"]


def test_a_document_without_packages_never_becomes_an_empty_snapshot(converted):
    result = converted(bom({"type": "operating-system", "name": "alpine"}))

    assert [record["kind"] for record in result.records] == ["operating_system"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (bom({"type": "file", "name": "sh", "purl": "pkg:generic/sh"}), "only files"),
        (bom(library(), subject="."), "--agent"),
        (bom(library(), subject="/src"), "--agent"),
        (bom(library(), timestamp="1970-01-01T00:00:00Z"), "--collected-at"),
        (bom(library(), timestamp="2200-01-01T00:00:00Z"), "future"),
        (bom(library(), timestamp="01/02/2027"), "not ISO 8601"),
        (bom(library(version=[])), "components[0].version"),
        (FORMS["cyclonedx"][:-40], "not complete JSON"),
        ('{\n"bomFormat": nope}', "line 2"),
        ('{"a":' + "[" * 100_000, "nested too deeply"),
        (FORMS["cyclonedx-xml"][:-40], "not well-formed"),
        (FORMS["cyclonedx-xml"].replace("<bom", '<!DOCTYPE bom [<!ENTITY a "b">]><bom'), "DOCTYPE"),
        (FORMS["spdx-tags"].replace("</text>", ""), "never closed"),
        (FORMS["spdx-tags"] * 2, "more than one"),
        (FORMS["spdx-tags"].encode("cp1252"), "save it as UTF-8"),
        (FORMS["cyclonedx-xml"].encode("cp1252"), "line 9 is not UTF-8"),
        (" \n", "is empty"),
        ('{"name": "something else"}', "is not CycloneDX"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_file_that_cannot_be_used_fails_with_its_cause(converted, text, cause):
    result = converted(text)

    assert (result.exit_code, result.records) == (1, [])
    assert cause in result.messages


def test_a_document_over_the_limit_is_refused(converted, monkeypatch):
    monkeypatch.setattr(convert, "MAX_DOCUMENT_CHARACTERS", 1 << 20)

    assert "over the limit of 1 MiB" in converted(bom(library(name="x" * (1 << 20)))).messages


def test_a_package_that_cannot_be_kept_fails_the_run_but_not_the_rest(converted):
    result = converted(bom(library(name="x" * 300), library(name="kept")))

    assert (result.exit_code, result.items()) == (1, [{"name": "kept"}])
    assert "component 1: name: is longer than 256 bytes" in result.messages


def test_a_bad_file_in_a_folder_fails_the_run_but_not_the_rest(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a").write_text(bom(library(), subject="a"))
    (tmp_path / "b").write_text(bom(library(), subject="b"))
    (tmp_path / "a.txt").write_text("notes")
    (tmp_path / ".DS_Store").write_text("")

    result = run(tmp_path, tmp_path / "absent")

    assert (result.exit_code, result.agents) == (1, {"sbom-a", "sbom-b"})
    assert "Not converted: 2" in result.messages


def test_redated_scans_of_one_asset_replace_each_other_in_file_order(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(bom(library(name=name), subject=".", timestamp="1970-01-01T00:00:00Z"))

    result = run(tmp_path, "--agent", "shop", "--tenant", "acme", "--collected-at", WHEN)

    assert [record["collected_at"] for record in result.records] == [WHEN, format_time(SCANNED + 1)]
    assert (result.agents, result.records[0]["origin"]["tenant_id"]) == ({"shop"}, "acme")


def test_subjects_that_look_alike_get_ids_of_their_own():
    subjects = ["a:1", "a/1", "a-1", "A-1", "é", "è", "x" * 99, "x" * 100]
    ids = {agent_id(prefix, subject) for prefix in ("sbom", "osquery") for subject in subjects}

    assert len(ids) == 2 * len(subjects)
    assert all(map(AGENT_ID.fullmatch, ids))


def test_an_exported_host_is_valid_and_converts_back(converted):
    system = {"name": "Debian GNU/Linux", "version": "12", "platform": "debian", "codename": "bookworm"}
    packages = [
        *PACKAGES,
        {"name": "ssl", "version": "1:3-1", "manager": "rpm", "size_bytes": 7, "installed_at": WHEN},
        {"name": "PyYAML", "version": "6.0", "manager": "pypi"},
        {"name": "@types/node", "manager": "npm"},
        {"name": "7-Zip 23 (x64)", "version": "23.01", "manager": "Windows programs"},
    ]
    document = host_document("acme", "web-1", "web-1.example", SCANNED, system, packages)

    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(json.dumps(document)) is None
    written = [component["purl"] for component in document["components"][1:]]
    assert written == [PackageURL.from_string(purl).to_string() for purl in written]
    assert written[2:4] == ["pkg:rpm/debian/ssl@3-1?distro=debian-12&epoch=1", "pkg:pypi/pyyaml@6.0"]
    result = converted(json.dumps(document))
    assert (result.items(), result.items("operating_system")) == (packages, [system])


AWKWARD = st.text("a0 :/@%?#&=+(é)", min_size=1, max_size=8)
MANAGERS = st.sampled_from([*sorted(purls.SYSTEM_MANAGERS), "apt", "maven", "npm", "pypi", "docker", "A B"])


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.fixed_dictionaries(
        {"name": AWKWARD},
        optional={
            "manager": MANAGERS,
            **dict.fromkeys(("version", "architecture", "source", "vendor"), AWKWARD),
        },
    )
)
def test_any_package_survives_export_and_conversion(package):
    document = host_document("acme", "web-1", "", SCANNED, None, [package])

    assert list(cyclonedx.read(json.dumps(document).encode()).packages.values()) == [package]
