"""A whole ONNX graph that runs in one call."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from sparse8 import formats
from sparse8.advice import option
from sparse8.errors import ParameterError, StateError, TensorError, shown
from sparse8.graph import Graph, passes
from sparse8.graph.analysis.batching import Batching
from sparse8.graph.input_rules import InputRules
from sparse8.kernels.planner import Usage
from sparse8.kernels.threads import THREAD_POOL
from sparse8.onnx_runtime import MemoryLimitError
from sparse8.runtime.immutable import Immutable
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.batches import PaddedBatches, run_rows
from sparse8.runtime.network.compiled import Program, compile_graph
from sparse8.runtime.network.limits import CallBudget, SharedLock
from sparse8.runtime.network.lowering import fuse_operators, lower
from sparse8.runtime.network.peak_memory import PeakMemory
from sparse8.runtime.network.profiling import StepTime, Stopwatch
from sparse8.runtime.network.steps.linear import LinearStep
from sparse8.runtime.network.steps.onnx_runtime import OnnxRuntimeSubgraph
from sparse8.runtime.network.stepwise import StepRunner
from sparse8.spec import values
from sparse8.spec.network import NetworkState
from sparse8.spec.parameters import DYNAMIC_MODES
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

#: For the estimate of a call's time: what a step costs to start, and all steps over the layers.
_SECONDS_A_STEP, _WHOLE_OVER_LAYERS = 5e-6, 1.3
#: For second layouts, over all the layers. It lets a small network have the best for each batch.
_SPARE_BYTES = 2**20


class NetworkPlan(NamedTuple):
    """A checked call on a network."""

    inputs: dict[str, Array]
    outputs: tuple[str, ...]
    dynamic: str
    #: Roughly how many seconds one thread needs. It knows little of ONNX Runtime's share.
    cost: float
    #: Whether axis 0 of each input and output counts samples, none of which affects another.
    independent: bool


class Network(Immutable):
    """An ONNX graph whose int8 linear layers run on our kernels. Threads may share one."""

    __module__ = "sparse8"  # the name that pickles keep

    def __init__(self, state: NetworkState, max_call_bytes: int | None = None) -> None:
        if not isinstance(state, NetworkState):
            raise StateError(f"the state is {shown(state)}; open a network with sparse8.load")
        if max_call_bytes is not None:
            values.integer(max_call_bytes, "max_call_bytes", 1, 2**62, ParameterError)
        self.inputs, self.outputs = state.inputs, state.outputs
        self.dynamic, self.left_out = state.dynamic, MappingProxyType(state.left_out)
        self.metadata, self.card = state.metadata, MappingProxyType(state.metadata.card)
        self.max_call_bytes = max_call_bytes
        self._max_bytes = max_call_bytes or math.inf
        self._stored_graph = Graph.of_network(state)
        graph = self._stored_graph.copy()
        passes.simplify(graph, self._max_bytes)
        _check_types(graph, state)
        self.rules = InputRules(self.inputs, graph)
        self._batching = Batching(graph)
        fuse_operators(graph)
        self.layers = MappingProxyType(_pack_layers(graph, state))
        steps = lower(graph, state, self.layers, self._max_bytes)
        self._padded = _padded_batches(state, self._batching)
        self._program = self._compile(graph, state)

        subgraphs = [step for step in steps if isinstance(step, OnnxRuntimeSubgraph)]
        for subgraph in subgraphs:
            subgraph.session(self._max_bytes)
        constants = graph.constants.arrays
        folded = constants.keys() - self._stored_graph.constants.arrays.keys()
        self.nbytes = (
            self._stored_graph.nbytes
            + sum(constants[name].nbytes for name in folded)
            + sum(layer.nbytes for layer in self.layers.values())
            + sum(subgraph.nbytes for subgraph in subgraphs)
            + (self._program.nbytes if self._program else 0)
        )
        layer_steps = [step for step in steps if isinstance(step, LinearStep)]
        self._is_dynamic = any(step.is_dynamic for step in layer_steps)
        self._seconds_a_row = _WHOLE_OVER_LAYERS * sum(step.seconds_a_row for step in layer_steps)
        self._seconds_a_call = _SECONDS_A_STEP * len(steps)
        self._first_features = self.layers[state.uses[0].layer].in_features
        self._output_names = tuple(spec.name for spec in self.outputs)
        self._steps = StepRunner(steps, constants)
        self._independent_outputs = {
            x for x in self._output_names if self._batching.is_independent([x])
        }
        self._peak_memory = PeakMemory(graph, self._batching, steps)
        self._lock = SharedLock()

    def _compile(self, graph: Graph, state: NetworkState) -> Program | None:
        if not self._padded:
            return compile_graph(graph, state, self.layers, None)
        program = compile_graph(graph, state, self.layers, self._padded.mask)
        return program if program and self._padded.fits(program) else None

    def __call__(
        self, inputs: Any, outputs: Sequence[str] | None = None, dynamic: str | None = None
    ) -> Any:
        """From arrays by name to arrays by name. One array gives one, if there is one output."""
        results = self.execute(self.plan(inputs, outputs, dynamic))
        if len(results) > 1 or isinstance(inputs, Mapping):
            return results
        return next(iter(results.values()))

    def plan(
        self, inputs: Any, outputs: Sequence[str] | None = None, dynamic: str | None = None
    ) -> NetworkPlan:
        """Check a call without running it."""
        if not isinstance(inputs, Mapping):
            if len(self.inputs) > 1:
                known = ", ".join(shown(spec.name) for spec in self.inputs)
                raise TensorError(f"the network has the inputs {known}; give them in a dict")
            inputs = {self.inputs[0].name: inputs}
        names = self._output_names if outputs is None else self._chosen_outputs(outputs)
        if dynamic is not None:
            values.choice(dynamic, option("dynamic"), DYNAMIC_MODES, ParameterError)
            if not self._is_dynamic:
                raise ParameterError(
                    f"{option('dynamic')} is {shown(dynamic)}, which has no effect: no layer of "
                    "this network quantizes its input dynamically"
                )
        arrays = self.rules.check(inputs)
        cost = self._seconds_a_call + self._rows(arrays) * self._seconds_a_row
        dynamic = dynamic or self.dynamic
        return NetworkPlan(
            arrays, names, dynamic, cost, self._is_independent(arrays, names, dynamic)
        )

    def peak_bytes(self, plan: NetworkPlan) -> int:
        """At least how much memory the call's tensors need at once; 0 if shapes don't tell."""
        runs_in_pieces = plan.independent and (self._program or self._padded)
        if runs_in_pieces or len(plan.outputs) < len(self.outputs):
            return 0
        return self._peak_memory.of(plan.inputs)

    def _is_independent(
        self, inputs: dict[str, Array], outputs: Sequence[str], dynamic: str
    ) -> bool:
        if self.metadata.padding_mask:
            return True
        if self._is_dynamic and dynamic == "tensor":
            return False
        if not self._independent_outputs.issuperset(outputs):
            return False
        return len(inputs) == 1 or self._batching.applies_to(inputs)

    def _rows(self, inputs: dict[str, Array]) -> int:
        if self.metadata.padding_mask:
            return int(np.count_nonzero(inputs[self.metadata.padding_mask]))
        # An integer is taken for a token, and floats for the first layer's features.
        rows = 0
        for x in inputs.values():
            has_features = x.dtype.kind == "f" or x.itemsize == 1
            rows = max(rows, x.size // self._first_features if has_features else x.size)
        return rows

    def _chosen_outputs(self, outputs: Any) -> tuple[str, ...]:
        known = ", ".join(map(shown, self._output_names))
        if not isinstance(outputs, list | tuple) or not outputs:
            raise ParameterError(
                f"{option('outputs')} is {shown(outputs)}; it must list some of {known}"
            )
        for name in outputs:
            if not isinstance(name, str) or name not in self._output_names:
                raise ParameterError(f"the output {shown(name)} is unknown; they are {known}")
        return tuple(dict.fromkeys(outputs))

    def execute(
        self,
        plan: NetworkPlan,
        seconds: float | None = None,
        cancelled: threading.Event | None = None,
    ) -> dict[str, Array]:
        """Run a checked call, for at most `seconds`, and only until `cancelled` is set."""
        budget = CallBudget(self._max_bytes, seconds, cancelled)
        if self.max_call_bytes is None:
            return self._execute(plan, budget)
        overlaps = self._lock.overlaps
        try:
            with self._lock.shared():
                return self._execute(plan, budget)
        except MemoryLimitError:
            if self._lock.overlaps == overlaps:
                raise
        # Calls share ONNX Runtime's memory, so another one may have taken it.
        with self._lock.exclusive():
            return self._execute(plan, budget)

    def _execute(
        self, plan: NetworkPlan, budget: CallBudget, watch: Stopwatch | None = None
    ) -> dict[str, Array]:
        budget.start()
        try:
            return self._run_batch(plan, budget, watch)
        except TensorError as error:
            shapes = ", ".join(f"{shown(name)} {list(x.shape)}" for name, x in plan.inputs.items())
            raise TensorError(f"the network cannot run on the inputs {shapes}: {error}") from None
        except MemoryError:
            raise MemoryLimitError.of(math.inf) from None

    def _run_batch(
        self, plan: NetworkPlan, budget: CallBudget, watch: Stopwatch | None
    ) -> dict[str, Array]:
        program = self._program if plan.dynamic == self.dynamic else None
        if program and not self._padded and plan.independent:
            rows = len(next(iter(plan.inputs.values())))
            if outputs := run_rows(program, plan.inputs, rows, budget, watch):
                is_all = plan.outputs == self._output_names
                return outputs if is_all else {name: outputs[name] for name in plan.outputs}
            budget.start()

        def run_steps(inputs: dict[str, Array]) -> dict[str, Array]:
            # No one step of a small model is worth waking threads for.
            THREAD_POOL.threads_for(plan.cost)
            return self._steps.run(inputs, plan.outputs, plan.dynamic, budget, watch)

        if self._padded and (program or self.metadata.padding_mask):
            return self._padded.run(plan.inputs, plan.outputs, program, run_steps, budget, watch)
        return run_steps(plan.inputs)

    def profile(self, inputs: Any, dynamic: str | None = None) -> list[StepTime]:
        """Run one call, and time each of its steps."""
        plan = self.plan(inputs, dynamic=dynamic)
        watch = Stopwatch()
        self._execute(plan, CallBudget(self._max_bytes), watch)
        return list(watch.times.values())

    def to_state(self) -> NetworkState:
        layers = {name: LayerState.parse(layer.to_state()) for name, layer in self.layers.items()}
        return NetworkState(
            self._stored_graph.to_model(), layers, self.dynamic, self.left_out, self.metadata
        )

    def to_safetensors(self) -> bytes:
        """For the client, which does not import the library."""
        state: Any = self.to_state()
        return formats.write(state, "safetensors")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_state(), self.max_call_bytes)

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name for spec in side] for side in (self.inputs, self.outputs))
        return f"Network(inputs={inputs}, outputs={outputs}, layers={len(self.layers)})"


def _check_types(graph: Graph, state: NetworkState) -> None:
    wanted: list[tuple[str, Any]] = [
        (use.input, use.call(state.layers[use.layer]).input_dtype) for use in state.uses
    ]
    for name, dtype in (*wanted, *((spec.name, spec.dtype) for spec in state.outputs)):
        if graph.dtype(name) != np.dtype(dtype).name:
            raise StateError(
                f"{shown(name)} is {graph.dtype(name)}, but the graph takes it for "
                f"{np.dtype(dtype)}"
            )


def _pack_layers(graph: Graph, state: NetworkState) -> dict[str, SparseLinear]:
    """A layer runs on sequences if its input is `[batch, tokens, features]` in every use."""
    has_tokens = state.metadata.padding_mask is not None
    on_samples = {use.layer for use in state.uses if graph.rank(use.input) < 3}
    spare_bytes = _SPARE_BYTES // len(state.layers)
    return {
        name: SparseLinear(layer, _usage=Usage(has_tokens and name not in on_samples, spare_bytes))
        for name, layer in state.layers.items()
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
