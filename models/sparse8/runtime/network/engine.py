"""A whole ONNX graph that runs in one call."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from time import perf_counter
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from sparse8 import formats
from sparse8.advice import option
from sparse8.errors import ParameterError, StateError, TensorError, shown
from sparse8.graph import Graph, passes
from sparse8.graph.analysis.batching import Batching
from sparse8.graph.dag import needed_for
from sparse8.graph.input_rules import InputRules
from sparse8.kernels.threads import THREAD_POOL
from sparse8.onnx_runtime import MemoryLimitError
from sparse8.runtime.immutable import Immutable
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.limits import CallBudget, SharedLock
from sparse8.runtime.network.lowering import fuse_operators, lower
from sparse8.runtime.network.steps.linear import LinearStep
from sparse8.runtime.network.steps.onnx_runtime import OnnxRuntimeSubgraph
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.spec import values
from sparse8.spec.network import NetworkState
from sparse8.spec.parameters import DYNAMIC_MODES
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

#: For the estimate of a call's time: what a step costs to start, and all steps over the layers.
_SECONDS_A_STEP, _WHOLE_OVER_LAYERS = 5e-6, 1.3


@dataclass(frozen=True, slots=True)
class NetworkPlan:
    """A checked call on a network."""

    inputs: dict[str, Array]
    outputs: tuple[str, ...]
    dynamic: str
    #: Roughly how many seconds one thread needs. It knows little of ONNX Runtime's share.
    cost: float
    #: Whether axis 0 of each input and output counts samples, none of which affects another.
    independent: bool


class StepTime(NamedTuple):
    kind: str
    name: str
    seconds: float


class _Program(NamedTuple):
    """How to make some of the outputs."""

    #: Each with the tensors that nothing reads after it.
    steps: list[tuple[Step, list[str]]]
    constants: Tensors
    #: The outputs that the caller can have without a copy.
    fresh: set[str]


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
        self.layers = MappingProxyType(
            {name: SparseLinear(it) for name, it in state.layers.items()}
        )
        steps = lower(graph, state, self.layers, self._max_bytes)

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
        )
        layer_steps = [step for step in steps if isinstance(step, LinearStep)]
        self._is_dynamic = any(step.is_dynamic for step in layer_steps)
        self._seconds_a_row = _WHOLE_OVER_LAYERS * sum(step.seconds_a_row for step in layer_steps)
        self._seconds_a_call = _SECONDS_A_STEP * len(steps)
        self._first_features = self.layers[state.uses[0].layer].in_features
        self._output_names = tuple(spec.name for spec in self.outputs)
        self._program = lru_cache(maxsize=16)(partial(_program, steps, constants))
        self._lock = SharedLock()

    def __call__(
        self, inputs: Any, outputs: Sequence[str] | None = None, dynamic: str | None = None
    ) -> Any:
        """From arrays by name to arrays by name. One array gives one, if there is one output."""
        results = self.execute(self.plan(inputs, outputs, dynamic))
        if isinstance(inputs, Mapping) or len(results) > 1:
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
        # An integer is taken for a token, and floats for the first layer's features.
        rows = max(
            x.size // self._first_features if x.dtype.kind == "f" or x.itemsize == 1 else x.size
            for x in arrays.values()
        )
        cost = self._seconds_a_call + rows * self._seconds_a_row
        dynamic = dynamic or self.dynamic
        independent = (
            not (self._is_dynamic and dynamic == "tensor")
            and self._batching.is_independent(names)
            and self._batching.applies_to(arrays)
        )
        return NetworkPlan(arrays, names, dynamic, cost, independent)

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

    def _execute(self, plan: NetworkPlan, budget: CallBudget) -> dict[str, Array]:
        program = self._program(plan.outputs)
        tensors = program.constants | plan.inputs
        for _ in _run(program, tensors, plan, budget):
            pass
        return {
            name: tensors[name] if name in program.fresh else np.array(tensors[name], order="C")
            for name in plan.outputs
        }

    def profile(self, inputs: Any, dynamic: str | None = None) -> list[StepTime]:
        """Run one call, and time each of its steps."""
        plan = self.plan(inputs, dynamic=dynamic)
        program = self._program(plan.outputs)
        tensors = program.constants | plan.inputs
        times, start = [], perf_counter()
        for step in _run(program, tensors, plan, CallBudget(self._max_bytes)):
            times.append(StepTime(step.kind, step.name, perf_counter() - start))
            start = perf_counter()
        return times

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


def _program(steps: list[Step], constants: Tensors, outputs: tuple[str, ...]) -> _Program:
    live, program = set(outputs), []
    for step in reversed(needed_for(outputs, steps)):
        program.append((step, [name for name in (*step.reads, *step.writes) if name not in live]))
        live.update(step.reads)
    fresh = {name for step, _ in program if step.writes_fresh_arrays for name in step.writes}
    return _Program(
        program[::-1], {name: constants[name] for name in live & constants.keys()}, fresh
    )


def _run(
    program: _Program, tensors: Tensors, plan: NetworkPlan, budget: CallBudget
) -> Iterator[Step]:
    """Yields each step once it has run."""
    dynamic, is_limited = plan.dynamic, budget.is_limited
    budget.start()
    THREAD_POOL.threads_for(plan.cost)  # no one step of a small model is worth waking threads for
    try:
        for step, finished in program.steps:
            step.run(tensors, dynamic, budget)
            if is_limited:
                budget.account({name: tensors[name] for name in step.writes}, finished)
            for name in finished:
                del tensors[name]
            yield step
    except TensorError as error:
        shapes = ", ".join(f"{shown(name)} {list(x.shape)}" for name, x in plan.inputs.items())
        raise TensorError(f"the network cannot run on the inputs {shapes}: {error}") from None
    except MemoryError:
        raise MemoryLimitError.of(math.inf) from None
