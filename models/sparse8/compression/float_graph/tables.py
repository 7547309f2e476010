"""Embedding tables in 8 bits, with a scale for each row."""

from dataclasses import replace

from onnx import NodeProto, TensorProto, helper, numpy_helper

from sparse8.compression.chain import quantize_weights
from sparse8.compression.float_graph.graph import FloatGraph, with_nodes

_LARGE = 2**18


def with_small_tables(graph: FloatGraph) -> FloatGraph | None:
    """None if the graph has no large table that it only picks rows of."""
    flow, added = graph.flow, []
    tables = {
        name: array
        for name, array in flow.constants.items()
        if array.dtype == "float32" and array.ndim == 2 and array.size >= _LARGE
        if name not in flow.outputs and flow.readers[name] and abs(array).max() < float("inf")
        if all(x.operator == "Gather" and not x.attribute("axis") for x in flow.readers[name])
    }
    for name, array in tables.items():
        rows, scales = quantize_weights(array)
        added.append(numpy_helper.from_array(rows, f"{name}:int8"))
        added.append(numpy_helper.from_array(scales[:, None], f"{name}:scales"))
    nodes: list[NodeProto] = []
    for node in graph.model.graph.node:
        nodes += _lookup(node) if node.op_type == "Gather" and node.input[0] in tables else [node]
    return replace(graph, model=with_nodes(graph.model, nodes, added)) if tables else None


def _lookup(gather: NodeProto) -> list[NodeProto]:
    (table, ids), (y,) = gather.input, gather.output
    return [
        helper.make_node("Gather", [f"{table}:int8", ids], [f"{y}:int8"]),
        helper.make_node("Gather", [f"{table}:scales", ids], [f"{y}:scales"]),
        helper.make_node("Cast", [f"{y}:int8"], [f"{y}:steps"], to=TensorProto.FLOAT),
        helper.make_node("Mul", [f"{y}:steps", f"{y}:scales"], [y]),
    ]
