"""The memory that a call's tensors need at once, from the shapes of its inputs alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from sparse8.graph import Graph
from sparse8.graph.analysis.batching import BATCH, TOKENS, Batching
from sparse8.graph.analysis.batching.facts import coefficient
from sparse8.runtime.network.steps.step import Step
from sparse8.spec.values import Array

#: A size in bytes as a polynomial: by the powers of the batch and of the tokens, their factor.
_Polynomial = Counter[tuple[int, int]]


class PeakMemory:
    """A lower bound: it leaves out tensors of unknown shape, and those inside a step."""

    def __init__(self, graph: Graph, batching: Batching, steps: Sequence[Step]) -> None:
        self._batching = batching
        last_reader = {name: step for step in steps for name in step.reads}
        live: dict[str, _Polynomial] = {}
        total: _Polynomial = Counter()
        #: What is live after each step.
        self._totals: set[frozenset[tuple[tuple[int, int], int]]] = set()
        for step in steps:
            for name in step.writes:
                live[name] = _bytes_of(graph, batching, name)
                total += live[name]
            self._totals.add(frozenset(total.items()))
            for name in (*step.reads, *step.writes):
                if last_reader.get(name, step) is step and name not in graph.outputs:
                    total -= live.pop(name, Counter())

    def of(self, inputs: Mapping[str, Array]) -> int:
        """For a call that asks for every output."""
        if not self._batching.facts or not self._batching.applies_to(inputs):
            return 0
        batch = len(next(iter(inputs.values())))
        tokens = next((inputs[name].shape[1] for name in self._batching.token_inputs), 0)
        return max(
            sum(factor * batch**rows * tokens**length for (rows, length), factor in total)
            for total in self._totals
        )


def _bytes_of(graph: Graph, batching: Batching, name: str) -> _Polynomial:
    facts = batching.facts.get(name)
    if facts and set(facts.symbols) <= {BATCH, TOKENS}:
        with suppress(TypeError):  # it is not a tensor of one of NumPy's types
            size = np.dtype(graph.dtype(name)).itemsize * math.prod(map(coefficient, facts.shape))
            return Counter({(facts.symbols.count(BATCH), facts.symbols.count(TOKENS)): size})
    return Counter()
