"""Reductions over a row's features or over a sample's tokens, and softmax."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparse8.graph import Node
from sparse8.kernels.program import by_sample, rowwise
from sparse8.runtime.network.compiled.rules.arithmetic import combine, in_kernel, number
from sparse8.runtime.network.compiled.tensors import Axis, Buffer, Formula, Rows, View, require
from sparse8.runtime.network.compiled.trace import Trace
from sparse8.spec.values import Array


def _over_features(trace: Trace, function: str, x: View) -> View:
    require(x.is_one_row)
    reduced = trace.emit(rowwise.reduction(function), [trace.operand(x)], x.source.rows, 1)
    return View.of(reduced, (*x.shape[:-1], 1))


def _by_token(trace: Trace, x: View, axis: int) -> Formula:
    """With a row for each token, along `axis`, even if the values don't vary along it."""
    require(trace.has_sequences and x.shape[axis] in (Axis.TOKEN, Axis.BROADCAST))
    require(sum(isinstance(size, Axis) for size in x.shape) == 1)
    formula = trace.as_formula(x, Rows.TOKEN)
    if formula.rows == Rows.TOKEN:
        return formula
    return trace.formula(Rows.TOKEN, formula.width, lambda at, x: x.repeat(at.tokens, 0), formula)


def _over_tokens(trace: Trace, function: str, x: View, axis: int) -> View:
    shape, width = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.columns.size
    if isinstance(x.source, Buffer):
        require(trace.has_sequences and x.shape[axis] == Axis.TOKEN)
        operation = by_sample.pooling("sum" if function == "Add" else "max")
        return View.of(trace.emit(operation, [trace.operand(x)], Rows.SAMPLE, width), shape)

    def reduce(piece: Any, values: Array) -> Array:
        ufunc = np.add if function == "Add" else np.maximum
        return np.asarray(ufunc.reduceat(values, piece.starts[:-1], dtype=values.dtype))

    return View.of(trace.formula(Rows.SAMPLE, width, reduce, _by_token(trace, x, axis)), shape)


def _reduce(trace: Trace, node: Node) -> View:
    x, (axis,) = trace[node.inputs[0]], trace.graph.setting(node, "axes")
    axis, function = range(len(x.shape))[axis], "Max" if node.operator == "ReduceMax" else "Add"
    size, is_float = x.shape[axis], trace.graph.is_float32(node.inputs[0])
    on_ids = isinstance(size, Axis) and not isinstance(x.source, Buffer)
    require(is_float or (on_ids and node.operator in ("ReduceSum", "ReduceMax")))
    if node.operator == "ReduceL2":
        x = combine(trace, "Mul", x, x)
    if isinstance(size, Axis):
        y, count = _over_tokens(trace, function, x, axis), View.of(trace.lengths, ())
    else:
        require(axis == len(x.shape) - 1)
        y, count = _over_features(trace, function, x), number(size)
    if node.operator == "ReduceMean":
        y = in_kernel(trace, "Div", y, count)
    if node.operator == "ReduceL2":
        y = in_kernel(trace, "Sqrt", y)
    return y if node.attribute("keepdims", 1) else y.reshaped(y.shape[:axis] + y.shape[axis + 1 :])


def _cumulative_sum(trace: Trace, node: Node) -> View:
    x, dtype = trace[node.inputs[0]], np.dtype(trace.graph.dtype(node.inputs[0]))
    axis = range(len(x.shape))[trace.constant(node.inputs[1]).item()]
    # Sums of floats would be rounded by the samples before.
    require(dtype.kind == "i" and trace.graph.has_defaults(node))

    def accumulate(piece: Any, values: Array) -> Array:
        sums = values.cumsum(0, dtype)
        return np.asarray(sums - (sums - values)[piece.starts[:-1]].repeat(piece.lengths, 0))

    formula = trace.formula(Rows.TOKEN, x.columns.size, accumulate, _by_token(trace, x, axis))
    return View.of(formula, (*x.shape[:axis], Axis.TOKEN, *x.shape[axis + 1 :]))


def _softmax(trace: Trace, node: Node) -> View:
    x, axis = trace[node.inputs[0]], trace.graph.setting(node, "axis")
    require(axis in (-1, len(x.shape) - 1) and trace.graph.is_float32(node.inputs[0]))
    powers = in_kernel(trace, "Exp", in_kernel(trace, "Sub", x, _over_features(trace, "Max", x)))
    return in_kernel(trace, "Div", powers, _over_features(trace, "Add", powers))


RULES: dict[str, Callable[[Trace, Node], View]] = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"), _reduce),
    "CumSum": _cumulative_sum,
    "Softmax": _softmax,
}
