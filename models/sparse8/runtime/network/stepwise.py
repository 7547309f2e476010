"""Runs any graph, one step at a time from Python."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from sparse8.graph.dag import needed_for
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.profiling import Stopwatch
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.spec.values import Array


class _Schedule(NamedTuple):
    """How to make some of the outputs."""

    #: Each with the tensors that nothing reads after it.
    steps: list[tuple[Step, list[str]]]
    constants: Tensors
    #: The outputs that the caller can have without a copy.
    fresh: set[str]


class StepRunner:
    def __init__(self, steps: list[Step], constants: Tensors) -> None:
        self._schedule = lru_cache(maxsize=16)(partial(_schedule, steps, constants))

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: tuple[str, ...],
        dynamic: str,
        budget: CallBudget,
        watch: Stopwatch | None,
    ) -> dict[str, Array]:
        schedule, is_limited = self._schedule(outputs), budget.is_limited
        tensors = {**schedule.constants, **inputs}
        for step, finished in schedule.steps:
            step.run(tensors, dynamic, budget)
            if is_limited:
                budget.account({name: tensors[name] for name in step.writes}, finished)
            for name in finished:
                del tensors[name]
            if watch:
                watch.lap(step, step.kind, step.name)
        if is_limited:
            budget.account({}, outputs)
        return {
            name: tensors[name] if name in schedule.fresh else np.array(tensors[name], order="C")
            for name in outputs
        }


def _schedule(steps: list[Step], constants: Tensors, outputs: tuple[str, ...]) -> _Schedule:
    live, schedule = set(outputs), []
    for step in reversed(needed_for(outputs, steps)):
        schedule.append((step, [name for name in (*step.reads, *step.writes) if name not in live]))
        live.update(step.reads)
    fresh = {name for step, _ in schedule if step.writes_fresh_arrays for name in step.writes}
    return _Schedule(
        schedule[::-1], {name: constants[name] for name in live & constants.keys()}, fresh
    )
