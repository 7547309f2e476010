"""Attention within a sample. Its mask keeps every token, and so disappears."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparse8.graph import FusedNode, Node
from sparse8.graph.fusions import Attention
from sparse8.kernels.program import by_sample
from sparse8.runtime.network.compiled.tensors import (
    Axis,
    Buffer,
    Formula,
    Rows,
    Shape,
    Source,
    View,
    broadcast,
    fixed,
    require,
)
from sparse8.runtime.network.compiled.trace import Trace, TracedOp


def _attention(trace: Trace, node: Node) -> View:
    assert isinstance(node, FusedNode)
    fusion: Attention = node.fusion
    queries, keys, values = (trace[name] for name in (fusion.queries, fusion.keys, fusion.values))
    shape = queries.shape
    require(trace.has_sequences and fusion.axis in (-1, len(shape) - 1))
    heads, features = math.prod(fixed(shape[:-1])), fixed(shape)[-1]
    require(shape in ((1, heads, Axis.TOKEN, features), (heads, Axis.TOKEN, features)))
    transposed = (*shape[:-2], features, Axis.TOKEN)
    require(keys.shape == (shape if fusion.is_onnx_operator else transposed))
    value_features = fixed(values.shape)[-1]
    require(values.shape == (*shape[:-1], value_features))
    require(len(shape) == 4 or not fusion.is_onnx_operator)

    scores = (*shape[:-2], Axis.QUERY, Axis.KEY)
    if fusion.condition:
        condition = trace[fusion.condition]
        require(broadcast(scores, condition.shape) == scores and condition.uniform is not None)
        require(bool(condition.uniform) == fusion.keeps_if_true)
    biases = [trace[name] for name in fusion.biases]
    require(all(broadcast(scores, bias.shape) == scores for bias in biases))
    tables = [_by_distance(trace, bias, scores) for bias in biases if bias.uniform != 0]
    require(len(tables) <= 1)

    in_int8, scale = bool(trace.state.metadata.int8_attention), _scale(trace, fusion, features)
    operation = by_sample.attention(heads, (features, value_features), scale, in_int8)
    reads = [*map(trace.operand, (queries, keys, values)), *tables]
    return View.of(trace.emit(operation, reads, Rows.TOKEN, heads * value_features), values.shape)


def _scale(trace: Trace, fusion: Attention, features: int) -> float:
    scale = (
        fusion.scale / math.sqrt(features) if fusion.divides_by_root_of_features else fusion.scale
    )
    for name, divides in fusion.factors:
        factor = float(trace.constant(name).item())
        scale = scale / factor if divides else scale * factor
    return scale


def _by_distance(trace: Trace, bias: View, scores: Shape) -> Formula:
    require(bias.source.rows == Rows.DISTANCE)
    spread = bias.expanded(scores)

    def by_head() -> Formula:
        table = trace.as_formula(spread, Rows.DISTANCE)
        return trace.formula(
            Rows.DISTANCE, table.width, lambda _, x: np.ascontiguousarray(x.T, np.float32), table
        )

    result: Formula = trace.once((bias.source, spread.columns.tobytes()), by_head)
    return result


def pick_token(trace: Trace, x: Source, is_first: bool) -> Buffer:
    """Each sample's first or last row. For the first, attention needs only one query."""
    step = trace.producers.get(x)
    if is_first and step and step.operation.kind == "attention":
        queries = _first_of_layer(trace, step.reads[0])
        operation = step.operation._replace(seconds_a_pair=0)
        return _for_each_sample(trace, step._replace(operation=operation), queries)[0]
    return trace.emit(by_sample.pooling("first" if is_first else "last"), [x], Rows.SAMPLE, x.width)


def _first_of_layer(trace: Trace, y: Source) -> Buffer:
    layer = trace.producers.get(y)
    if not layer or layer.operation.kind != "layer":
        return trace.emit(by_sample.pooling("first"), [y], Rows.SAMPLE, y.width)
    quantize = trace.producers[layer.reads[0]]
    x = quantize.reads[0]
    first = trace.emit(by_sample.pooling("first"), [x], Rows.SAMPLE, x.width)
    return _for_each_sample(trace, layer, *_for_each_sample(trace, quantize, first))[0]


def _for_each_sample(trace: Trace, step: TracedOp, *reads: Buffer) -> tuple[Buffer, ...]:
    """The step again, with these in place of its first operands."""
    writes = tuple(replace(buffer, rows=Rows.SAMPLE) for buffer in step.writes)
    trace.add(step._replace(reads=(*reads, *step.reads[len(reads) :]), writes=writes))
    return writes


RULES: dict[str, Callable[[Trace, Node], View]] = {"sparse8.Attention": _attention}
