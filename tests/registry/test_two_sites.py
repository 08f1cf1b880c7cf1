"""A host's inventory crosses an air gap. The far site has only a Postgres database."""

import re

from tests.registry.making import run_sql
from tests.support.records import package, publish, record, settle

STATUS = """Package: curl
Status: install ok installed
Architecture: amd64
Maintainer: A Person <person@example.org>
Version: {}
"""


def test_inventory_crosses_to_another_site_and_follows_an_upgrade(workers, tenant, database, tmp_path):
    root, far = tmp_path / "root", {"STOCKTAKE_POSTGRES": database}
    (root / "var/lib/dpkg").mkdir(parents=True)
    (root / "etc").mkdir()
    (root / "etc/os-release").write_text('NAME="Debian GNU/Linux"\nID=debian\nVERSION_ID="12"\n')
    carried = []

    def scan(version):
        (root / "var/lib/dpkg/status").write_text(STATUS.format(version))
        records = workers.run("collect", "--root", root, "--agent", "web-1", "--tenant", tenant).stdout
        workers.run("send", "-", input=records)

    def carry(name):
        workers.run("status", "--wait")
        workers.run("registry", "record", "--tenant", tenant)
        after = ["--after", carried[-1]] if carried else []
        last_hash = workers.run(
            "bundle", "export", "--tenant", tenant, "--output", tmp_path / name, *after
        ).stdout
        if not (files := sorted((tmp_path / name).glob("*"))):
            return 0
        carried.extend(files)
        results = workers.json("bundle", "apply", *files, "--expect", last_hash, "--tenant", tenant, env=far)
        return sum(result["appended"] + result["skipped"] for result in results)

    scan("7.88.1-10")
    assert carry("first") == 1
    scan("7.88.1-10")
    assert carry("unchanged") == 0
    scan("7.88.1-10+deb12u5")
    assert carry("upgraded") == 1
    workers.run("retire", "web-1", "--tenant", tenant)
    assert carry("retired") == 1

    *scans, tombstone = workers.json("registry", "show", "web-1", env=far)
    packages = [each["payload"]["attributes"]["asset_attributes"]["package"]["items"] for each in scans]
    assert [item["version"] for [item] in packages] == ["7.88.1-10", "7.88.1-10+deb12u5"]
    assert tombstone["tombstone"]
    assert not any(b"erson" in file.read_bytes() for file in carried)
    heads = tmp_path / "heads.json"
    heads.write_text(workers.run("registry", "show", "--tenant", tenant, "--format", "json").stdout)
    assert workers.json("registry", "audit", "--heads", heads, env=far) == []


def test_a_host_converted_from_a_bundle_is_never_recorded(workers, tenant):
    for agent, collector in (("ours", "dpkg"), ("theirs", "stocktake.bundle")):
        record = workers.run("collect", "--kind", "kernel", "--agent", agent, "--tenant", tenant).stdout
        workers.run("send", "-", input=re.sub(r'"collector":"[^"]*"', f'"collector":"{collector}"', record))
    workers.run("status", "--wait")

    workers.run("registry", "record", "--tenant", tenant)

    assert [row["external_id"] for row in workers.json("registry", "show", "--tenant", tenant)] == ["ours"]


def test_a_restored_registry_is_not_extended_until_its_exports_are_back(workers, tenant, database, tmp_path):
    def run(*arguments, **options):
        return workers.run(*arguments, env={"STOCKTAKE_POSTGRES": database}, **options)

    def upgrade(version):
        publish(workers, [record(tenant, "web-1", [package("curl", version)])])
        settle(workers)
        return run("registry", "record", "--tenant", tenant, check=False)

    def restore():
        run_sql(database, "ALTER TABLE asset_registry_events DISABLE TRIGGER append_only")
        run_sql(database, "DELETE FROM asset_registry_events WHERE position > 1")

    assert upgrade("1").returncode == upgrade("2").returncode == 0
    run("bundle", "export", "--tenant", tenant, "--output", tmp_path)
    restore()
    refused = upgrade("3")
    assert refused.returncode == 1 and "bundle apply" in refused.stderr
    assert len(run_sql(database, "SELECT FROM asset_registry_events")) == 1

    run("bundle", "apply", tmp_path)
    assert "1 updated" in upgrade("3").stderr
    restore()
    assert "1 updated" in run("registry", "record", "--tenant", tenant, "--accept-loss").stderr
    assert "1 updated" in upgrade("4").stderr
