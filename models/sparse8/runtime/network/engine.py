"""A whole ONNX graph that runs in one call."""

import math
import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from sparse8 import formats
from sparse8.advice import option
from sparse8.errors import ParameterError, StateError, TensorError, shown
from sparse8.graph import Graph
from sparse8.graph.cascade import find_cascade
from sparse8.onnx_runtime import MemoryLimitError
from sparse8.runtime.immutable import Immutable
from sparse8.runtime.network.limits import CallBudget, SharedLock
from sparse8.runtime.network.profiling import StepTime, Stopwatch
from sparse8.runtime.network.runners import CascadeRunner, GraphRunner, NetworkPlan
from sparse8.spec import values
from sparse8.spec.network import NetworkState
from sparse8.spec.parameters import DYNAMIC_MODES
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array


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
        self._runner = runner = _runner(self._stored_graph, state, self._max_bytes)
        self.rules = runner.rules
        self.layers = MappingProxyType({name: runner.layers[name] for name in state.layers})
        self.nbytes = self._stored_graph.nbytes + runner.nbytes
        self._first_features = self.layers[state.uses[0].layer].in_features
        self._output_names = tuple(spec.name for spec in self.outputs)
        self._independent_outputs = {
            x for x in self._output_names if runner.batching.is_independent([x])
        }
        self._lock = SharedLock()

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
            if not self._runner.is_dynamic:
                raise ParameterError(
                    f"{option('dynamic')} is {shown(dynamic)}, which has no effect: no layer of "
                    "this network quantizes its input dynamically"
                )
        arrays = self.rules.check(inputs)
        cost = self._runner.seconds_a_call + self._rows(arrays) * self._runner.seconds_a_row
        dynamic = dynamic or self.dynamic
        return NetworkPlan(
            arrays, names, dynamic, cost, self._is_independent(arrays, names, dynamic)
        )

    def peak_bytes(self, plan: NetworkPlan) -> int:
        """At least how much memory the call's tensors need at once; 0 if shapes don't tell."""
        return self._runner.peak_bytes(plan)

    def _is_independent(
        self, inputs: dict[str, Array], outputs: Sequence[str], dynamic: str
    ) -> bool:
        if self.metadata.padding_mask:
            return True
        if self._runner.is_dynamic and dynamic == "tensor":
            return False
        if not self._independent_outputs.issuperset(outputs):
            return False
        return len(inputs) == 1 or self._runner.batching.applies_to(inputs)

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
            return self._runner.run(plan, budget, watch)
        except TensorError as error:
            shapes = ", ".join(f"{shown(name)} {list(x.shape)}" for name, x in plan.inputs.items())
            raise TensorError(f"the network cannot run on the inputs {shapes}: {error}") from None
        except MemoryError:
            raise MemoryLimitError.of(math.inf) from None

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


def _runner(graph: Graph, state: NetworkState, max_bytes: float) -> GraphRunner:
    if cascade := find_cascade(graph, state.metadata.padding_mask):
        made = cascade.first.producers.keys() | cascade.second.producers.keys()
        if made.issuperset(use.output for use in state.uses):
            runner = CascadeRunner(cascade, state, max_bytes)
            if not runner.broadcasts:
                return runner
    return GraphRunner(graph, state, max_bytes)
