"""What questions cost on 10,000 hosts with a month and a year of history, beside the plain FINAL query."""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
from msgspec import structs

from bench import questions, timing, year
from bench.fleet import ADVISORY, Fleet, Scan, encode_items, value_of
from stocktake.inventory.fold import Folder
from stocktake.inventory.question import Question
from stocktake.inventory.record import Encoding
from stocktake.inventory.versions import Range
from stocktake.settings import default_home
from stocktake.stores.clickhouse import schema, writes
from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.history import changes
from stocktake.stores.clickhouse.reads import Inventory
from stocktake.stores.clickhouse.search import find
from stocktake.stores.clickhouse.trust import assess
from stocktake.streams.sink import Message
from stocktake.times import DAY, month_of_day
from stocktake.tuning import collect_less_often
from tests.support.stack import Stack

HOSTS, DAYS, HOSTS_PER_WRITE = 10_000, 30, 100
UNMERGED_SHARE = 0.2
MAX_EXPORT_GROWTH = 1.5  # Of memory, from a tenth of the lines to the end.
QUESTION = Question(ADVISORY, Range.parse(questions.RANGE))
# It leaves the range to the client, and is not charged for that.
FINAL = f"""SELECT tenant_id, agent_id, name, version FROM (
    SELECT tenant_id, agent_id, max(scanned_at) AS line FROM asset_inventory_scans${{g}}
    WHERE kind = 'package' GROUP BY tenant_id, agent_id
) AS scans JOIN (
    SELECT tenant_id, agent_id, name, version, last_seen FROM asset_inventory${{g}} FINAL
    WHERE kind = 'package' AND (name = '{ADVISORY}' OR source = '{ADVISORY}')
) AS items USING (tenant_id, agent_id) WHERE last_seen >= line"""


class Month(Fleet):
    """A fleet that can be cut into groups, and that encodes a host's packages only when they change."""

    def group(self, first):
        part = copy.copy(self)
        chosen = slice(first, first + HOSTS_PER_WRITE)
        part._held, part._dates = self._held[chosen], self._dates[chosen]
        part.first, part.hosts = first, len(part._held)
        part._random, part._last = np.random.default_rng(first), {}
        return part

    def scan(self, host, at):
        held, last = self._last.get(host, (None, None))
        if held == self._held[host].tobytes():
            return replace(last, record=structs.replace(last.record, collected_at=at))
        self._last[host] = self._held[host].tobytes(), (scan := super().scan(host, at))
        return scan


def load(url, scans):
    """Fold each distinct content once. Its repeats differ only in when they were collected."""
    scans = list(scans)
    distinct = {id(scan.record.items): scan for scan in scans}
    arrivals = [
        Message(0, 0, scan.record.collected_at, None, value_of(scan), [], 0) for scan in distinct.values()
    ]
    folded = dict(zip(distinct, Folder().fold(arrivals)[0], strict=True))
    accepted = [
        structs.replace(
            folded[id(record.items)],
            collected_at=at,
            received_at=at,
            appended_at=at,
            position=at,
            month=month_of_day(at // DAY),
        )
        for record, at in ((scan.record, scan.record.collected_at) for scan in scans)
    ]
    with ClickHouse(url) as store:
        writes.write(store, schema.generation(store, schema.WRITTEN), accepted, {})


def load_month(url, store, hosts):
    fleet = Month(hosts)

    def load_group(first):
        group, now = fleet.group(first), time.time_ns()
        others = [scan for host in range(group.hosts) for scan in group.other_kinds(host, now, processes=5)]
        load(url, [*group.days(DAYS), *others])

    firsts = range(0, hosts, HOSTS_PER_WRITE)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(load_group, firsts))
    store.query(Inventory(store).generation.sql("SYSTEM STOP MERGES asset_inventory${g}"))
    for group in map(fleet.group, firsts[:: round(1 / UNMERGED_SHARE)]):
        load(url, (group.scan(host, time.time_ns()) for host in range(group.hosts)))
    return fleet


