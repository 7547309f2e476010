"""One queue for all inference, with one budget: the seconds of work that a request may wait for.

It is round-robin fair queuing (https://www.rfc-editor.org/rfc/rfc970). A *flow* is the waiting
requests for one model that are of about one size. Flows take turns, and a turn is one batch:
several small requests merged, or one slice of a large request. Batching adds no delay, because it
merges only requests that are already waiting.
"""

import asyncio
import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from sparse8.errors import option
from sparse8_service.core.inference.jobs import InferenceJob, RequestBatch
from sparse8_service.core.inference.latency_estimator import Slowdown, Slowdowns
from sparse8_service.errors import NotAdmittedError, OverloadedError
from sparse8_service.process.executors import LONG_CALLS, Executor
from sparse8_service.registry.models.interface import CallPlan, PackedModel, Tensors

#: The most kernel time that one pass of the event loop takes on, to save two thread hops.
LOOP_SECONDS = 0.002
#: The length of a turn. A longer batch would be no more efficient, and would delay the others.
BATCH_SECONDS = 0.025
#: The next flow does not wait for a batch that takes longer than this, but runs beside it.
LONG_SECONDS = 2 * BATCH_SECONDS
#: The costs that part one size of request from the next.
_SIZE_CLASSES = 0.01, 0.1, 1.0
#: Admission allows for estimates that are this much too low.
_MARGIN = 1.15
#: A request runs this long before its speed is trusted to refuse it, as first calls are slow.
_TRIAL_SECONDS = 0.5

_FlowKey = tuple[PackedModel, int]


class _Flow:
    def __init__(self, key: _FlowKey, slowdown: Slowdown) -> None:
        self.key = key
        self.slowdown = slowdown
        #: In order of arrival, with those that are running.
        self.jobs: dict[InferenceJob, None] = {}
        self.cost = 0.0
        self.running: RequestBatch | None = None

    def backlog_seconds(self, now: float) -> float:
        seconds = self.cost * self.slowdown.factor
        if batch := self.running:
            seconds -= min(now - batch.started_at, sum(batch.costs) * self.slowdown.factor)
        return max(seconds, 0)

    def next_batch(self) -> RequestBatch:
        batch = RequestBatch(self.key[0], threading.Event())
        room = max_cost = BATCH_SECONDS / self.slowdown.factor
        for job in self.jobs:
            if job.result.done():
                continue
            part, cost = job.next_part(max_cost)
            if batch.parts and (cost > room or not _can_merge(batch.parts[0], part)):
                break
            batch.add(job, part, cost)
            room -= cost
        return batch

    def remove(self, job: InferenceJob) -> None:
        if job in self.jobs:
            del self.jobs[job]
            self.cost -= job.cost


