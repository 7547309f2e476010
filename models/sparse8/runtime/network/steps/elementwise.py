"""Dequantization, a bias, an activation and quantization, in one pass over memory."""

import numpy as np

from sparse8.graph import FusedNode, Graph
from sparse8.graph.fusions import Elementwise
from sparse8.kernels.operators.elementwise import ElementwiseKernel
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.steps.onnx_runtime import StepWithFallback
from sparse8.runtime.network.steps.step import Tensors
from sparse8.spec.values import Array


class ElementwiseStep(StepWithFallback):
    kind = "elementwise"
    writes_fresh_arrays = True

    def __init__(self, graph: Graph, node: FusedNode[Elementwise]) -> None:
        super().__init__(graph, node)
        fusion = node.fusion
        self._x = fusion.x
        self._row_shape = None if fusion.bias is None else fusion.bias.shape
        self._kernel = ElementwiseKernel(
            fusion.input_quantization, fusion.bias, fusion.activation, fusion.output_quantization
        )

    def compute(self, tensors: Tensors, budget: CallBudget) -> list[Array] | None:
        x = tensors[self._x]
        if not x.ndim or self._row_shape not in (None, x.shape[-1:]):
            return None
        if budget.is_limited:
            budget.require(x.size * self._kernel.dtype.itemsize)
        out = self._kernel.apply(np.ascontiguousarray(x))
        return None if out is None else [out]
