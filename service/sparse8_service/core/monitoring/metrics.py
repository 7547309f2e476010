"""Counts this process's work. Labels come only from the server's own tables and stored models."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic, time
from weakref import WeakKeyDictionary

from prometheus_client import ProcessCollector

from sparse8.errors import Sparse8Error
from sparse8_service.core.inference.jobs import RequestBatch
from sparse8_service.core.memory_budget import Budget
from sparse8_service.core.monitoring.counters import ModelCounters, Report, ServerCounters
from sparse8_service.core.request_context import RequestContext
from sparse8_service.errors import StoreError
from sparse8_service.registry.models.interface import PackedModel
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.residency import Resident

#: These requests are no model's: they name none that exists, or may not know which do.
_NO_MODELS_FAILURE = "unauthorized", "forbidden", "unknown_model"


class Metrics:
    """Only the event loop's thread may use it."""

    def __init__(
        self, models: Registry, queue: Budget, backlog_seconds: Callable[[], float]
    ) -> None:
        self._models = models
        self._queue = queue
        self._backlog_seconds = backlog_seconds
        self._counts = ServerCounters()
        self._by_model: WeakKeyDictionary[PackedModel, ModelCounters] = WeakKeyDictionary()
        self._last_kept = 0
        self._lookups: set[asyncio.Task[None]] = set()
        self._process = ProcessCollector(registry=None)
        #: Fetches every worker's report, where there are several workers.
        self.gather: Callable[[], Awaitable[list[Report]]] | None = None

    def counters_of(self, resident: Resident) -> ModelCounters:
        counters = self._by_model.get(resident.model)
        if counters is None:
            if len(self._counts.versions) > 2 * self._last_kept:  # even if nobody asks for reports
                self._forget_deleted()
            key = resident.name, resident.version
            counters = self._by_model[resident.model] = self._counts.versions[key]
        return counters

    def count_request(
        self, context: RequestContext, route: str, status: int | str, error: Sparse8Error | None
    ) -> None:
        """The one place where a request is counted, whatever its transport and its end."""
        seconds = monotonic() - context.started
        self._counts.requests[route, status] += 1
        if error is None:
            if context.counters:
                context.counters.answered.observe(seconds)
        elif (
            context.is_inference
            and error.code not in _NO_MODELS_FAILURE
            and not (context.counters or self._models.leases.known(context.model))
        ):
            lookup = asyncio.create_task(self._look_up_and_count(context, error.code, seconds))
            self._lookups.add(lookup)
            lookup.add_done_callback(self._lookups.discard)
        else:
            self._count_failure(context, error.code, seconds)

    async def _look_up_and_count(self, context: RequestContext, code: str, seconds: float) -> None:
        """The request was refused before this process had heard of its model."""
        try:
            with suppress(Sparse8Error):
                await self._models.resolve(context.model, context.version)
        finally:
            self._count_failure(context, code, seconds)

    def _count_failure(self, context: RequestContext, code: str, seconds: float) -> None:
        live = self._models.leases.known(context.model)
        self._counts.errors[code, context.model if live else ""] += 1
        if context.counters:
            context.counters.failed.add(1, seconds)
        elif context.is_inference and live and code not in _NO_MODELS_FAILURE:
            version = live[-1] if context.version is None else context.version
            if version in live:
                self._counts.versions[context.model, version].failed.add(1, seconds)

    def count_truncated(self, context: RequestContext, texts: int) -> None:
        if context.counters:
            context.counters.truncated_texts += texts

    def count_batch(self, batch: RequestBatch) -> None:
        counters = self._by_model.get(batch.model)
        if counters is None:
            return
        for job in batch.jobs:
            if not job.has_started:
                counters.queue.observe(batch.started_at - job.queued_at)
                counters.computed.count += 1
            counters.computed.seconds += batch.seconds
        rows = sum([part.rows for part in batch.parts])
        counters.compute.observe(batch.seconds)
        counters.call_rows.observe(rows)
        counters.add_batches(rows, 1, batch.seconds)
        counters.last_call_at = time()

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
        counts = ServerCounters()
        counts.add(self._counts)
        sizes = {(each.name, each.version): each.nbytes for each in self._models.residency}
        return Report(
            counts,
            model_bytes=Counter(sizes),
            queue_bytes=self._queue.used,
            backlog_seconds=self._backlog_seconds(),
            staleness=self._models.leases.staleness(),
            workers=1,
            processes=list(self._process.collect()),
        )

    async def inherit(self, counts: ServerCounters) -> None:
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
        for name, version in counts.versions.keys() - live:
            if not known(name):
                del counts.versions[name, version]
            elif version:
                counts.versions[name, 0].add(counts.versions.pop((name, version)))
        self._last_kept = len(counts.versions)
