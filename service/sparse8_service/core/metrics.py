"""Prometheus metrics. Labels come only from the server's own tables and from loaded models."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sparse8_service.core.budget import Budget
from sparse8_service.registry.registry import Registry

_SECONDS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096)


class Metrics(Collector):
    def __init__(self, models: Registry, queue: Budget) -> None:
        self._models = models
        self._queue = queue
        self.registry = registry = CollectorRegistry()
        requests = Counter(
            "sparse8_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.requests = cache(requests.labels)
        self.errors = Counter("sparse8_errors", "Errors answered.", ["code"], registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"sparse8_{name}", meaning, buckets=buckets, registry=registry)

        self.queue_seconds = histogram("queue_seconds", "A request's wait for its call.", _SECONDS)
        self.compute_seconds = histogram("compute_seconds", "A kernel call's time.", _SECONDS)
        self.call_rows = histogram("call_rows", "Rows in a kernel call, after merging.", _ROWS)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "version"]
        size = GaugeMetricFamily("sparse8_model_bytes", "Packed bytes in memory.", labels=labels)
        requests = CounterMetricFamily(
            "sparse8_model_requests", "Inference requests since the model loaded.", labels=labels
        )
        for resident in self._models.residency:
            size.add_metric([resident.name, str(resident.version)], resident.model.nbytes)
            requests.add_metric([resident.name, str(resident.version)], resident.requests)
        yield size
        yield requests
        yield GaugeMetricFamily(
            "sparse8_queue_bytes", "Bytes held by inference in flight.", self._queue.used
        )
        yield GaugeMetricFamily(
            "sparse8_store_staleness_seconds",
            "Age of the oldest listing that the store has failed to renew; 0 when all is well.",
            self._models.leases.staleness(),
        )
