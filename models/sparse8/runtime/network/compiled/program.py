"""A compiled graph, and its call on one piece of a batch."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from sparse8.graph.dag import needed_for
from sparse8.kernels.compiler.pointers import CACHE_LINE
from sparse8.kernels.program import interpreter
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.network.compiled.memory_plan import MemoryPlan, phases_of
from sparse8.runtime.network.compiled.tensors import Formula, Rows
from sparse8.runtime.network.compiled.trace import Trace, TracedOutput
from sparse8.runtime.network.limits import OPTIMISM, CallBudget
from sparse8.runtime.network.profiling import Stopwatch
from sparse8.spec.values import Array

#: A longer piece returns to Python after each phase, in case the call must stop.
_UNINTERRUPTED_SECONDS = 0.02
_UNUSED = np.zeros(1, np.int64)


class Piece(NamedTuple):
    """Some samples' tokens, end to end. Where samples are single rows, each is one token."""

    #: By name, token after token.
    inputs: Mapping[str, Array]
    tokens: int
    #: Each sample's tokens, which are at least one; and where each starts, with the end last.
    lengths: Array = _UNUSED
    starts: Array = _UNUSED
    #: Each token's place in its sample.
    positions: Array = _UNUSED
    longest: int = 1

    def distances(self) -> Array:
        return np.arange(1 - self.longest, self.longest)[:, None]


class Program:
    def __init__(self, trace: Trace, outputs: Mapping[str, TracedOutput]) -> None:
        self.outputs = outputs
        buffers: list[Any] = [output.buffer for output in outputs.values()]
        self._steps = needed_for(buffers, trace.steps)  # type: ignore[type-var]
        reads = (x for step in self._steps for x in step.reads if isinstance(x, Formula))
        self._inputs = list(dict.fromkeys(reads))
        self._formulas = _needed(self._inputs, trace.formulas)
        self._given = [*self._inputs, *buffers]
        self._layout = MemoryPlan(phases_of(self._steps), self._given)
        self._give, self._run_phases = interpreter.give.call, interpreter.run_phases.call

        operations = [step.operation for step in self._steps]
        sizes = [each.scratch_bytes for each in operations if each.scratch_bytes]
        self._scratch_bytes = lru_cache(maxsize=512)(partial(_scratch_bytes, sizes))
        self._formula_row_bytes = sum(8 * formula.width for formula in self._formulas)
        self._seconds_a_pair = sum(each.seconds_a_pair for each in operations)
        self.seconds_a_token, self._seconds_a_sample = (
            sum(step.operation.seconds_a_row for step in self._steps if step.writes[0].rows == rows)
            for rows in (Rows.TOKEN, Rows.SAMPLE)
        )
        copies = {
            id(x): x.nbytes for each in operations if each.owns_constants for x in each.constants
        }
        self.nbytes = sum(copies.values())

    @cached_property
    def _step_by_step(self) -> MemoryPlan:
        return MemoryPlan([[step] for step in self._steps], self._given)

    def run(
        self, piece: Piece, outputs: list[Array], budget: CallBudget, watch: Stopwatch | None
    ) -> bool:
        """Fills `outputs`, which have packed rows. False if an id or a value was out of range."""
        layout = self._step_by_step if watch else self._layout
        _, tokens, lengths, starts, _, longest = piece
        samples = len(lengths)
        seconds = samples * self._seconds_a_sample + tokens * self.seconds_a_token
        seconds += tokens * longest / 2 * self._seconds_a_pair
        threads = THREAD_POOL.threads_for(seconds)
        scratch = self._scratch_bytes(longest)
        nbytes = layout.memory_bytes(tokens, threads, scratch)
        if budget.is_limited:
            budget.require(nbytes + 2 * tokens * self._formula_row_bytes)

        found: dict[Formula, Array] = {}
        try:
            for formula in self._formulas:
                found[formula] = formula.function(piece, *map(found.get, formula.operands))
        except IndexError:
            return False
        memory = np.empty(nbytes, np.uint8)
        for index, array in enumerate((*map(found.get, self._inputs), *outputs)):
            self._give(memory, index, array)
        arguments = memory, scratch, starts, samples, tokens, longest, THREAD_POOL.mailbox, threads
        if not (watch or (budget.may_stop and seconds > _UNINTERRUPTED_SECONDS)):
            return not self._run_phases(layout.record, 0, len(layout.phases), *arguments)

        if watch:
            watch.lap(self, "packing", "ids, positions and lengths")
        pairs = int(lengths @ lengths)
        for index, (step, *_) in enumerate(layout.phases):
            budget.require(0, pairs * step.operation.seconds_a_pair / threads / OPTIMISM)
            if self._run_phases(layout.record, index, index + 1, *arguments):
                return False
            if watch:
                watch.lap(step.writes, step.operation.kind, step.name)
        return True


def _scratch_bytes(sizes: list[Callable[[int], int]], longest: int) -> int:
    most = max((size(longest) for size in sizes), default=0)
    return most + -most % CACHE_LINE


def _needed(wanted: list[Formula], formulas: list[Formula]) -> list[Formula]:
    needed = set(wanted)
    for formula in reversed(formulas):
        if formula in needed:
            needed.update(formula.operands)
    return [formula for formula in formulas if formula in needed]
