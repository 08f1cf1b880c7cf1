import time

import msgspec

from stocktake.inventory.kinds import KINDS
from stocktake.registry.contract import SCHEMA_VERSION, Envelope, bundle_id_of, create_event, hash_bundle
from stocktake.registry.host_node import HostNode, Scan, shared_item, timestamp, write_node
from stocktake.times import DAY, format_time
from tests.sources.converting import run

MONDAY = time.time_ns() - 7 * DAY
TUESDAY, WEDNESDAY = MONDAY + DAY, MONDAY + 2 * DAY
KERNEL = Scan(MONDAY, [shared_item("kernel", {"name": "Linux"})])


def host(seen, version="1", *, agent="web-1", site="north", complete=True, **scans):
    scans["package"] = Scan(seen, [shared_item("package", {"name": "curl", "version": version})], complete)
    return HostNode("acme", site, agent, seen, seen, scans)


def bundle(path, *nodes):
    events, heads = [], {}
    for node in nodes:
        event = create_event(
            write_node(node),
            tenant_id="acme",
            asset_id=node.asset_id,
            asset_type="host",
            event_type="asset.updated",
            occurred_at=timestamp(node.last_seen),
            previous_event_hash=heads.get(node.asset_id),
        )
        heads[node.asset_id] = event.event_hash
        events.append(event)
    draft = Envelope(
        "", "", len(events), events, timestamp(WEDNESDAY), None, "north", SCHEMA_VERSION, None, "acme"
    )
    digest = hash_bundle(msgspec.json.encode(draft))
    sealed = msgspec.structs.replace(draft, bundle_hash=digest, bundle_id=bundle_id_of(digest))
    path.write_bytes(msgspec.json.encode(sealed))
    return path


def scans(result):
    return [(record["kind"], record["mode"], record["collected_at"]) for record in result.records]


def test_each_scan_becomes_one_record_of_its_own_time(tmp_path):
    states = host(MONDAY, kernel=KERNEL), host(TUESDAY, "2", kernel=KERNEL, complete=False)

    result = run(bundle(tmp_path / "b", *states))

    assert result.exit_code == 0
    assert scans(result) == [
        ("kernel", "snapshot", format_time(MONDAY)),
        ("package", "snapshot", format_time(MONDAY)),
        ("package", "delta", format_time(TUESDAY)),
    ]
    assert [item["version"] for item in result.items()] == ["1", "2"]
    assert {record["collection"]["collector"] for record in result.records} == {"stocktake.bundle"}
    assert result.records[0]["origin"]["tenant_id"] == "acme"
    assert result.records[0]["origin"]["host"] == {"hostname": "web-1"}


def test_a_tombstone_retires_the_same_asset(tmp_path):
    tombstone = HostNode("acme", "north", "web-1", MONDAY, TUESDAY, {}, tombstone=True)

    result = run(bundle(tmp_path / "1", host(MONDAY)), bundle(tmp_path / "2", tombstone))

    assert scans(result)[1:] == [(kind, "snapshot", format_time(TUESDAY)) for kind in KINDS]
    assert result.records[-1]["collection"]["collector"] == "stocktake.retire"
    assert len(result.agents) == 1


def test_hosts_of_one_name_at_two_sites_stay_apart(tmp_path):
    path = bundle(tmp_path / "b", host(MONDAY), host(TUESDAY, site="south"))

    assert len(run(path).agents) == 2
    assert "2 hosts, which one --agent cannot name" in run(path, "--agent", "one").messages


def test_a_changed_bundle_gives_nothing(tmp_path):
    path = bundle(tmp_path / "b", host(MONDAY), host(TUESDAY, "7.88"))
    path.write_bytes(path.read_bytes().replace(b'"7.88"', b'"8.88"'))

    result = run(path)

    assert (result.exit_code, result.records) == (1, [])
    assert "bundle_hash" in result.messages


def test_an_expired_scan_is_a_loss_only_if_it_is_the_latest(tmp_path):
    old = host(MONDAY - 400 * DAY)

    replaced, latest = run(bundle(tmp_path / "1", old, host(MONDAY))), run(bundle(tmp_path / "2", old))

    assert (replaced.exit_code, len(replaced.records)) == (0, 1)
    assert (latest.exit_code, latest.records) == (1, [])
    assert "--collected-at" in latest.messages


def test_redating_keeps_the_last_state_of_each_bundle_in_order(tmp_path):
    bundle(tmp_path / "1", host(MONDAY), host(TUESDAY, "2"))
    bundle(tmp_path / "2", host(WEDNESDAY, "3"))

    result = run(tmp_path, "--collected-at", format_time(MONDAY))

    assert [item["version"] for item in result.items()] == ["2", "3"]
    assert [at for _, _, at in scans(result)] == [format_time(MONDAY), format_time(MONDAY + 1)]