def timed(work, runs=5):
    """The median of several runs in milliseconds, and the result."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times), result


def export(url, expected_lines):
    """Run the command. Return its lines, and its greatest memory up to a tenth of them and to the end."""
    command = [sys.executable, "-m", "stocktake", "export", "--kind", "package"]
    lines = early = peak = 0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"STOCKTAKE_CLICKHOUSE": url}
    ) as child:
        process = psutil.Process(child.pid)
        while piece := child.stdout.read(1 << 20):
            peak = max(peak, process.memory_info().rss)
            early = peak if lines <= expected_lines // 10 else early
            lines += piece.count(b"\n")
    if (child.returncode, lines - 1) != (0, expected_lines):
        sys.exit(f"export gave {lines - 1:,} of {expected_lines:,} lines")
    return early, peak


def measure(stack, url, store, hosts):
    fleet = load_month(url, store, hosts)
    final_ms, rows = timed(lambda: Inventory(store).query(FINAL, {}))
    print(f"{'':36}{'rows':>10}{'ms':>9}{'of FINAL':>10}  target")
    print(f"{'plain FINAL query':36}{len(rows):>10,}{final_ms:>9.0f}")
    verdicts = []

    def judge(ms, limit):
        verdicts.append("" if limit is None else f"{limit}: {'met' if ms <= limit * final_ms else 'MISSED'}")
        return verdicts[-1]

    def report(label, work, limit=None, runs=9):
        ms, found = timed(work, runs)
        print(f"{label:36}{len(found):>10,}{ms:>9.0f}{ms / final_ms:>10.2f}  {judge(ms, limit)}")
        return found

    def search(**options):
        return find(Inventory(store), None, QUESTION, **options).matches

    def report_history(changes_limit=None):
        report("find, with first seen", lambda: search(first_seen=True), runs=3)
        since = time.time_ns() - DAY
        report("a day's changes", lambda: changes(Inventory(store), None, since), changes_limit, runs=3)
        report("assets, with flags", lambda: assess(Inventory(store), None), runs=3)

    found = report("find with a range", search, 0.1)
    listed = [(*each.host.key, each.entry.item["name"], each.entry.item["version"]) for each in found]
    if not listed or listed != sorted(row for row in rows if QUESTION.versions.contains(row[3], "dpkg")):
        sys.exit("find and the FINAL query disagree")
    report_history(changes_limit=2)

    env = stack.env | {"STOCKTAKE_CLICKHOUSE": url}
    timing.heading("As a user meets them")
    timing.time_commands(questions.COMMANDS, env)
    page_ms = timing.time_pages(stack, questions.PAGES, env)[questions.HOST_PAGE].seconds * 1000
    print(f"\n{'one host, as a page':46}{page_ms:>9.0f}{page_ms / final_ms:>10.2f}  {judge(page_ms, 0.1)}")

    lines = hosts * fleet.group(0).scan(0, 0).items
    ms, (early, peak) = timed(lambda: export(url, lines), runs=1)
    verdicts.append("met" if peak <= early * MAX_EXPORT_GROWTH else "MISSED")
    memory = f"{early >> 20} MB at a tenth, {peak >> 20} MB in all"
    print(f"{'CSV export':36}{lines:>10,}{ms:>9.0f}{'':10}  flat memory: {verdicts[-1]} ({memory})")

    items = encode_items(
        "package", [{"name": "six", "version": "1.16", "manager": "pypi"}], Encoding.PROTOBUF
    )
    load(url, [Scan(fleet.record(hosts, "package", items, time.time_ns()), 1, [])])
    report("find, with a second package manager", search, 0.1, runs=3)

    print(f"\nWith a year of daily scans of every kind, in {year.stretch(store):,} records")
    if [each.key for each in report("find with a range", search)] != [each.key for each in found]:
        sys.exit("the past has changed what find answers")
    report_history()
    timing.heading("As a user meets them")
    timing.time_pages(stack, ["/", "/assets", questions.HOST_PAGE, questions.FIND_PAGE, "/changes"], env)
    return not any("MISSED" in verdict for verdict in verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="targets bind only at 1")
    scale = parser.parse_args().scale
    collect_less_often()  # As the command and the web server do.
    stack = Stack(os.environ.get("STOCKTAKE_HOME") or default_home())
    database = f"bench_{uuid.uuid4().hex[:12]}"
    url = f"{stack.clickhouse.rpartition('/')[0]}/{database}"
    schema.migrate(url)
    with ClickHouse(url) as store:
        try:
            met = measure(stack, url, store, max(round(HOSTS * scale), 10))
        finally:
            stack.end_spawned()
            store.query(f"DROP DATABASE {database} SYNC")
    sys.exit(0 if met or scale < 1 else 1)


if __name__ == "__main__":
    main()
