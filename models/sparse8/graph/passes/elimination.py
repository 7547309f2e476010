"""Removes nodes whose results nothing needs, or another node has already."""

from typing import Any

from sparse8.graph.dag import needed_for
from sparse8.graph.graph import Graph
from sparse8.graph.node import Node
from sparse8.graph.passes.constant_folding import is_foldable


def eliminate_dead_nodes(graph: Graph) -> None:
    graph.set_nodes(needed_for(graph.outputs, graph.nodes))


def eliminate_common_subexpressions(graph: Graph) -> None:
    """Keep one of the nodes that compute the same, as each block's copy of a mask does.

    A node that only copies its input goes too. The graph must have its types, and no fused node.
    """
    pinned = {name for node in graph.nodes if node.has_subgraphs for name in node.reads}
    pinned.update(graph.outputs)
    renamed: dict[str, str] = {}
    first: dict[Any, Any] = {}
    for name, array in graph.constants.arrays.items():
        if not graph.constants.is_large(name):
            renamed[name] = first.setdefault((array.dtype, array.shape, array.tobytes()), name)
    kept = []
    for node in graph.nodes:
        if (inputs := [renamed.get(name, name) for name in node.inputs]) != node.inputs:
            node = node.replace(inputs)
        if is_foldable(node):
            attributes = (each.SerializeToString() for each in node.proto.attribute)
            key = node.operator, *node.inputs, *map(bool, node.outputs), *attributes
            earlier = first.setdefault(key, node)
            same = node.inputs if is_no_op(graph, node) else earlier.writes
            if same != node.writes and pinned.isdisjoint(node.writes):
                renamed.update(zip(node.writes, same, strict=True))
                continue
        kept.append(node)
    graph.set_nodes(kept)


def is_no_op(graph: Graph, node: Node) -> bool:
    if node.operator == "Cast":
        return graph.dtype(node.inputs[0]) == graph.dtype(node.writes[0])
    return node.operator == "Identity"
