"""Runs a checked call on one graph, or on the two graphs of a cascade."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sparse8.errors import StateError, shown
from sparse8.graph import Graph, passes
from sparse8.graph.analysis.batching import Batching
from sparse8.graph.cascade import Cascade, margins
from sparse8.graph.input_rules import InputRules
from sparse8.kernels.planner import Usage
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.batches import Arrays, PaddedBatches, run_rows
from sparse8.runtime.network.compiled import Program, compile_graph
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.lowering import fuse_operators, lower
from sparse8.runtime.network.peak_memory import PeakMemory
from sparse8.runtime.network.profiling import Stopwatch
from sparse8.runtime.network.steps.linear import LinearStep
from sparse8.runtime.network.steps.onnx_runtime import OnnxRuntimeSubgraph
from sparse8.runtime.network.stepwise import StepRunner
from sparse8.spec.network import LayerUse, NetworkState

#: For the estimate of a call's time: what a step costs to start, and all steps over the layers.
_SECONDS_A_STEP, _WHOLE_OVER_LAYERS = 5e-6, 1.3
#: For second layouts, over all the layers. It lets a small network have the best for each batch.
_SPARE_BYTES = 2**20


class NetworkPlan(NamedTuple):
    """A checked call on a network."""

    inputs: Arrays
    outputs: tuple[str, ...]
    dynamic: str
    #: Roughly how many seconds one thread needs. It knows little of ONNX Runtime's share.
    cost: float
    #: Whether axis 0 of each input and output counts samples, none of which affects another.
    independent: bool


class GraphRunner:
    """As one compiled program if it can, or else step by step. It leaves `stored` as it is."""

    def __init__(self, stored: Graph, state: NetworkState, max_bytes: float) -> None:
        graph = stored.copy()
        passes.simplify(graph, max_bytes)
        uses = [use for use in state.uses if use.output in stored.producers]
        _check_types(graph, state, uses)
        self.rules = InputRules(state.inputs, graph)
        self.batching = Batching(graph)
        fuse_operators(graph)
        self.layers = _pack_layers(graph, state, uses)
        steps = lower(graph, state, self.layers, max_bytes)
        self._padded = _padded_batches(state, self.batching)
        self._program = self._compile(graph, state)
        self._dynamic, self._mask = state.dynamic, state.metadata.padding_mask
        self._output_names = tuple(spec.name for spec in state.outputs)
        #: Of each output, as inferred: None for a free dimension.
        self.output_shapes = [
            tuple(size if isinstance(size, int) else None for size in graph.shape(name))
            for name in self._output_names
        ]

        subgraphs = [step for step in steps if isinstance(step, OnnxRuntimeSubgraph)]
        for subgraph in subgraphs:
            subgraph.session(max_bytes)
        constants = graph.constants.arrays
        folded = constants.keys() - stored.constants.arrays.keys()
        #: Beyond the stored graph's.
        self.nbytes = (
            sum(constants[name].nbytes for name in folded)
            + sum(layer.nbytes for layer in self.layers.values())
            + sum(subgraph.nbytes for subgraph in subgraphs)
            + (self._program.nbytes if self._program else 0)
        )
        layer_steps = [step for step in steps if isinstance(step, LinearStep)]
        self.is_dynamic = any(step.is_dynamic for step in layer_steps)
        self.seconds_a_row = _WHOLE_OVER_LAYERS * sum(step.seconds_a_row for step in layer_steps)
        self.seconds_a_call = _SECONDS_A_STEP * len(steps)
        self._steps = StepRunner(steps, constants)
        self._peak_memory = PeakMemory(graph, self.batching, steps)

    def _compile(self, graph: Graph, state: NetworkState) -> Program | None:
        if not self._padded:
            return compile_graph(graph, state, self.layers, None)
        program = compile_graph(graph, state, self.layers, self._padded.mask)
        return program if program and self._padded.fits(program) else None

    def peak_bytes(self, plan: NetworkPlan) -> int:
        runs_in_pieces = plan.independent and (self._program or self._padded)
        if runs_in_pieces or len(plan.outputs) < len(self._output_names):
            return 0
        return self._peak_memory.of(plan.inputs)

    def run(self, plan: NetworkPlan, budget: CallBudget, watch: Stopwatch | None) -> Arrays:
        program = self._program if plan.dynamic == self._dynamic else None
        if program and not self._padded and plan.independent:
            rows = len(next(iter(plan.inputs.values())))
            if outputs := run_rows(program, plan.inputs, rows, budget, watch):
                is_all = plan.outputs == self._output_names
                return outputs if is_all else {name: outputs[name] for name in plan.outputs}
            budget.start()

        def run_steps(inputs: Arrays) -> Arrays:
            # No one step of a small model is worth waking threads for.
            THREAD_POOL.threads_for(plan.cost)
            return self._steps.run(inputs, plan.outputs, plan.dynamic, budget, watch)

        if self._padded and (program or self._mask):
            return self._padded.run(plan.inputs, plan.outputs, program, run_steps, budget, watch)
        return run_steps(plan.inputs)


class CascadeRunner(GraphRunner):
    """Runs the second model only on the close calls. Its estimate of time is for the worst case."""

    def __init__(self, cascade: Cascade, state: NetworkState, max_bytes: float) -> None:
        super().__init__(cascade.first, state, max_bytes)
        self._second = second = GraphRunner(cascade.second, state, max_bytes)
        self._least_margin = cascade.least_margin
        #: If so, the graph's `Where` broadcasts, and does more than choose.
        self.broadcasts = any(
            shape not in ((), state.outputs[0].shape)
            for shape in (*self.output_shapes, *second.output_shapes)
        )
        self.layers = second.layers | self.layers
        self.nbytes += second.nbytes
        self.is_dynamic |= second.is_dynamic
        self.seconds_a_row += second.seconds_a_row
        self.seconds_a_call += second.seconds_a_call

    def run(self, plan: NetworkPlan, budget: CallBudget, watch: Stopwatch | None) -> Arrays:
        assert self._mask
        ((name, scores),) = super().run(plan, budget, watch).items()
        close = np.flatnonzero(margins(scores, plan.inputs[self._mask]) < self._least_margin)
        if len(close):
            again = plan._replace(inputs={each: x[close] for each, x in plan.inputs.items()})
            scores[close] = self._second.run(again, budget, watch)[name]
        return {name: scores}


def _check_types(graph: Graph, state: NetworkState, uses: list[LayerUse]) -> None:
    wanted: list[tuple[str, Any]] = [
        (use.input, use.call(state.layers[use.layer]).input_dtype) for use in uses
    ]
    for name, dtype in (*wanted, *((spec.name, spec.dtype) for spec in state.outputs)):
        if graph.dtype(name) != np.dtype(dtype).name:
            raise StateError(
                f"{shown(name)} is {graph.dtype(name)}, but the graph takes it for "
                f"{np.dtype(dtype)}"
            )


def _pack_layers(
    graph: Graph, state: NetworkState, uses: list[LayerUse]
) -> dict[str, SparseLinear]:
    """A layer runs on sequences if its input is `[batch, tokens, features]` in every use."""
    has_tokens, used = state.metadata.padding_mask is not None, {use.layer for use in uses}
    on_samples = {use.layer for use in uses if graph.rank(use.input) < 3}
    spare_bytes = _SPARE_BYTES // len(state.layers)
    return {
        name: SparseLinear(layer, _usage=Usage(has_tokens and name not in on_samples, spare_bytes))
        for name, layer in state.layers.items()
        if name in used
    }


def _padded_batches(state: NetworkState, batching: Batching) -> PaddedBatches | None:
    """With the mask that the model stores, or else with one whose padding no output shows."""
    if state.metadata.padding_mask is not None:
        return PaddedBatches(state, state.metadata.padding_mask)
    padding = batching.padding if state.dynamic == "row" else None
    if padding and padding.value == 0 and padding.is_invisible(x.name for x in state.outputs):
        with suppress(StateError):
            return PaddedBatches(state, padding.mask)
    return None
