from dataclasses import replace

from stocktake.registry.bridge import next_event
from stocktake.registry.host_node import HostNode, Scan, read_node, shared_item
from stocktake.times import DAY, parse_time
from tests.registry.making import event

NOW = parse_time("2027-01-02T10:00:00Z")
CURL = {"name": "curl", "version": "7.88.1+deb12", "manager": "dpkg"}


def host(at=NOW, package=CURL, **scans):
    return HostNode(
        "acme", "site-1", "web-1", at, at, {"package": Scan(at, [shared_item("package", package)]), **scans}
    )


FIRST = next_event(host(), None, NOW)


def test_a_node_reads_back_as_it_was_written():
    assert read_node(FIRST) == host()


def test_only_the_listed_fields_leave():
    service = {"name": "cron", "start_mode": "auto", "path": "/home/secret/cron", "display_name": "secret"}
    services = Scan(NOW, [shared_item("service", service)])
    private = host(package=CURL | {"vendor": "secret@example.org"}, service=services)
    payload = bytes(next_event(private, None, NOW).payload)
    assert b"secret" not in payload and b'{"name":"cron","start_mode":"auto"}' in payload


def test_an_unchanged_host_is_recorded_again_only_if_it_still_reports_after_25_days():
    assert next_event(host(NOW + DAY, CURL | {"vendor": "x"}), FIRST, NOW + 25 * DAY) is None
    assert next_event(host(), FIRST, NOW + 26 * DAY) is None
    refreshed = read_node(next_event(host(NOW + 26 * DAY), FIRST, NOW + 26 * DAY))
    assert (refreshed.first_seen, refreshed.last_seen) == (NOW, NOW + 26 * DAY)


def test_a_change_follows_its_head_even_if_the_clock_went_back():
    second = next_event(host(NOW + 1, CURL | {"version": "8"}), FIRST, NOW - DAY)
    assert second.previous_event_hash == FIRST.event_hash and second.occurred_at > FIRST.occurred_at


def test_inventory_older_than_the_head_is_not_recorded():
    assert next_event(host(NOW - DAY, CURL | {"version": "6"}), FIRST, NOW) is None


def test_a_retired_host_gets_one_tombstone_and_can_come_back():
    retired = replace(host(NOW + 1), scans={}, tombstone=True)
    tombstone = next_event(retired, FIRST, NOW)

    assert tombstone.tombstone and next_event(retired, None, NOW) is None
    assert next_event(replace(retired, last_seen=NOW + 2), tombstone, NOW + 99 * DAY) is None
    assert not next_event(host(NOW + 3), tombstone, NOW).tombstone


def test_two_sites_never_share_a_chain():
    assert host().asset_id != replace(host(), site_id="site-2").asset_id


def test_whatever_another_site_appended_the_host_is_still_recorded():
    unreadable = {"attributes": {"source": "stocktake"}}
    for head in (event("acme", "a", **unreadable), event("acme", "a", second=251_600_000_000)):
        assert parse_time(next_event(host(), head, NOW).occurred_at) == NOW
