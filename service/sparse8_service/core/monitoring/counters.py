"""What a process has counted, as plain data that can be sent to another and added up."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from math import inf

from prometheus_client import Metric

#: A model's name and version. Version 0 holds the counts of its deleted versions.
Key = tuple[str, int]

_SECONDS = 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, inf
_FINE_SECONDS = *(float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2, 5)), inf
_ROWS = 1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096, inf
# Clients choose the sizes, so only the first ones get statistics of their own.
_MAX_BATCH_SIZES = 256


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * len(bounds)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def add(self, other: "Histogram") -> None:
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.total += other.total

    @property
    def count(self) -> int:
        return sum(self.counts)

    def bound_of(self, share: float) -> float:
        """The lowest bound that this share of the values is within."""
        return self.bounds[bisect_left(list(accumulate(self.counts)), share * self.count)]


@dataclass(slots=True)
class Duration:
    count: int = 0
    seconds: float = 0.0

    def add(self, count: int, seconds: float) -> None:
        self.count += count
        self.seconds += seconds


@dataclass(slots=True)
class ModelCounters:
    """One version's inference. A *call* runs the model once, on one batch."""

    #: Each answered request, from its first byte to its last.
    answered: Histogram = field(default_factory=partial(Histogram, _FINE_SECONDS))
    failed: Duration = field(default_factory=Duration)
    #: Each request's wait for its call, and that call's time.
    queue: Histogram = field(default_factory=partial(Histogram, _SECONDS))
    computed: Duration = field(default_factory=Duration)
    #: Each call's time and rows, and the calls of each number of rows.
    compute: Histogram = field(default_factory=partial(Histogram, _SECONDS))
    call_rows: Histogram = field(default_factory=partial(Histogram, _ROWS))
    batches: dict[int, Duration] = field(default_factory=dict)
    truncated_texts: int = 0
    #: In seconds since 1970.
    last_call_at: float = 0.0

    def add_batches(self, rows: int, count: int, seconds: float) -> None:
        if rows in self.batches:
            self.batches[rows].add(count, seconds)
        elif len(self.batches) < _MAX_BATCH_SIZES:
            self.batches[rows] = Duration(count, seconds)

    def add(self, other: "ModelCounters") -> None:
        self.answered.add(other.answered)
        self.failed.add(other.failed.count, other.failed.seconds)
        self.queue.add(other.queue)
        self.computed.add(other.computed.count, other.computed.seconds)
        self.compute.add(other.compute)
        self.call_rows.add(other.call_rows)
        for rows, batches in other.batches.items():
            self.add_batches(rows, batches.count, batches.seconds)
        self.truncated_texts += other.truncated_texts
        self.last_call_at = max(self.last_call_at, other.last_call_at)


@dataclass
class ServerCounters:
    """What only ever grows. A worker's counts outlive it."""

    #: By route and status.
    requests: Counter[tuple[str, int | str]] = field(default_factory=Counter)
    #: By code and model.
    errors: Counter[tuple[str, str]] = field(default_factory=Counter)
    versions: defaultdict[Key, ModelCounters] = field(
        default_factory=partial(defaultdict, ModelCounters)
    )

    def add(self, other: "ServerCounters") -> None:
        self.requests.update(other.requests)
        self.errors.update(other.errors)
        for key, counters in other.versions.items():
            self.versions[key].add(counters)

    def models(self) -> set[str]:
        return {name for name, _ in self.versions} | {name for _, name in self.errors if name}


@dataclass
class Report:
    """The counts and the present state of one worker, or of them all."""

    counts: ServerCounters = field(default_factory=ServerCounters)
    #: Of the versions in memory.
    model_bytes: Counter[Key] = field(default_factory=Counter)
    queue_bytes: int = 0
    #: The estimated work in the longest of the workers' queues.
    backlog_seconds: float = 0.0
    staleness: float = 0.0
    workers: int = 0
    #: Each worker's `process_*` metrics.
    processes: list[Metric] = field(default_factory=list)

    def add(self, other: "Report") -> None:
        self.counts.add(other.counts)
        self.model_bytes.update(other.model_bytes)
        self.queue_bytes += other.queue_bytes
        self.backlog_seconds = max(self.backlog_seconds, other.backlog_seconds)
        self.staleness = max(self.staleness, other.staleness)
        self.workers += other.workers
        self.processes += other.processes
