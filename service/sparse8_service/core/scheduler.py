"""Decides where each call runs, and merges the calls that are waiting for the same model.

Requests that arrive in one turn of the event loop are dispatched together at the end of that turn,
so nothing ever waits for company. If they are short, they run on the loop, which saves two thread
hops. Otherwise they join the model's backlog, which a thread works through one call at a time.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from time import perf_counter

from sparse8.runtime import Model, Plan
from sparse8.spec import Array
from sparse8_service.core.metrics import Metrics
from sparse8_service.process.executors import Executor

# The most kernel time that one turn of the event loop takes on.
LOOP_SECONDS = 0.002
# Past this, merging saves nothing more and only delays the first answer.
MERGED_SECONDS = 0.05


@dataclass(slots=True)
class _Waiting:
    x: Array
    plan: Plan
    rows: int
    queued_at: float
    answer: asyncio.Future[Array]


class Scheduler:
    def __init__(self, executor: Executor, metrics: Metrics) -> None:
        self._executor = executor
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._arrivals: dict[Model, list[_Waiting]] = {}
        self._backlogs: dict[Model, deque[_Waiting]] = {}

    def submit(self, model: Model, x: Array, plan: Plan, rows: int) -> asyncio.Future[Array]:
        if not self._arrivals:
            self._loop.call_soon(self._dispatch)
        call = _Waiting(x, plan, rows, perf_counter(), self._loop.create_future())
        self._arrivals.setdefault(model, []).append(call)
        return call.answer

    def _dispatch(self) -> None:
        arrivals, self._arrivals = self._arrivals, {}
        allowance = LOOP_SECONDS
        for model, calls in arrivals.items():
            cost = model.cost(sum(call.rows for call in calls))
            if cost <= allowance:
                allowance -= cost
                _answer(calls, self._execute(model, calls))
            elif model in self._backlogs:
                self._backlogs[model].extend(calls)
            else:
                self._backlogs[model] = deque(calls)
                self._work_through(model)

    def _work_through(self, model: Model) -> None:
        backlog = self._backlogs[model]
        if not backlog:
            del self._backlogs[model]
            return
        calls = [backlog.popleft()]
        rows = calls[0].rows
        while backlog and model.cost(rows + backlog[0].rows) <= MERGED_SECONDS:
            rows += backlog[0].rows
            calls.append(backlog.popleft())

        def finish(done: asyncio.Future[list[Array | Exception]]) -> None:
            _answer(calls, done.result())
            self._work_through(model)

        self._executor.submit(self._execute, model, calls).add_done_callback(finish)

    def _execute(self, model: Model, calls: list[_Waiting]) -> list[Array | Exception]:
        started = perf_counter()
        outcomes: list[Array | Exception]
        try:
            if len(calls) == 1:
                outcomes = [model.execute(calls[0].x, calls[0].plan)]
            else:
                outcomes = [*model.execute_merged([(call.x, call.plan) for call in calls])]
        except Exception as error:
            outcomes = [error] * len(calls)
        self._metrics.compute_seconds.observe(perf_counter() - started)
        self._metrics.call_rows.observe(sum(call.rows for call in calls))
        for call in calls:
            self._metrics.queue_seconds.observe(started - call.queued_at)
        return outcomes


def _answer(calls: list[_Waiting], outcomes: list[Array | Exception]) -> None:
    for call, outcome in zip(calls, outcomes, strict=True):
        if call.answer.cancelled():
            continue
        if isinstance(outcome, Exception):
            call.answer.set_exception(outcome)
        else:
            call.answer.set_result(outcome)
