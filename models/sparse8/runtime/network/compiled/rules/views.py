"""Operators that only move values, and the shape arithmetic that feeds them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper

from sparse8.graph import Node
from sparse8.graph.numpy_operators import permutation
from sparse8.kernels.program import rowwise
from sparse8.runtime.network.compiled.rules.attention import pick_token
from sparse8.runtime.network.compiled.tensors import (
    LENGTH,
    MAX_COLUMNS,
    Axis,
    Constant,
    Formula,
    Rows,
    Shape,
    View,
    broadcast,
    fixed,
    require,
    rows_of,
    width_of,
)
from sparse8.runtime.network.compiled.trace import Trace
from sparse8.spec.values import Array


def _sizes(trace: Trace, name: str) -> Shape:
    sizes = trace.constant(name).ravel().tolist()
    return tuple(Axis.BROADCAST if size is LENGTH else size for size in sizes)


def _shape(trace: Trace, node: Node) -> View:
    name, constants = node.inputs[0], trace.graph.constants.arrays
    shape = constants[name].shape if name in constants else trace[name].shape
    kept = shape[node.attribute("start") : node.attribute("end")]
    return View.of_array(np.array([LENGTH if isinstance(x, Axis) else x for x in kept], object))


def _reshape(trace: Trace, node: Node) -> View:
    x, given = trace[node.inputs[0]], _sizes(trace, node.inputs[1])
    require(0 not in given or not node.attribute("allowzero", 0))
    shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(given)]
    if -1 in shape:
        axes = [sum(isinstance(size, Axis) for size in each) for each in (x.shape, shape)]
        rest = x.columns.size // -math.prod(fixed(shape))
        shape[shape.index(-1)] = Axis.BROADCAST if axes[0] > axes[1] else rest
    return x.reshaped(shape)


def _flatten(trace: Trace, node: Node) -> View:
    x, axis = trace[node.inputs[0]], node.attribute("axis", 1)
    return x.reshaped([_merged(x.shape[:axis]), _merged(x.shape[axis:])])


def _merged(shape: Shape) -> int | Axis:
    return next((size for size in shape if isinstance(size, Axis)), math.prod(fixed(shape)))


def _unsqueeze(trace: Trace, node: Node) -> View:
    x, axes = trace[node.inputs[0]], trace.graph.setting(node, "axes")
    rank = len(x.shape) + len(axes)
    shape = list(x.shape)
    for axis in sorted(range(rank)[each] for each in axes):
        shape.insert(axis, 1)
    return x.reshaped(shape)


def _squeeze(trace: Trace, node: Node) -> View:
    x, axes = trace[node.inputs[0]], trace.graph.setting(node, "axes")
    require(axes)  # or else the rank would depend on the call
    dropped = {range(len(x.shape))[axis] for axis in axes}
    return x.reshaped([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _transpose(trace: Trace, node: Node) -> View:
    x = trace[node.inputs[0]]
    order = permutation(node, len(x.shape))
    return View(x.source, tuple(x.shape[axis] for axis in order), x.columns.transpose(order))


def _expand(trace: Trace, node: Node) -> View:
    x = trace[node.inputs[0]]
    return x.expanded(broadcast(x.shape, _sizes(trace, node.inputs[1])))


def _constant_of_shape(trace: Trace, node: Node) -> View:
    tensor = node.attribute("value", numpy_helper.from_array(np.zeros(1, np.float32)))
    value = View.of_array(numpy_helper.to_array(tensor).reshape(()))
    return value.expanded(broadcast(_sizes(trace, node.inputs[0])))


def _range(trace: Trace, node: Node) -> View:
    start, end, step = (trace.constant(name).item() for name in node.inputs)
    require(trace.graph.dtype(node.writes[0]) == "int64")
    if end is LENGTH:
        require((start, step) == (0, 1))
        return _positions(trace)
    require(len(range(start, end, step)) <= MAX_COLUMNS)
    return View.of_array(np.arange(start, end, step))


def _positions(trace: Trace) -> View:
    require(trace.has_sequences)
    return View.of(trace.positions, [Axis.TOKEN])


def _slice(trace: Trace, node: Node) -> View:
    name, *bounds = node.operands(5)
    starts, ends, axes, steps = (trace.constant(x).tolist() if x else None for x in bounds)
    assert starts is not None and ends is not None
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if ends[0] is LENGTH and starts == [0] and steps == [1]:
        table = trace.constant(name)
        leading, rest = table.shape[: axes[0]], table.shape[axes[0] :]
        rows = _look_up(trace, table.reshape(rest), _positions(trace))
        return rows.reshaped((*leading, *rows.shape))

    x = trace[name]
    shape, cuts = list(x.shape), [slice(None)] * len(x.shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        require(isinstance(shape[axis], int) and step > 0)
        cuts[axis] = slice(start, end, step)
        shape[axis] = x.columns[tuple(cuts)].shape[axis]
    return View(x.source, tuple(shape), x.columns[tuple(cuts)])


def _split(trace: Trace, node: Node) -> View:
    (name, sizes), axis = node.operands(2), node.attribute("axis", 0)
    x, count = trace[name], len(node.outputs)
    size = x.shape[axis]
    require(isinstance(size, int) and node.writes == node.outputs)
    lengths = trace.constant(sizes).tolist() if sizes else node.attribute("split", ())
    lengths = lengths or [x.columns.shape[axis] // count] * count
    require(sum(lengths) == size and min(lengths) > 0)
    parts = np.split(x.columns, np.cumsum(lengths[:-1], dtype=int), axis)
    for output, part in zip(node.writes, parts, strict=True):
        shape = list(x.shape)
        shape[axis] = part.shape[axis]
        trace[output] = View(x.source, tuple(shape), part)
    return trace[node.writes[0]]


def _gather(trace: Trace, node: Node) -> View:
    (name, _), index, axis = node.inputs, trace[node.inputs[1]], node.attribute("axis", 0)
    if name in trace.graph.constants.arrays and isinstance(index.source, Formula):
        require(axis == 0)
        return _look_up(trace, trace.constant(name), index)

    x = trace[name]
    axis = range(len(x.shape))[axis]
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    width_of(shape)
    if isinstance(x.shape[axis], int):
        return View(x.source, shape, np.asarray(x.columns.take(index.values, axis)))
    require(trace.has_sequences)
    if index.source is trace.positions:  # as a mask is spread over the keys
        require(x.uniform is not None)
        spread = [Axis.BROADCAST if isinstance(size, Axis) else size for size in shape]
        return View.of_array(np.asarray(x.uniform)).expanded(broadcast(tuple(spread)))
    require(index.shape in ((), (1,)) and index.uniform in (0, -1) and x.shape[axis] == Axis.TOKEN)
    return View.of(pick_token(trace, trace.operand(x), index.uniform == 0), shape)


def _gather_elements(trace: Trace, node: Node) -> View:
    table, index = trace.constant(node.inputs[0]), trace[node.inputs[1]]
    axis = range(table.ndim)[node.attribute("axis", 0)]
    require(table.size == table.shape[axis])
    require(all(size == 1 for other, size in enumerate(index.shape) if other != axis))
    return _look_up(trace, table.ravel(), index)


def _look_up(trace: Trace, table: Array, index: View) -> View:
    """A kernel makes floats even of an int8 table: only a cast to float may follow."""
    shape, rows = (*index.shape, *table.shape[1:]), index.source.rows
    width = width_of(shape)
    require(isinstance(index.source, Formula) and table.dtype != object)
    is_wide = width > 1 and index.columns.size == 1 and rows != Rows.DISTANCE
    if is_wide and table.dtype in (np.float32, np.int8):
        ids = trace.operand(index, dtype=np.int64)
        operation = rowwise.lookup(np.ascontiguousarray(table).reshape(len(table), width))
        return View.of(trace.emit(operation, [ids], rows, width), shape)

    def take(_: Any, ids: Array) -> Array:
        return table.take(ids, 0).reshape(len(ids), width)

    return View.of(trace.formula(rows, width, take, trace.as_formula(index, rows)), shape)


def _concat(trace: Trace, node: Node) -> View:
    parts, axis = [trace[name] for name in node.inputs], node.attribute("axis", 0)
    if all(isinstance(part.source, Constant) for part in parts):
        width_of([sum(part.columns.size for part in parts)])
        return View.of_array(np.concatenate(list(map(trace.constant, node.inputs)), axis))

    axis, first = range(len(parts[0].shape))[axis], parts[0].shape
    shape = (*first[:axis], sum(fixed(part.shape)[axis] for part in parts), *first[axis + 1 :])
    for part in parts:
        require(isinstance(part.shape[axis], int))
        require(part.shape == (*first[:axis], part.shape[axis], *first[axis + 1 :]))
    rows, width = rows_of(shape, parts), width_of(shape)
    if all(part.source is parts[0].source for part in parts):
        return View(parts[0].source, shape, np.concatenate([x.columns for x in parts], axis))

    require(trace.graph.is_float32(node.writes[0]))
    joined, columns = trace.operand(parts[0], rows), []
    for part in parts[1:]:
        pair = joined, trace.operand(part, rows)
        joined = trace.emit(rowwise.concatenation(), pair, rows, joined.width + part.columns.size)
    unused = np.arange(width)
    for part in parts:
        own, unused = np.split(unused, [part.columns.size])
        columns.append(own.reshape(part.columns.shape))
    return View(joined, shape, np.concatenate(columns, axis))


RULES: dict[str, Callable[[Trace, Node], View]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Identity": lambda trace, node: trace[node.inputs[0]],
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
