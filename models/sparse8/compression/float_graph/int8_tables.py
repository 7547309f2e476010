"""Embedding tables in 8 bits, with a scale for each row."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.compression.quantize.weights import quantize_weights
from sparse8.graph import Graph, Node, passes

_LARGE = 2**18


def with_small_tables(source: FloatGraph) -> FloatGraph | None:
    """None if the graph has no large table that it only picks rows of."""
    graph = source.graph.copy()
    tables = [name for name in graph.constants.arrays if _is_table(graph, name)]
    if not tables:
        return None
    arrays = graph.constants.arrays
    for name in tables:
        rows, scales = quantize_weights(arrays.pop(name))
        arrays |= {f"{name}:int8": rows, f"{name}:scales": scales[:, None]}
    graph.replace_nodes({x: _lookup(x) for name in tables for x in graph.consumers[name]})
    passes.infer_types(graph)
    return replace(source, graph=graph)


def _is_table(graph: Graph, name: str) -> bool:
    array, readers = graph.constants[name], graph.consumers[name]
    is_large = array.dtype == np.float32 and array.ndim == 2 and array.size >= _LARGE
    if not is_large or not readers or name in graph.outputs:
        return False
    picks_rows = all(x.operator == "Gather" and not x.attribute("axis", 0) for x in readers)
    return picks_rows and bool(np.isfinite(array).all())


def _lookup(gather: Node) -> list[Node]:
    (table, ids), (y,) = gather.inputs, gather.outputs
    return [
        Node.new("Gather", [f"{table}:int8", ids], f"{y}:int8"),
        Node.new("Gather", [f"{table}:scales", ids], f"{y}:scales"),
        Node.new("Cast", [f"{y}:int8"], f"{y}:steps", to=TensorProto.FLOAT),
        Node.new("Mul", [f"{y}:steps", f"{y}:scales"], y),
    ]
