"""From bytes to a model whose nodes can be walked: functions inlined, and constants dense."""

import math
from collections import Counter
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import (
    AttributeProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    checker,
    inliner,
    numpy_helper,
)

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.external import with_data
from sparse8.formats.onnx.nodes import every_node, nested

_LARGEST_ARGUMENT = 4096


def parse(data: bytes | memoryview, limits: Limits) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(data)
    except (DecodeError, UnicodeError) as cause:
        raise FormatError(f"the file is truncated, damaged or not ONNX: {cause}") from None
    if not model.HasField("graph"):
        raise FormatError("the file is truncated or not ONNX: it has no graph")
    _check_size(model, limits)
    _check_text(model)
    return model


def _check_text(model: ModelProto) -> None:
    """Protobuf gives bytes for a name that is not UTF-8."""
    graph = model.graph
    names = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    for node in every_node(model):
        names += (node.op_type, node.domain, *node.input, *node.output)
    for name in names:
        if not isinstance(name, str):
            raise FormatError(f"the file is damaged: the name {shown(name)} is not UTF-8")


def _check_size(model: ModelProto, limits: Limits) -> None:
    """Each call of a function copies it, so a small file can stand for a huge graph."""
    bodies = {(each.domain, each.name, each.overload): each for each in model.functions}
    if len(bodies) < len(model.functions):
        raise FormatError("the file is damaged: two of its functions have one name")
    calls = {key: Counter(map(_callee, nested(body.node))) for key, body in bodies.items()}
    try:
        order = [key for key in TopologicalSorter(calls).static_order() if key in bodies]
    except CycleError as cycle:
        raise FormatError(f"the function {shown(cycle.args[1][0][1])} calls itself") from None

    copies, size = Counter(map(_callee, nested(model.graph.node))), 0
    for key in reversed(order):
        limits.check("max_nodes", copies[key], "the number of the graph's nodes")
        copies.update({callee: count * copies[key] for callee, count in calls[key].items()})
        size += copies[key] * bodies[key].ByteSize()
    limits.check("max_nodes", copies.total(), "the number of the graph's nodes")
    limits.check("max_inflated_bytes", size, "the size of the graph's functions, inlined")
    for node in every_node(model):
        # What a call hands to a function may be copied any number of times more.
        if _callee(node) in bodies:
            _check_arguments(node.attribute, node.op_type)
    for function in model.functions:
        _check_arguments(function.attribute_proto, function.name)


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _check_arguments(attributes: Iterable[AttributeProto], function: str) -> None:
    for item in attributes:
        if item.HasField("g") or item.graphs or item.ByteSize() > _LARGEST_ARGUMENT:
            raise FormatError(
                f"the function {shown(function)} takes a graph or over {_LARGEST_ARGUMENT} bytes "
                f"as its attribute {shown(item.name)}; inline it first, with onnx.inliner"
            )


def flattened(model: ModelProto, limits: Limits) -> ModelProto:
    """The model with no functions and no sparse initializers. The one given may change."""
    if model.functions:
        try:
            model = inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, IndexError, checker.ValidationError) as cause:
            raise FormatError(f"the functions can't be inlined: {shown(str(cause))}") from None
    size = 0
    for sparse in model.graph.sparse_initializer:
        model.graph.initializer.append(_dense(sparse, limits, size))
        size += model.graph.initializer[-1].ByteSize()
    model.graph.ClearField("sparse_initializer")
    return model


def _dense(sparse: SparseTensorProto, limits: Limits, size_so_far: int) -> TensorProto:
    name, shape = str(sparse.values.name), tuple(sparse.dims[:33])
    parts = [with_data(part, None) for part in (sparse.values, sparse.indices)]
    try:
        entries, places = map(numpy_helper.to_array, parts)
        size = size_so_far + math.prod(shape) * entries.itemsize
    except (ValueError, TypeError, LookupError, OverflowError) as cause:
        raise FormatError(f"the sparse tensor {shown(name)} is damaged: {cause}") from None
    limits.check("max_inflated_bytes", size, "the size of the graph's sparse tensors")
    try:
        dense = np.zeros(shape, entries.dtype)
        flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape)
        dense.reshape(-1)[flat] = entries
        return numpy_helper.from_array(dense, name)
    except (ValueError, TypeError, LookupError, NotImplementedError) as cause:
        raise FormatError(f"the sparse tensor {shown(name)} is damaged: {cause}") from None
