"""Our int8 linear layers."""

from collections.abc import Mapping, Sequence

import numpy as np

from sparse8.errors import TensorError, shown
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.limits import OPTIMISM, CallBudget
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.runtime.plans import LayerPlan
from sparse8.spec.network import LayerUse, NetworkState
from sparse8.spec.parameters import DYNAMIC_MODES


class LinearStep(Step):
    """The layers that read one tensor, which is quantized once for them all."""

    kind = "layer"
    writes_fresh_arrays = True

    def __init__(
        self,
        x: str,
        uses: Sequence[LayerUse],
        state: NetworkState,
        packed: Mapping[str, SparseLinear],
    ) -> None:
        name = ", ".join(use.layer for use in uses)
        super().__init__(name, [x], [use.output for use in uses])
        self.layers = [packed[use.layer] for use in uses]
        self._plans = {mode: [plan_of(use, state, mode) for use in uses] for mode in DYNAMIC_MODES}
        calls = [plan.call for plan in self._plans[state.dynamic]]
        self.is_dynamic = any(call.input_qparams is None for call in calls)
        self._in_features = self.layers[0].in_features
        self._row_bytes = self._in_features + sum(
            layer.out_features * np.dtype(call.output_dtype).itemsize
            for layer, call in zip(self.layers, calls, strict=True)
        )
        self.seconds_a_row = sum(layer.cost(1024) for layer in self.layers) / 1024

    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        x = tensors[self.reads[0]]
        if budget.is_limited:
            rows = x.size // self._in_features
            budget.require(
                rows * self._row_bytes, rows * self.seconds_a_row / THREAD_POOL.count / OPTIMISM
            )
        try:
            outputs = SparseLinear.execute_together(x, self.layers, self._plans[dynamic])
        except TensorError as error:
            raise TensorError(f"in the layer {shown(self.name)}, {error}") from None
        tensors.update(zip(self.writes, outputs, strict=True))


def plan_of(use: LayerUse, state: NetworkState, dynamic: str) -> LayerPlan:
    layer = state.layers[use.layer]
    call = use.call(layer)
    return LayerPlan.of(call if call.input_qparams else use.call(layer, dynamic=dynamic))