class Scheduler:
    def __init__(
        self, executor: Executor, max_queue_seconds: float, count: Callable[[RequestBatch], None]
    ) -> None:
        self._executor = executor
        self._max_queue_seconds = max_queue_seconds
        self._count = count
        self._loop = asyncio.get_running_loop()
        self._slowdowns = Slowdowns()
        self._arrivals: dict[PackedModel, list[InferenceJob]] = {}
        #: In the order of their turns.
        self._flows: dict[_FlowKey, _Flow] = {}
        #: The batch that the next one waits for.
        self._turn: RequestBatch | None = None
        self._running = 0

    def submit(
        self, model: PackedModel, plans: Sequence[CallPlan], deadline: float = math.inf
    ) -> asyncio.Future[list[Tensors]]:
        """Each plan's outputs. The requests of one pass of the event loop are handled together."""
        if not self._arrivals:
            self._loop.call_soon(self._dispatch)
        job = InferenceJob(model, plans, deadline)
        self._arrivals.setdefault(model, []).append(job)
        return job.result

    def backlog_seconds(self) -> float:
        now = monotonic()
        return sum(flow.backlog_seconds(now) for flow in self._flows.values())

    def _dispatch(self) -> None:
        arrivals, self._arrivals = self._arrivals, {}
        allowance = LOOP_SECONDS
        for model, jobs in arrivals.items():
            if (cost := _cost_on_loop(model, jobs)) <= allowance:
                allowance -= cost
                self._run_on_loop(model, jobs)
            else:
                for job in jobs:
                    self._enqueue(job)
        if self._flows:
            self._advance()

    def _run_on_loop(self, model: PackedModel, jobs: list[InferenceJob]) -> None:
        batch = RequestBatch(model)
        for job in jobs:
            batch.add(job, job.plans[0])
        batch.run()
        self._count(batch)
        batch.answer()

    def _enqueue(self, job: InferenceJob) -> None:
        job.cost = sum(job.model.cost([plan]) for plan in job.plans)
        key = job.model, bisect_left(_SIZE_CLASSES, job.cost)
        flow = self._flows.get(key) or _Flow(key, self._slowdowns.of(*key))
        # An idle server tries anything. So an estimate that is too high gets corrected.
        if self._flows and (refusal := self._refusal(job, flow)):
            return job.fail(refusal)
        self._flows[key] = flow
        flow.jobs[job] = None
        flow.cost += job.cost
        latest_start = job.deadline - monotonic() - job.cost * flow.slowdown.factor
        patience = min(self._max_queue_seconds, latest_start)
        job.expiry = self._loop.call_later(patience, self._expire, job)
        job.result.add_done_callback(partial(self._forget, flow, job))

    def _refusal(self, job: InferenceJob, flow: _Flow) -> OverloadedError | None:
        now = monotonic()
        others = [each.backlog_seconds(now) for each in self._flows.values() if each is not flow]

        def seconds_until(own_work: float) -> float:
            """While a flow does this much work, each other one does as much, if it has it."""
            return own_work + sum(min(own_work, seconds) for seconds in others)

        ahead = flow.backlog_seconds(now)
        needed = seconds_until(ahead + job.cost * flow.slowdown.factor)
        return self.refusal(seconds_until(ahead), needed, job.deadline)

    def refusal(self, wait: float, needed: float, deadline: float) -> NotAdmittedError | None:
        """For a request that would start after `wait` seconds, and end after `needed`."""
        if _MARGIN * wait > self._max_queue_seconds:
            message = (
                f"this request would wait about {wait:.3g} s, and {option('max_queue_seconds')} "
                f"is {self._max_queue_seconds:g}; try again when its queue is shorter"
            )
        elif _MARGIN * needed > (allowed := deadline - monotonic()):
            message = (
                f"this request would take about {needed:.3g} s, and its deadline is in "
                f"{max(0, allowed):.3g} s; try again shortly"
            )
        else:
            return None
        return NotAdmittedError(message, wait, needed)

    def _expire(self, job: InferenceJob) -> None:
        waited = monotonic() - job.queued_at
        cause = "its deadline" if waited < self._max_queue_seconds - 0.01 else None
        job.fail(
            OverloadedError(
                f"the server is busy: this request waited {waited:.3g} s, which is all that "
                f"{cause or option('max_queue_seconds')} allows; try again shortly",
                retry_after=min(self.backlog_seconds(), self._max_queue_seconds),
            )
        )

    def _forget(self, flow: _Flow, job: InferenceJob, _: object) -> None:
        """A job has its answer or its error, or its client has left."""
        _stop_expiry(job)
        flow.remove(job)
        if batch := flow.running:
            if batch.cancelled and all(each.result.done() for each in batch.jobs):
                batch.cancelled.set()
        elif not flow.jobs and self._flows.get(flow.key) is flow:
            del self._flows[flow.key]

    def _advance(self) -> None:
        for flow in self._flows.values():
            if self._turn:
                return
            if flow.running or not (batch := flow.next_batch()).jobs:
                continue
            if sum(batch.costs) * flow.slowdown.factor <= LONG_SECONDS:
                self._turn = batch
                self._start(flow, batch)
            elif self._running < LONG_CALLS:
                self._start(flow, batch)

    def _start(self, flow: _Flow, batch: RequestBatch) -> None:
        flow.running = batch
        self._running += 1
        for job in batch.jobs:
            _stop_expiry(job)
        timers = [self._loop.call_later(LONG_SECONDS, self._end_turn, batch)]
        if batch.max_seconds < math.inf:
            # A network looks at the clock only between operators, and one of those may be long.
            timers.append(self._loop.call_later(batch.max_seconds, _time_out, batch))
        done = self._executor.submit(batch.run)
        done.add_done_callback(partial(self._finish, flow, batch, timers))

    def _end_turn(self, batch: RequestBatch) -> None:
        if self._turn is batch:
            self._turn = None
        self._advance()

    def _finish(
        self,
        flow: _Flow,
        batch: RequestBatch,
        timers: list[asyncio.TimerHandle],
        done: asyncio.Future[None],
    ) -> None:
        for timer in timers:
            timer.cancel()
        if done.cancelled():  # the server is stopping
            return
        flow.running = None
        self._running -= 1
        if not batch.errors:
            flow.slowdown.observe(batch.seconds, sum(batch.costs))
        self._count(batch)
        batch.answer()
        for job, cost in zip(batch.jobs, batch.costs, strict=True):
            if job.result.done():
                flow.remove(job)
            else:
                job.cost -= cost
                flow.cost -= cost
                _refuse_if_hopeless(job, flow.slowdown)
        del self._flows[flow.key]
        if flow.jobs:
            self._flows[flow.key] = flow
        self._end_turn(batch)


def _can_merge(first: CallPlan, other: CallPlan) -> bool:
    return first.merge_key is not None and first.merge_key == other.merge_key


def _cost_on_loop(model: PackedModel, jobs: list[InferenceJob]) -> float:
    """Infinite unless the jobs are one batch whose time is known."""
    plans = [plan for job in jobs for plan in job.plans if _can_merge(jobs[0].plans[0], plan)]
    return model.cost(plans) if model.has_exact_cost and len(plans) == len(jobs) else math.inf


def _stop_expiry(job: InferenceJob) -> None:
    if job.expiry:
        job.expiry.cancel()
        job.expiry = None


def _time_out(batch: RequestBatch) -> None:
    for job in batch.jobs:
        job.fail(job.too_slow())


def _refuse_if_hopeless(job: InferenceJob, slowdown: Slowdown) -> None:
    """Between two slices: stop now if even the best speed so far would not end within the limit."""
    if job.is_within_a_plan and job.plan_seconds >= _TRIAL_SECONDS:
        cost = job.plan_cost_left()
        if job.plan_seconds + cost * slowdown.lowest > job.model.max_call_seconds:
            job.fail(job.too_slow(job.plan_seconds + cost * slowdown.factor))
