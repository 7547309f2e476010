"""Where calls wait for a thread.

There is a lane for each order of cost, with threads of its own, so a call waits only behind calls
of about its own length. Within a lane a model's calls run in order, and models take turns.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol, TypeVar

from sparse8_service.errors import AbandonedError
from sparse8_service.process.executors import CALL_THREADS, LANE_SECONDS, Executor

T = TypeVar("T")
#: Returns once the client has gone. It is called only if work has to wait.
Departure = Callable[[], Awaitable[None]]
# A shorter call takes less to run than to watch.
_WORTH_DROPPING_SECONDS = 1e-4


@dataclass(slots=True, eq=False)
class Call:
    x: Any
    plan: Any
    rows: int
    #: The estimate of what the model's own estimate leaves out.
    extra_seconds: float
    departure: Departure | None
    answer: asyncio.Future[Any]
    #: If not 0, the call runs alone, this many rows at a time.
    rows_a_slice: int = 0
    queued_at: float = field(default_factory=perf_counter)


class Runner(Protocol):
    """What a lane needs of a model."""

    def take(self, backlog: deque[Call]) -> list[Call]:
        """Remove the calls that will run together, which are one or more."""

    def start(self, executor: Executor, calls: list[Call]) -> asyncio.Future[list[Any]]:
        """Each call's result or error."""


class Lanes:
    def __init__(self, executors: Sequence[Executor]) -> None:
        self._lanes = [_Lane(executor) for executor in executors]

    def add(self, runner: Runner, calls: Sequence[tuple[Call, float]]) -> None:
        """Each call comes with its estimated seconds."""
        for call, seconds in calls:
            self._lanes[bisect_left(LANE_SECONDS, seconds)].add(runner, call, seconds)
        for lane in self._lanes:
            lane.advance()


class _Lane:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._backlogs: dict[Runner, deque[Call]] = {}
        self._turns: deque[Runner] = deque()
        self._watches: dict[Call, asyncio.Future[None]] = {}
        self._running = 0

    def add(self, runner: Runner, call: Call, seconds: float) -> None:
        if runner not in self._backlogs:
            self._backlogs[runner] = deque()
            self._turns.append(runner)
        backlog = self._backlogs[runner]
        backlog.append(call)
        if seconds < _WORTH_DROPPING_SECONDS:
            return

        def drop(_: object) -> None:
            if call in self._watches:
                self._watches.pop(call).cancel()
                backlog.remove(call)
                answer([call], [AbandonedError()])

        # A transport tells of a client's departure either way.
        call.answer.add_done_callback(drop)
        watch = asyncio.ensure_future(call.departure()) if call.departure else asyncio.Future()
        watch.add_done_callback(drop)
        self._watches[call] = watch

    def advance(self) -> None:
        while self._turns and self._running < CALL_THREADS:
            runner = self._turns.popleft()
            if self._backlogs[runner]:
                self._start(runner)
            else:
                del self._backlogs[runner]

    def _start(self, runner: Runner) -> None:
        calls = runner.take(self._backlogs[runner])
        for call in calls:
            if call in self._watches:
                self._watches.pop(call).cancel()

        def finish(done: asyncio.Future[list[Any]]) -> None:
            if done.cancelled():  # the server is stopping
                return
            answer(calls, done.result())
            self._running -= 1
            self._turns.append(runner)
            self.advance()

        self._running += 1
        runner.start(self._executor, calls).add_done_callback(finish)


def answer(calls: Sequence[Call], outcomes: Sequence[Any]) -> None:
    for call, outcome in zip(calls, outcomes, strict=True):
        if call.answer.done():
            continue
        if isinstance(outcome, Exception):
            call.answer.set_exception(outcome)
        else:
            call.answer.set_result(outcome)


async def unless_abandoned(job: asyncio.Future[T], departure: Departure) -> T:
    """Wait for an executor's job, which never starts if the client goes first."""
    watch: asyncio.Future[Any] = asyncio.ensure_future(departure())
    try:
        await asyncio.wait([job, watch], return_when=asyncio.FIRST_COMPLETED)
        if not job.done():
            raise AbandonedError
        return job.result()
    finally:
        watch.cancel()
        job.cancel()
