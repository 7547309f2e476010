"""Layer norm, with the residual sum before it."""

from contextlib import suppress

import numpy as np

from sparse8.graph import FusedNode, Graph
from sparse8.graph.fusions import LayerNorm
from sparse8.kernels.operators.layer_norm import LayerNormKernel
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.steps.onnx_runtime import StepWithFallback
from sparse8.runtime.network.steps.step import Tensors
from sparse8.spec.values import Array


class LayerNormStep(StepWithFallback):
    kind = "layer norm"
    writes_fresh_arrays = True

    def __init__(self, graph: Graph, node: FusedNode[LayerNorm]) -> None:
        super().__init__(graph, node)
        norm = node.fusion
        self._x, self._residual = norm.x, norm.residual or norm.x
        self._row_shape, self._axis = norm.gains.shape, norm.axis
        self._kernel = LayerNormKernel(
            norm.gains, norm.shifts, norm.epsilon, bool(norm.residual), norm.subtracts_mean
        )

    def compute(self, tensors: Tensors, budget: CallBudget) -> list[Array] | None:
        x, residual = tensors[self._x], tensors[self._residual]
        if x.shape != residual.shape:
            with suppress(ValueError):
                x, residual = np.broadcast_arrays(x, residual)
            budget.require(3 * x.nbytes)  # with a copy of each
        shape = x.shape
        is_last_axis = self._axis in (-1, len(shape) - 1)
        if shape[-1:] != self._row_shape or residual.shape != shape or not is_last_axis:
            return None
        if budget.is_limited:
            budget.require(x.nbytes * len(self.writes))
        # The normalized rows, and then their sums if those are wanted too.
        outputs = [np.empty(shape, np.float32) for _ in self.writes]
        x, residual = np.ascontiguousarray(x), np.ascontiguousarray(residual)
        self._kernel.apply(x, residual, outputs[-1], outputs[0])
        return outputs
