"""What an operator sees of a worker."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from stocktake.streams.progress import Extent, overtaken
from stocktake.streams.quarantine import Gap
from tests.faults.scene import GROUP, metric, page
from tests.support import wait_until

ALERTS = Path(__file__).parents[2] / "docker/prometheus-alerts.yml"


def test_pages_probes_metrics_logs_and_status(scene):
    worker = scene.worker()
    scene.check()
    scene.send()
    scene.send_bad("<b>", b"\xff")
    scene.check()

    code, text = page(worker, "/")
    assert code == 200 and "Ready" in text and GROUP in text and "undecodable" in text
    assert page(worker, "/healthz")[0] == page(worker, "/readyz")[0] == 200
    assert json.loads(page(worker, "/stats")[1])["Sensor0"]["events_total"] > 0
    assert {page(worker, path)[0] for path in ("/router/", "/table/", "/graph/", "/assignment/")} == {404}
    listening = [
        each.laddr for each in psutil.Process(worker.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", urlsplit(worker.url).port)]

    wait_until(lambda: metric(worker, "stored_total") >= 62 and metric(worker, "lag") == 0)
    assert metric(worker, "stalled") == 0
    exposed = set(re.findall(r"^stocktake_worker_\w+", page(worker, "/metrics")[1], re.MULTILINE))
    assert set(re.findall(r"stocktake_worker_\w+", ALERTS.read_text())) <= exposed

    lines = [json.loads(line) for line in worker.log.read_text().splitlines()]
    assert any(line.get("agent_id") == scene.agent("<b>") for line in lines)
    assert urlsplit(scene.stack.broker).password not in worker.log.read_text()

    shown = scene.stack.run("status", "--wait")
    assert re.search(rf"inventory +\S+-{worker.pid} +127.0.0.1 +0, 1, 2", shown.stdout)
    assert "undecodable" in shown.stderr

    taken = scene.stack.run("worker", "inventory", "--port", urlsplit(worker.url).port, check=False)
    assert taken.returncode == 2 and "choose another --port" in taken.stderr


def test_a_gap_that_was_marked_twice_counts_once():
    passed = [Gap(GROUP, 0, 10, 20), Gap(GROUP, 0, 10, 25), Gap(GROUP, 1, 0, 3)]
    assert overtaken({0: 10, 1: 3}, {0: Extent(30, 40), 1: Extent(3, 9)}, passed) == 23
