"""Int8 layers, the layers that were left in float, and layer norm."""

from collections.abc import Callable

import numpy as np

from sparse8.graph import FusedNode, Node
from sparse8.kernels.program import layers, rowwise
from sparse8.kernels.structs import RowQuantization
from sparse8.runtime.network.compiled.rules.arithmetic import combine
from sparse8.runtime.network.compiled.tensors import Buffer, Constant, Source, View, require
from sparse8.runtime.network.compiled.trace import Trace, TracedOp
from sparse8.runtime.network.steps.linear import plan_of
from sparse8.runtime.plans import LayerPlan


def _features(trace: Trace, x: View, count: int) -> Source:
    require(x.is_one_row and x.columns.size == count)
    return trace.operand(x)


def _undo(trace: Trace, y: Source, function: str) -> tuple[Source, ...] | None:
    """The operands of the step that made `y`, if it is this function with a constant vector."""
    step = trace.producers.get(y)
    wanted = rowwise.elementwise(function)
    if not step or (step.operation.stage, step.operation.code) != (wanted.stage, wanted.code):
        return None
    x, vector = step.reads
    is_vector = isinstance(vector, Constant) and vector.width == y.width
    return step.reads if is_vector and (x.rows, x.width) == (y.rows, y.width) else None


def _quantize(trace: Trace, x: Source, plan: LayerPlan) -> tuple[Buffer, ...]:
    """It takes in the `(x - shifts) * gains` of SmoothQuant."""
    reads: tuple[Source, ...] = (x,)
    if scaled := _undo(trace, x, "Mul"):
        no_shifts = scaled[0], Constant(np.zeros(x.width, np.float32))
        reads = *(_undo(trace, scaled[0], "Sub") or no_shifts), scaled[1]
    writes = Buffer(x.rows, x.width, 1), Buffer(x.rows, 1, RowQuantization.dtype.itemsize)
    operation = layers.quantize(plan.quantization, plan.call.options, x.width)
    trace.add(TracedOp(operation, trace.name, reads, writes))
    return writes


def _linear(trace: Trace, node: Node) -> View:
    use, x = trace.uses[node.writes[0]], trace[node.inputs[0]]
    layer, plan = trace.layers[use.layer], plan_of(use, trace.state, trace.state.dynamic)
    require(plan.is_dynamic and plan.call.by_row and plan.call.output_dtype is np.float32)
    rows, trace.name = _features(trace, x, layer.in_features), use.layer
    quantized = trace.once((rows, plan.input_key), lambda: _quantize(trace, rows, plan))
    y = trace.emit(layers.linear(layer.packed), quantized, rows.rows, layer.out_features)
    return View.of(y, (*x.shape[:-1], layer.out_features))


def _float_linear(trace: Trace, node: Node) -> View:
    (name, _, bias), weights = node.operands(3), trace.constant(node.inputs[1])
    require(weights.ndim == 2 and weights.dtype == np.float32 and weights.size)
    require(trace.graph.has_defaults(node, but=["transB"]))
    is_transposed = node.attribute("transB", 0)
    weights, x = weights.T if is_transposed else weights, trace[name]
    rows = _features(trace, x, len(weights))
    operation = trace.once((node.inputs[1], is_transposed), lambda: layers.float_linear(weights))
    product = trace.emit(operation, [rows], rows.rows, weights.shape[1])
    y = View.of(product, (*x.shape[:-1], product.width))
    return combine(trace, "Add", y, trace[bias]) if bias else y


def _layer_norm(trace: Trace, node: Node) -> View:
    assert isinstance(node, FusedNode)
    norm, terms = node.fusion, [trace[name] for name in node.inputs]
    adds_first = len(node.writes) > 1 or not all(isinstance(x.source, Buffer) for x in terms)
    if norm.residual and (adds_first or terms[0].shape != terms[1].shape):
        terms = [combine(trace, "Add", *terms)]
        for name in node.writes[1:]:
            trace[name] = terms[0]
    shape, width = terms[0].shape, len(norm.gains)
    require(norm.axis in (-1, len(shape) - 1))
    reads = [_features(trace, term, width) for term in terms]
    operation = layers.layer_norm(norm.gains, norm.shifts, norm.epsilon, norm.subtracts_mean)
    return View.of(trace.emit(operation, reads, reads[0].rows, width), shape)


RULES: dict[str, Callable[[Trace, Node], View]] = {
    "Gemm": _float_linear,
    "MatMul": _float_linear,
    "sparse8.LayerNorm": _layer_norm,
    "sparse8.Linear": _linear,
}
