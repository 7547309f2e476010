"""Counts this process's work. Labels come only from the server's own tables and stored models."""

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import perf_counter, time
from weakref import WeakKeyDictionary

from prometheus_client import ProcessCollector

from sparse8.runtime import Model, Network
from sparse8_service.core.budget import Budget, Claim
from sparse8_service.core.lanes import Call
from sparse8_service.core.tallies import Counts, Report, Tally
from sparse8_service.errors import StoreError
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.residency import Resident


class TimedClaim(Claim):
    """A request's claim. Once its model is known, its time and outcome count toward that."""

    __slots__ = ("_started", "tally")

    def __init__(self, budget: Budget) -> None:
        Claim.__init__(self, budget)
        self._started = perf_counter()
        self.tally: Tally | None = None

    def __exit__(self, failure: object = None, *_: object) -> None:
        self.release()
        if self.tally is None:
            return
        if failure is None:
            self.tally.answered.observe(perf_counter() - self._started)
        else:
            self.tally.failed.add(1, perf_counter() - self._started)


class Metrics:
    def __init__(self, models: Registry, queue: Budget) -> None:
        self._models = models
        self._queue = queue
        self._counts = Counts()
        self._tallies: WeakKeyDictionary[Model | Network, Tally] = WeakKeyDictionary()
        self._last_kept = 0
        self._lock = threading.Lock()  # calls are counted by the threads that run them
        self._process = ProcessCollector(registry=None)
        #: Fetches every worker's report, where there are several workers.
        self.gather: Callable[[], Awaitable[list[Report]]] | None = None

    def tally_of(self, resident: Resident) -> Tally:
        tally = self._tallies.get(resident.model)
        if tally is None:
            if len(self._counts.tallies) > 2 * self._last_kept:  # even if nobody asks for reports
                self._forget_deleted()
            key = resident.name, resident.version
            tally = self._tallies[resident.model] = self._counts.tallies[key]
        return tally

    def count_request(self, route: str, status: int | str) -> None:
        self._counts.requests[route, status] += 1

    def count_error(self, code: str, model: str) -> None:
        self._counts.errors[code, model if self._models.leases.known(model) else ""] += 1

    def count_call(
        self, model: Model | Network, calls: Sequence[Call], started: float, seconds: float
    ) -> None:
        tally = self._tallies.get(model)
        if tally is None:
            return
        rows = 0
        with self._lock:
            for call in calls:
                rows += call.rows
                tally.queue.observe(started - call.queued_at)
            tally.computed.add(len(calls), len(calls) * seconds)
            tally.compute.observe(seconds)
            tally.call_rows.observe(rows)
            tally.add_batches(rows, 1, seconds)
            tally.last_call_at = time()

    async def report(self) -> Report:
        """Of the whole server."""
        if self.gather is None:
            return self.own_report()
        total = Report()
        for report in await self.gather():
            total.add(report)
        return total

    def own_report(self) -> Report:
        self._forget_deleted()
        counts = Counts()
        with self._lock:
            counts.add(self._counts)
        sizes = {(each.name, each.version): each.nbytes for each in self._models.residency}
        staleness, process = self._models.leases.staleness(), list(self._process.collect())
        return Report(counts, Counter(sizes), self._queue.used, staleness, 1, process)

    async def inherit(self, counts: Counts) -> None:
        """Go on from a dead worker's counts: to Prometheus, a sum that falls is a restart."""

        async def look_up(name: str) -> None:
            with suppress(StoreError):
                await self._models.leases.live(name)

        await asyncio.gather(*map(look_up, counts.models()))
        self._counts.add(counts)

    def _forget_deleted(self) -> None:
        known, counts = self._models.leases.known, self._counts
        for code, name in [key for key in counts.errors if key[1] and not known(key[1])]:
            counts.errors[code, ""] += counts.errors.pop((code, name))
        live = {(name, version) for name in counts.models() for version in known(name)}
        live.update((each.name, each.version) for each in self._models.residency)
        for name, version in counts.tallies.keys() - live:
            if not known(name):
                del counts.tallies[name, version]
            elif version:
                with self._lock:
                    counts.tallies[name, 0].add(counts.tallies.pop((name, version)))
        self._last_kept = len(counts.tallies)
