"""One tenant's records on a stack that may be harmed: what was acknowledged, and what must then hold."""

import asyncio
import http.client
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from stocktake.errors import UnavailableError
from stocktake.local.home import HOST, free_port
from stocktake.streams import progress
from stocktake.streams.broker import admin_client
from stocktake.streams.quarantine import read_entries
from stocktake.streams.topics import INVENTORY
from stocktake.times import DAY, SECOND
from tests.faults.proxy import Proxy
from tests.support import wait_until
from tests.support.records import as_json, as_protobuf, package, publish, query, record, settle
from tests.support.reference import current_packages

GROUP = "inventory-projector"
ITEMS, SCANS, PROGRESS = (
    f"INSERT INTO {table}_g1 " for table in ("asset_inventory", "asset_inventory_scans", "progress")
)


class Scene:
    def __init__(self, stack, tenant, seed=0):
        self.stack, self.tenant = stack, tenant
        self.random = random.Random(seed)
        self.proxy = Proxy(stack.clickhouse)
        self.good = {}  # Acknowledged records by (partition, offset), in the order sent.
        self.bad = {}  # The keys of those that must be refused.
        self.unplaced = []  # Acknowledged records whose place is not known.
        self._clock = time.time_ns() - DAY

    def close(self):
        self.proxy.close()
        self.stack.end_spawned()

    def worker(self):
        return self.stack.worker("inventory", env={"STOCKTAKE_CLICKHOUSE": self.proxy.url})

    def spawn_worker(self, kind="inventory", **env):
        """Start a worker without waiting for it."""
        port = free_port()
        env = {"STOCKTAKE_CLICKHOUSE": self.proxy.url} | env
        worker = self.stack.spawn("worker", kind, "--port", port, env=env)
        worker.url = f"http://{HOST}:{port}"
        return worker

    def gateway(self):
        port, address = free_port(), f"{HOST}:{free_port()}"
        gateway = self.stack.spawn("gateway", "--listen", address, "--port", port)
        gateway.url, gateway.agents_url = f"http://{HOST}:{port}", f"https://{address}"
        wait_until_ready(gateway)
        return gateway

    def enroll(self, name, directory):
        output = directory / "credentials"
        self.stack.run("agent", "enroll", self.agent(name), "--tenant", self.tenant, "--output", output)
        return output

    def agent(self, name):
        return f"{self.tenant}-{name}"

    def record(self, name, items, **fields):
        """Later than every record made before it, unless `at` says otherwise."""
        self._clock += SECOND // 1000
        return record(self.tenant, self.agent(name), items, **{"at": self._clock} | fields)

    def records(self, count=60):
        """Snapshots and deltas of 30 hosts, which between them reach every partition."""
        pick = self.random
        return [
            self.record(
                number % 30,
                [
                    package(f"p{n}", str(pick.randrange(3)))
                    for n in pick.sample(range(30), pick.randint(1, 9))
                ],
                mode="snapshot" if number < 30 else pick.choice(["snapshot", "delta"]),
            )
            for number in range(count)
        ]

    def send(self, records=None, encode=None):
        records = self.records() if records is None else records
        places = publish(self.stack, records, encode or self.random.choice([as_json, as_protobuf]))
        self.good |= dict(zip(places, records, strict=True))
        return places

    def send_bad(self, name, value):
        [place] = publish(self.stack, [(self.agent(name), as_json(value) if type(value) is dict else value)])
        self.bad[place] = self.agent(name)
        return place

    @contextmanager
    def load(self):
        """Keep sending inside the block, with bad records among the good, and repeat what was not taken."""
        done = threading.Event()

        def keep_sending():
            while not done.wait(0.1):
                patiently(self.send, self.records())
                patiently(self.send_bad, "bad", b"\xff")

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(keep_sending)
            try:
                yield
            finally:
                done.set()
            sending.result()

    def sql(self, statement):
        return query(self.stack, statement, tenant=self.tenant)

    def count(self, table):
        return self.sql(f"SELECT count() FROM {table} WHERE tenant_id = %(tenant)s")[0][0]

    def stored(self):
        return set(
            self.sql("SELECT partition, offset FROM asset_inventory_records WHERE tenant_id = %(tenant)s")
        )

    def state(self):
        columns = "agent_id, name, version"
        return sorted(self.sql(f"SELECT {columns} FROM current_packages WHERE tenant_id = %(tenant)s"))

    def reference(self):
        return sorted(current_packages([*self.unplaced, *self.good.values()]))

    def quarantined(self):
        entries = asyncio.run(read_entries(self.stack.broker, INVENTORY))
        return {
            (each.partition, each.offset): each for each in entries if each.agent_id.startswith(self.tenant)
        }

    def admin(self, method, *arguments):
        async def call():
            async with admin_client(self.stack.broker) as admin:
                return await getattr(admin, method)(*arguments)

        return asyncio.run(call())

    def delete_topic(self, topic):
        self.admin("delete_topics", [topic.name])
        wait_until(lambda: topic.name not in self.admin("list_topics"))

    def committed(self):
        offsets = self.admin("list_consumer_group_offsets", GROUP)
        return {tp.partition: each.offset for tp, each in offsets.items()}

    def shares(self):
        """The partitions of each member of the group, by pid."""
        members = asyncio.run(progress.members(self.stack.broker, GROUP))
        return {int(each.client.rpartition("-")[2]): each.partitions for each in members}

    def wait_for_sharing(self, *workers):
        pids = {each.pid for each in workers}
        wait_until(lambda: (shares := self.shares()).keys() == pids and all(shares.values()), 120)

    def check_order(self):
        """What holds even during a fault: no position passes an unwritten record, and no line its items."""
        committed = self.committed()
        held = dict(self.sql("SELECT partition, max(next_offset) FROM progress_g1 GROUP BY partition"))
        passed = {
            (partition, offset)
            for partition, offset in [*self.good, *self.bad]
            if offset < max(committed.get(partition, 0), held.get(partition, 0))
        }
        assert passed <= self.stored() | self.quarantined().keys(), "a position passed an unwritten record"
        # Lines first. Since last_seen only rises, writes between the two reads cannot spoil the count.
        mine = "WHERE tenant_id = %(tenant)s"
        lines = self.sql(f"SELECT agent_id, scanned_at, items FROM asset_inventory_scans {mine}")
        times = self.sql(f"SELECT agent_id, groupArray(last_seen) FROM asset_inventory {mine} GROUP BY 1")
        seen = dict(times)
        for agent, line, items in lines:
            assert sum(at >= line for at in seen.get(agent, ())) >= items, "C: a line lacks its items"

    def check(self):
        """Invariants A to E, once the fault has healed."""
        [fresh] = self.send([self.record("fresh", [package("fresh")])])
        settle(self.stack)
        stored, quarantined = self.stored(), self.quarantined()
        assert fresh in stored, "E: a fresh record did not get through"
        assert self.good.keys() <= stored, "A: an acknowledged record is not stored"
        assert self.bad.keys() <= quarantined.keys(), "A: a bad record is not quarantined"
        refused = {each.agent_id for each in quarantined.values()}
        assert refused <= set(self.bad.values()), "D: a valid record is quarantined"
        assert self.state() == self.reference(), "B: the state is not the reference's"
        self.check_order()

    def kill_server(self, name):
        """SIGKILL it, and wait until the supervisor has started another."""
        os.kill(pid := self.stack.pid(name), signal.SIGKILL)
        self.stack.wait_until_running(name, other_than=pid)


def patiently(work, *arguments):
    """Repeat it while a server is away."""
    is_outage = retry_if_exception_type(UnavailableError)
    return Retrying(retry=is_outage, wait=wait_fixed(0.5), stop=stop_after_delay(300))(work, *arguments)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def page(worker, path):
    """Return the status and the text, or (None, "") while nothing listens."""
    with closing(http.client.HTTPConnection(urlsplit(worker.url).netloc, timeout=30)) as connection:
        try:
            connection.request("GET", path)
            response = connection.getresponse()
        except ConnectionError:
            return None, ""
        return response.status, response.read().decode()


def wait_until_unready(worker, cause):
    wait_until(lambda: (answer := page(worker, "/readyz"))[0] == 503 and cause in answer[1], 120)


def wait_until_ready(worker):
    wait_until(lambda: page(worker, "/readyz")[0] == 200, 120)


def metric(worker, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(page(worker, "/metrics")[1])
        for sample in family.samples
        if sample.name.removeprefix("stocktake_worker_") == name and labels.items() <= sample.labels.items()
    )
