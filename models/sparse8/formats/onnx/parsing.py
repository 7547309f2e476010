"""From bytes to a model whose nodes can be walked: functions inlined, and constants dense."""

import math

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import (
    ModelProto,
    SparseTensorProto,
    TensorProto,
    numpy_helper,
)

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.external_data import with_data
from sparse8.formats.onnx.local_functions import check_inlined_size, inlined
from sparse8.graph.proto_traversal import every_node


def parse(data: bytes | memoryview, limits: Limits) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(data)
    except (DecodeError, UnicodeError) as cause:
        raise FormatError(f"the file is truncated, damaged or not ONNX: {cause}") from None
    if not model.HasField("graph"):
        raise FormatError("the file is truncated or not ONNX: it has no graph")
    check_inlined_size(model, limits)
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


def flattened(model: ModelProto, limits: Limits) -> ModelProto:
    """The model with no functions and no sparse initializers. The one given may change."""
    if model.functions:
        model = inlined(model)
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
