"""How a worker is doing: for its page, its probes and Prometheus."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from aiohttp import web
from jinja2 import Environment, PackageLoader
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stocktake.operations import operations_routes
from stocktake.streams.sink import Refusal
from stocktake.times import format_time

log = logging.getLogger(__name__)

_RATE_SECONDS = 60
_MAX_AGENT_LABELS = 100  # Senders choose their keys, so these labels need a bound.
_MAX_LOGGED_REFUSALS = 10


class WorkerStatus(Collector):
    def __init__(self, name: str) -> None:
        self.name = name
        self.group = ""
        self.ends: Callable[[], dict[int, int]] | None = None  # Set once the worker consumes.
        self.positions: dict[int, int] = {}
        self.stored = 0
        self.skipped = 0
        self.refusals: Counter[str] = Counter()
        self.refused_agents: Counter[str] = Counter()
        self.last_error: tuple[str, str] | None = None
        self._outages: dict[object, str] = {}
        self._recent: deque[tuple[float, int]] = deque()

    def note_stored(self, count: int) -> None:
        self.stored += count
        self._recent.append((now := time.monotonic(), count))
        while self._recent[0][0] < now - _RATE_SECONDS:
            self._recent.popleft()

    def note_refused(self, refusals: Sequence[Refusal]) -> None:
        for index, (message, error, _) in enumerate(refusals):
            agent = (message.key or b"")[:64].decode(errors="replace")
            has_label = agent in self.refused_agents or len(self.refused_agents) < _MAX_AGENT_LABELS
            self.refused_agents[agent if has_label else "(others)"] += 1
            self.refusals[str(error.reason)] += 1
            if index < _MAX_LOGGED_REFUSALS:
                place = {"partition": message.partition, "offset": message.offset, "agent_id": agent}
                log.warning("quarantined", extra={"reason": error.reason, "detail": str(error), **place})

    def note_gap(self, partition: int, start: int, first: int) -> None:
        self.skipped += first - start
        self._note_error(f"offsets {start} to {first - 1} of partition {partition} left the topic unread")

    def note_outage(self, waiter: object, cause: str) -> None:
        self._outages[waiter] = cause
        self._note_error(cause)

    def note_recovery(self, waiter: object) -> None:
        if self._outages.pop(waiter, None):
            log.info("recovered")

    def why_not_ready(self) -> str | None:
        return next(iter(self._outages.values()), None if self.ends else "starting")

    def partitions(self) -> list[tuple[int, int, int]]:
        """Each assigned partition, with the store's position and the lag behind its end."""
        ends = sorted(self.ends().items()) if self.ends else []
        return [(number, held := self.positions.get(number, 0), max(end - held, 0)) for number, end in ends]

    def collect(self) -> Iterator[Metric]:
        yield self._family(CounterMetricFamily, "stored", "Messages stored.", self.stored)
        yield self._family(
            CounterMetricFamily, "skipped", "Messages that left the topic unread.", self.skipped
        )
        yield self._family(
            GaugeMetricFamily, "stalled", "1 while waiting out an outage.", bool(self._outages)
        )
        # Without labels too, since a series that first appears with a flood shows Prometheus no increase.
        yield self._family(CounterMetricFamily, "quarantined", "Messages quarantined.", self.refusals.total())
        yield self._family(CounterMetricFamily, "refused", "The same, by reason.", self.refusals, "reason")
        yield self._family(
            CounterMetricFamily, "refused_by", "The same, by key.", self.refused_agents, "agent"
        )
        lags = {str(number): lag for number, _, lag in self.partitions()}
        yield self._family(GaugeMetricFamily, "lag", "Messages not yet in the store.", lags, "partition")

    def routes(self) -> list[web.RouteDef]:
        metrics = CollectorRegistry()
        metrics.register(self)
        ProcessCollector(registry=metrics)
        template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template(
            "status.html"
        )

        async def page(request: web.Request) -> web.Response:
            since = time.monotonic() - _RATE_SECONDS
            rate = sum(count for at, count in self._recent if at > since) / _RATE_SECONDS
            return web.Response(text=template.render(status=self, rate=rate), content_type="text/html")

        return [web.get("/", page), *operations_routes(self.why_not_ready, metrics)]

    def _family(
        self,
        family: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        meaning: str,
        values: int | dict[str, int],
        label: str = "",
    ) -> Metric:
        metric = family(
            f"stocktake_worker_{name}", meaning, labels=["worker", label] if label else ["worker"]
        )
        for key, value in values.items() if isinstance(values, dict) else [("", values)]:
            metric.add_metric([self.name, key] if label else [self.name], int(value))
        return metric

    def _note_error(self, text: str) -> None:
        self.last_error = format_time(int(time.time()) * 10**9), text
        log.error(text)
