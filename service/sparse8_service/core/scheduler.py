"""Decides where each call runs, and merges the calls that are waiting for the same chain.

Requests that arrive in one turn of the event loop are dispatched together at the end of that turn,
so nothing ever waits for company. If they are short, they run on the loop, which saves two thread
hops. Otherwise they wait in a lane. A network's calls always do, and never merge.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

from sparse8.errors import LimitError, TimeLimitError
from sparse8.runtime import Model, Network, NetworkPlan, Plan
from sparse8.spec import Array
from sparse8_service.core.lanes import Call, Departure, Lanes, answer
from sparse8_service.core.metrics import Metrics
from sparse8_service.core.slices import execute_in_slices
from sparse8_service.process.executors import Executor

# The most kernel time that one turn of the event loop takes on.
LOOP_SECONDS = 0.002
# Past this, merging saves nothing more and only delays the first answer.
MERGED_SECONDS = 0.05


class Scheduler:
    def __init__(self, executors: Sequence[Executor], metrics: Metrics) -> None:
        self._lanes = Lanes(executors)
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._arrivals: dict[Model, list[Call]] = {}
        #: Each network's last time over its estimate, which knows little of ONNX Runtime's share.
        self._slowness: WeakKeyDictionary[Network, float] = WeakKeyDictionary()

    def submit(
        self,
        model: Model,
        x: Array,
        plan: Plan,
        rows: int,
        cast_seconds: float = 0.0,
        departure: Departure | None = None,
        rows_a_slice: int = 0,
    ) -> asyncio.Future[Array]:
        if not self._arrivals:
            self._loop.call_soon(self._dispatch)
        call = Call(
            x, plan, rows, cast_seconds, departure, self._loop.create_future(), rows_a_slice
        )
        self._arrivals.setdefault(model, []).append(call)
        return call.answer

    def submit_network(
        self, network: Network, plan: NetworkPlan, seconds: float, departure: Departure | None
    ) -> asyncio.Future[dict[str, Array]]:
        """`seconds` limits the call's own time, without its wait."""
        call = Call(None, plan, 1, 0.0, departure, self._loop.create_future())
        runner = _NetworkRunner(network, seconds, self._metrics, self._slowness)
        self._lanes.add(runner, [(call, plan.cost * self._slowness.get(network, 1.0))])
        return call.answer

    def _dispatch(self) -> None:
        arrivals, self._arrivals = self._arrivals, {}
        allowance = LOOP_SECONDS
        for model, calls in arrivals.items():
            cost = _cost(model, calls)
            if cost <= allowance:
                allowance -= cost
                answer(calls, _execute(model, calls, self._metrics))
            else:
                costed = [(call, _cost(model, [call])) for call in calls]
                self._lanes.add(_ChainRunner(model, self._metrics), costed)


def _cost(model: Model, calls: list[Call]) -> float:
    rows, extra_seconds = 0, 0.0
    for call in calls:
        rows += call.rows
        extra_seconds += call.extra_seconds
    return model.cost(rows) + extra_seconds


def _execute(model: Model, calls: list[Call], metrics: Metrics) -> list[Array | Exception]:
    started = perf_counter()
    outcomes: list[Array | Exception]
    try:
        first = calls[0]
        if len(calls) > 1:
            outcomes = [*model.execute_merged([(call.x, call.plan) for call in calls])]
        elif first.rows_a_slice:
            outcomes = [execute_in_slices(model, first.x, first.plan, first.rows_a_slice)]
        else:
            outcomes = [model.execute(first.x, first.plan)]
    except Exception as error:
        outcomes = [error] * len(calls)
    metrics.count_call(model, calls, started, perf_counter() - started)
    return outcomes


@dataclass(frozen=True)
class _ChainRunner:
    model: Model
    metrics: Metrics

    def take(self, backlog: deque[Call]) -> list[Call]:
        calls = [backlog.popleft()]
        rows, extra_seconds = calls[0].rows, calls[0].extra_seconds
        while backlog and not (calls[0].rows_a_slice or backlog[0].rows_a_slice):
            rows += backlog[0].rows
            extra_seconds += backlog[0].extra_seconds
            if self.model.cost(rows) + extra_seconds > MERGED_SECONDS:
                break
            calls.append(backlog.popleft())
        return calls

    def start(self, executor: Executor, calls: list[Call]) -> asyncio.Future[list[Any]]:
        return executor.submit(_execute, self.model, calls, self.metrics)


@dataclass(frozen=True)
class _NetworkRunner:
    network: Network
    seconds: float
    metrics: Metrics
    slowness: WeakKeyDictionary[Network, float] = field(compare=False)

    def take(self, backlog: deque[Call]) -> list[Call]:
        return [backlog.popleft()]

    def start(self, executor: Executor, calls: list[Call]) -> asyncio.Future[list[Any]]:
        # The network looks at the clock only between operators, and one of those may be long.
        timer = asyncio.get_running_loop().call_later(
            self.seconds, lambda: answer(calls, [self._too_slow()])
        )
        done = executor.submit(self._execute, *calls)
        done.add_done_callback(lambda _: timer.cancel())
        return done

    def _execute(self, call: Call) -> list[Any]:
        started = perf_counter()
        outcome: dict[str, Array] | Exception
        try:
            outcome = self.network.execute(call.plan, self.seconds)
        except TimeLimitError:
            outcome = self._too_slow()
        except LimitError as error:
            outcome = LimitError(f"{error}, which max_call_bytes sets")
        except Exception as error:
            outcome = error
        seconds = perf_counter() - started
        self.slowness[self.network] = max(1.0, seconds / call.plan.cost)
        self.metrics.count_call(self.network, [call], started, seconds)
        return [outcome]

    def _too_slow(self) -> TimeLimitError:
        return TimeLimitError(
            f"the call needs more than the {self.seconds:g} s that max_call_seconds allows; "
            "send smaller inputs"
        )
