"""What the gateway tells Prometheus. No label holds an agent or a tenant."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stocktake.gateway.capacity import Capacity
from stocktake.streams.roster import Roster

_PREFIX = "stocktake_gateway_"


class Metrics:
    def __init__(self, roster: Roster, capacity: Capacity) -> None:
        self.registry = registry = CollectorRegistry()
        self.batches = Counter(f"{_PREFIX}batches", "Batches acknowledged", registry=registry)
        self.records = Counter(f"{_PREFIX}records", "Records acknowledged", registry=registry)
        self.items = Counter(f"{_PREFIX}items", "Items acknowledged", registry=registry)
        self.bundles = Counter(f"{_PREFIX}bundles", "Bundles acknowledged", registry=registry)
        self.rejections = Counter(f"{_PREFIX}rejections", "Requests refused", ["code"], registry=registry)
        self.publishing = Histogram(f"{_PREFIX}publish_seconds", "Waits for the broker", registry=registry)
        for name, meaning, read in (
            ("requests_in_flight", "Requests being handled", lambda: capacity.load.requests),
            ("bytes_in_flight", "Bytes that those requests hold", lambda: capacity.load.size),
            ("roster_agents", "Agents on the roster, in any state", lambda: len(roster.entries)),
        ):
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)
