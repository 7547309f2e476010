"""What a graph's embedding tables say of its inputs: the ids that exist, and the longest sequence.

These only make refusals quick and clear. Where they find nothing, ONNX Runtime still checks.
"""

from collections.abc import Iterator, Sequence

from sparse8.graph.graph import Graph
from sparse8.graph.node import Node

#: These keep the values of their first input.
_KEEPING = "Identity", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Expand", "DequantizeLinear"
_INDEX_TYPES = "int32", "int64"
_MAX_DEPTH = 8


def find_id_limits(graph: Graph, inputs: Sequence[str]) -> dict[str, int]:
    found = ((name, _fewest_rows(graph, name)) for name in inputs)
    return {name: rows for name, rows in found if rows and graph.dtype(name) in _INDEX_TYPES}


def find_length_limits(graph: Graph) -> dict[str, int]:
    limits: dict[str, int] = {}
    for node in graph.nodes:
        find = {"Slice": _sliced_positions, "Range": _counted_positions}.get(node.operator)
        dimension, limit = find(graph, node) if find else (None, None)
        if dimension and limit:
            limits[dimension] = min(limit, limits.get(dimension, limit))
    return limits


def _keeps(graph: Graph, node: Node) -> bool:
    is_cast = node.operator == "Cast" and graph.dtype(node.writes[0]) in _INDEX_TYPES
    return is_cast or node.operator in _KEEPING


def _uses(graph: Graph, name: str) -> Iterator[tuple[str, Node]]:
    """Each reader of a tensor's values, and the name that it knows them by."""
    names = [name]
    for _ in range(_MAX_DEPTH):
        uses = [(name, reader) for name in names for reader in graph.consumers[name]]
        yield from uses
        names = [it.writes[0] for name, it in uses if _keeps(graph, it) and it.inputs[0] == name]


def _lookups(graph: Graph, ids: str) -> Iterator[tuple[Node, int]]:
    """Each Gather that picks rows of a constant matrix by these ids, and the matrix's rows."""
    for name, node in _uses(graph, ids):
        if node.operator == "Gather" and node.inputs[1] == name and not node.attribute("axis", 0):
            stored = graph.producer(node.inputs[0], "DequantizeLinear") or node
            table = graph.constants.arrays.get(stored.inputs[0])
            if table is not None and table.ndim == 2:
                yield node, len(table)


def _fewest_rows(graph: Graph, ids: str) -> int | None:
    return min((rows for _, rows in _lookups(graph, ids)), default=None)


def _dimension(graph: Graph, size: str) -> str | None:
    """The name of the dimension whose size this tensor holds."""
    for _ in range(_MAX_DEPTH):
        node = graph.producers.get(size)
        if node and (
            _keeps(graph, node)
            or (node.operator == "Add" and graph.constants.scalar(node.inputs[1]) == 0)
        ):
            size = node.inputs[0]
    pick = graph.producer(size, "Gather")
    shape = graph.producer(pick.inputs[0] if pick else size, "Shape")
    if not shape:
        return None
    axes = slice(shape.attribute("start"), shape.attribute("end"))
    sizes = list(graph.shape(shape.inputs[0])[axes])
    index = graph.constants.scalar(pick.inputs[1]) if pick else 0 if len(sizes) == 1 else None
    if index is None or not -len(sizes) <= index < len(sizes):
        return None
    name = sizes[int(index)]
    return name if isinstance(name, str) else None


def _counted_positions(graph: Graph, node: Node) -> tuple[str | None, int | None]:
    """table[range(length)]"""
    start, end, step = node.inputs
    if (graph.constants.scalar(start), graph.constants.scalar(step)) != (0, 1):
        return None, None
    return _dimension(graph, end), _fewest_rows(graph, node.writes[0])


def _sliced_positions(graph: Graph, node: Node) -> tuple[str | None, int | None]:
    """table[positions[:length]] + x. A slice stops at the end, but then the sum would fail."""
    positions = graph.constants.arrays.get(node.inputs[0])
    if positions is None or len(node.inputs) < 4:
        return None, None
    start, axis, *step = (
        graph.constants.scalar(name) for name in (node.inputs[1], *node.inputs[3:])
    )
    dimension = _dimension(graph, node.inputs[2])
    if start != 0 or step not in ([], [1]) or axis not in (-1, positions.ndim - 1):
        return None, None
    for lookup, _ in _lookups(graph, node.writes[0]):
        for _, reader in _uses(graph, lookup.writes[0]):
            if reader.operator == "Add" and positions.shape[-1] > 1:
                lengths = (graph.shape(name)[-2:-1] for name in reader.inputs)
                if any(dimension in length for length in lengths):
                    return dimension, positions.shape[-1]
    return None, None
