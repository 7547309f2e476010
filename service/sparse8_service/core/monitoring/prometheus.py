"""A report as Prometheus reads it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sparse8_service.core.monitoring.counters import ModelCounters, Report

#: Each field of the counters that is shown by model, with its metric's name and meaning.
_HISTOGRAMS = {
    "answered": ("sparse8_request_seconds", "An answered inference, from first byte to last."),
    "queue": ("sparse8_queue_seconds", "A request's wait for its call."),
    "compute": ("sparse8_compute_seconds", "A call's time."),
    "call_rows": ("sparse8_call_rows", "Rows in a call, after merging."),
}
_LEAST_OF_WORKERS = "process_start_time_seconds"


def exposition(report: Report) -> bytes:
    return generate_latest(_Families(report))


@dataclass
class _Families(Collector):
    report: Report

    def collect(self) -> Iterator[Metric]:
        report = self.report
        yield from _requests(report)
        yield from _histograms(report)
        yield from _versions(report)
        yield GaugeMetricFamily(
            "sparse8_queue_bytes", "Bytes held by inference in flight.", report.queue_bytes
        )
        yield GaugeMetricFamily(
            "sparse8_backlog_seconds", "The estimated work in the queue.", report.backlog_seconds
        )
        yield GaugeMetricFamily(
            "sparse8_store_staleness_seconds",
            "Age of the oldest listing that the store has failed to renew; 0 when all is well.",
            report.staleness,
        )
        yield GaugeMetricFamily("sparse8_workers", "Workers that are serving.", report.workers)
        yield from _processes(report)


def _requests(report: Report) -> Iterator[Metric]:
    for name, meaning, labels, counts in (
        ("sparse8_requests", "Requests answered.", ["route", "status"], report.counts.requests),
        ("sparse8_errors", "Errors answered.", ["code", "model"], report.counts.errors),
    ):
        family = CounterMetricFamily(name, meaning, labels=labels)
        for values, count in counts.items():
            family.add_metric(list(map(str, values)), count)
        yield family


def _histograms(report: Report) -> Iterator[Metric]:
    models: defaultdict[str, ModelCounters] = defaultdict(ModelCounters)
    for (model, _), counters in report.counts.versions.items():
        models[model].add(counters)
    for field, (name, meaning) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, meaning, labels=["model"])
        for model, counters in models.items():
            histogram = getattr(counters, field)
            bounds = map(floatToGoString, histogram.bounds)
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([model], buckets, histogram.total)
        yield family


def _versions(report: Report) -> Iterator[Metric]:
    labels = ["model", "version"]
    sizes = GaugeMetricFamily("sparse8_model_bytes", "Packed bytes in memory.", labels=labels)
    requests = CounterMetricFamily("sparse8_model_requests", "Inference requests.", labels=labels)
    for (model, version), size in report.model_bytes.items():
        counters = report.counts.versions.get((model, version)) or ModelCounters()
        sizes.add_metric([model, str(version)], size)
        requests.add_metric([model, str(version)], counters.answered.count + counters.failed.count)
    yield sizes
    yield requests
    failures = CounterMetricFamily(
        "sparse8_model_failures", "Inference requests that got an error.", labels=labels
    )
    truncated = CounterMetricFamily(
        "sparse8_truncated_texts", "Texts that were cut to the model's length.", labels=labels
    )
    for (model, version), counters in report.counts.versions.items():
        failures.add_metric([model, str(version)], counters.failed.count)
        truncated.add_metric([model, str(version)], counters.truncated_texts)
    yield failures
    yield truncated


def _processes(report: Report) -> Iterator[Metric]:
    families = defaultdict(list)
    for family in report.processes:
        families[family.name].append(family)
    for name, (first, *others) in families.items():
        values = [family.samples[0].value for family in (first, *others)]
        combined = Metric(name, first.documentation, first.type)
        value = min(values) if name == _LEAST_OF_WORKERS else sum(values)
        combined.add_sample(first.samples[0].name, {}, value)
        yield combined
