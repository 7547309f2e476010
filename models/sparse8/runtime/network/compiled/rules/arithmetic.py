"""Elementwise operators. A kernel does those on activations, and NumPy those on ids and masks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sparse8.graph import FusedNode, Node
from sparse8.kernels.program import layers, rowwise
from sparse8.runtime.network.compiled.tensors import (
    Axis,
    Buffer,
    Rows,
    View,
    broadcast,
    require,
    rows_of,
    width_of,
)
from sparse8.runtime.network.compiled.trace import Trace
from sparse8.spec.activations import NONE, RELU
from sparse8.spec.values import Array


def _divide(x: Array, y: Array) -> Array:
    return np.asarray(x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y)


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cos": partial(np.cos, dtype=np.float64),
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    # Rounded once, as a bucket of relative positions may begin exactly at the result.
    "Log": partial(np.log, dtype=np.float64),
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sin": partial(np.sin, dtype=np.float64),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
_IN_KERNELS = "Add", "Sub", "Mul", "Div", "Max", "Min", "Sqrt", "Sigmoid", "Tanh"
#: The second operand with which each gives its first.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True}
_COMMUTATIVE = "Add", "Mul", "And"
_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_ON_SHAPES = "Add", "Mul", "Equal"


def number(value: float) -> View:
    return View.of_array(np.array(value, np.float32))


def in_kernel(trace: Trace, function: str, *views: View) -> View:
    shape = broadcast(*(view.shape for view in views))
    rows = rows_of(shape, views)
    require(rows in (Rows.SAMPLE, Rows.TOKEN))
    reads = [trace.operand(x if x.columns.size == 1 else x.expanded(shape), rows) for x in views]
    return View.of(trace.emit(rowwise.elementwise(function), reads, rows, width_of(shape)), shape)


def combine(trace: Trace, operator: str, *views: View, dtype: str = "float32") -> View:
    if len(views) == 2 and operator in _NEUTRAL:
        for x, other in (views, views[::-1]) if operator in _COMMUTATIVE else (views,):
            if other.uniform == _NEUTRAL[operator]:
                return x.expanded(broadcast(x.shape, other.shape))
    has_kernel = operator in _IN_KERNELS and dtype == "float32"
    on_activations = any(isinstance(view.source, Buffer) for view in views)
    on_features = not trace.has_sequences and any(x.source.rows == Rows.TOKEN for x in views)
    if has_kernel and (on_activations or on_features or operator not in _IN_NUMPY):
        return in_kernel(trace, operator, *views)
    require(operator in _ON_SHAPES or not any(view.is_symbolic for view in views))
    return trace.evaluate(_IN_NUMPY[operator], views, np.dtype(dtype))


def _elementwise(trace: Trace, node: Node) -> View:
    views, dtype = [trace[name] for name in node.inputs], trace.graph.dtype(node.writes[0])
    require(len(views) == 2 or (len(views) == 1 and node.operator not in ("Max", "Min")))
    if views[0].source is trace.positions:
        if node.operator == "GreaterOrEqual" and views[1].uniform == 0:
            shape = broadcast(*(view.shape for view in views))
            return View.of_array(np.array(True)).expanded(shape)
        if node.operator == "Sub" and views[1].source is trace.positions:
            return _distances(trace, *views)
        if node.operator in _COMPARISONS and views[1].source is trace.positions:
            views = [_distances(trace, *views), View.of_array(np.array(0))]
    if node.operator == "Neg" and isinstance(views[0].source, Buffer) and dtype == "float32":
        return in_kernel(trace, "Mul", views[0], number(-1))
    return combine(trace, node.operator, *views, dtype=dtype)


def _distances(trace: Trace, first: View, second: View) -> View:
    """Positions along one axis less those along another. The later axis is taken for the keys."""
    axes = [x.shape.index(Axis.TOKEN) - len(x.shape) for x in (first, second)]
    shape = list(broadcast(first.shape, second.shape))
    require(axes[0] != axes[1] and width_of(shape) == 1)
    shape[min(axes)], shape[max(axes)] = Axis.QUERY, Axis.KEY
    sign = 1 if axes[0] > axes[1] else -1
    return View.of(trace.formula(Rows.DISTANCE, 1, lambda at: sign * at.distances()), shape)


def _cast(trace: Trace, node: Node) -> View:
    x, dtype = trace[node.inputs[0]], trace.graph.dtype(node.writes[0])
    if dtype == trace.graph.dtype(node.inputs[0]):
        return x
    if isinstance(x.source, Buffer):
        require(dtype == "float32")
        return x
    return trace.evaluate(lambda values: values, [x], np.dtype(dtype))


def _where(trace: Trace, node: Node) -> View:
    views = condition, if_true, if_false = [trace[name] for name in node.inputs]
    if condition.uniform is not None:
        shape = broadcast(*(view.shape for view in views))
        return (if_true if condition.uniform else if_false).expanded(shape)
    return trace.evaluate(np.where, views, np.dtype(trace.graph.dtype(node.writes[0])))


def _clip(trace: Trace, node: Node) -> View:
    name, *bounds = node.operands(3)
    x = trace[name]
    for operator, bound in zip(("Max", "Min"), bounds, strict=True):
        if bound:
            x = combine(trace, operator, x, trace[bound], dtype=trace.graph.dtype(name))
    return x


def _power(trace: Trace, node: Node) -> View:
    x, exponent = (trace[name] for name in node.inputs)
    require(exponent.uniform in (2, 3) and trace.graph.is_float32(node.inputs[0]))
    square = combine(trace, "Mul", x, x.expanded(broadcast(x.shape, exponent.shape)))
    return square if exponent.uniform == 2 else combine(trace, "Mul", square, x)


def _leaky_relu(trace: Trace, node: Node) -> View:
    x, slope = trace[node.inputs[0]], node.attribute("alpha", 0.01)
    require(slope <= 1 and trace.graph.is_float32(node.inputs[0]))
    return in_kernel(trace, "Max", x, in_kernel(trace, "Mul", x, number(slope)))


def _bias_and_activation(trace: Trace, node: Node) -> View:
    assert isinstance(node, FusedNode)
    fusion = node.fusion
    require(fusion.input_quantization is None and fusion.output_quantization is None)
    x = trace[fusion.x]
    if fusion.bias is not None:
        x = in_kernel(trace, "Add", x, View.of_array(fusion.bias))
    step = trace.producers.get(x.source)
    if fusion.activation == RELU and step and step.operation.kind == "layer norm":
        fused = trace.emit(
            layers.with_relu(step.operation), step.reads, x.source.rows, x.source.width
        )
        return replace(x, source=fused)
    return x if fusion.activation == NONE else in_kernel(trace, fusion.activation, x)


RULES: dict[str, Callable[[Trace, Node], View]] = {
    **dict.fromkeys((*_IN_NUMPY, *_IN_KERNELS), _elementwise),
    "Cast": _cast,
    "Clip": _clip,
    "LeakyRelu": _leaky_relu,
    "Pow": _power,
    "Where": _where,
    "sparse8.Elementwise": _bias_and_activation,
}
