"""A chain of layers that runs in one call."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from sparse8.errors import Sparse8Error, StateError, TensorError, shown
from sparse8.runtime.immutable import Immutable
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.plans import Plan, PlanCache
from sparse8.spec import values
from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.model import ChainState
from sparse8.spec.state import LayerState, check_chain
from sparse8.spec.values import Array


class Model(Immutable):
    """One or more layers, each feeding the next."""

    __module__ = "sparse8"  # the name that pickles keep

    def __init__(self, layers: Iterable[SparseLinear], metadata: Metadata = NO_METADATA) -> None:
        if not isinstance(layers, Iterable):
            raise StateError(f"layers is {shown(layers)}; it must be a list of SparseLinear")
        self.layers = tuple(layers)
        for index, layer in enumerate(self.layers):
            if not isinstance(layer, SparseLinear):
                raise StateError(f"layers[{index}] is {shown(layer)}; it must be a SparseLinear")
        check_chain(self.layers)
        self.metadata, self.card = metadata, MappingProxyType(metadata.card)
        self.in_features = self.layers[0].in_features
        self.out_features = self.layers[-1].out_features
        self._plans = PlanCache([layer.defaults for layer in self.layers])

    @classmethod
    def from_state(cls, state: ChainState) -> "Model":
        return cls(map(SparseLinear, state), state.metadata)

    def to_state(self) -> ChainState:
        layers = [LayerState.parse(layer.to_state()) for layer in self.layers]
        return ChainState(layers, self.metadata)

    def __call__(self, x: Any, /, **parameters: Any) -> Array:
        """Apply the layers in turn. docs/reference/library.md says which gets each parameter."""
        x = values.numbers(x, "the input", TensorError)
        return self.execute(x, self._plans.plan(x.dtype, parameters))

    def plan(self, dtype: Any, /, **parameters: Any) -> Plan:
        """Check a call's parameters, for input of this type, without running it."""
        return self._plans.plan(dtype, parameters)

    def execute(self, x: Array, plan: Plan) -> Array:
        for layer, layer_plan in zip(self.layers, plan.layers, strict=True):
            x = layer.execute(x, layer_plan)
        return x

    def execute_merged(self, calls: Sequence[tuple[Array, Plan]]) -> list[Array | Sparse8Error]:
        """What each call gives, or raises, alone. Those of like types share their kernel calls."""
        alike = defaultdict(list)
        for index, (_, plan) in enumerate(calls):
            alike[plan.layers[0].call.input_dtype, plan.output_dtype].append(index)
        results: dict[int, Array | Sparse8Error] = {}
        for indices in alike.values():
            results.update(
                zip(indices, self._execute_alike([calls[i] for i in indices]), strict=True)
            )
        return [results[index] for index in range(len(calls))]

    def _execute_alike(self, calls: list[tuple[Array, Plan]]) -> Sequence[Array | Sparse8Error]:
        if len(calls) == 1:
            try:
                return [self.execute(*calls[0])]
            except Sparse8Error as error:
                return [error]
        with suppress(Sparse8Error):
            tensors = [x for x, _ in calls]
            for index, layer in enumerate(self.layers):
                tensors = layer.execute_merged(tensors, [plan.layers[index] for _, plan in calls])
            return tensors
        # One of them is at fault, and the others must not share its error.
        return [result for call in calls for result in self._execute_alike([call])]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def cost(self, rows: int) -> float:
        """Roughly how many seconds one thread needs for `rows` rows."""
        return sum([layer.cost(rows) for layer in self.layers])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.layers, self.metadata)

    def __repr__(self) -> str:
        return f"Model({list(self.layers)})"
