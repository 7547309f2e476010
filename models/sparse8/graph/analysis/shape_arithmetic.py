"""Small tensors that depend on nothing but shapes and constants."""

from sparse8.graph.graph import Graph
from sparse8.graph.node import Node

#: None of these makes more elements than it reads, as long as their ranks stay below 2.
_OPERATORS = {
    *("Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Identity", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Sqrt", "Reciprocal", "Equal", "Where"),
}
_MAX_CONSTANT_SIZE = 16
#: Counting each once for every path to it, which also bounds the size of what they make.
_MAX_TERMS = 256


def find_shape_arithmetic(graph: Graph) -> dict[str, set[Node]]:
    """For each such tensor, the nodes that make it, back to the Shape nodes."""
    found: dict[str, set[Node]] = {}
    terms = {name: 1 for name, array in graph.constants.arrays.items() if _is_small(array.shape)}
    for node in graph.nodes:
        if node.operator == "Shape":
            found[node.writes[0]], terms[node.writes[0]] = {node}, 1
        elif node.operator in _OPERATORS and all(name in terms for name in node.reads):
            name, count = node.writes[0], 1 + sum(terms[name] for name in node.reads)
            if count <= _MAX_TERMS and graph.rank(name) < 2:
                found[name] = {node}.union(*(found.get(each, ()) for each in node.reads))
                terms[name] = count
    return found


def _is_small(shape: tuple[int, ...]) -> bool:
    return len(shape) < 2 and sum(shape) <= _MAX_CONSTANT_SIZE
