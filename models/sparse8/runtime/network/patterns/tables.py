"""What a graph's tables say of its inputs: the ids that exist, and the longest sequence.

These only make refusals quick and clear. Where they find nothing, ONNX Runtime still checks.
"""

from collections.abc import Iterator, Sequence

from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node

#: These keep the values of their first input.
_KEEPING = "Identity", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Expand", "DequantizeLinear"
_INDEX_TYPES = "tensor(int32)", "tensor(int64)"
_MAX_DEPTH = 8


def find_id_limits(flow: Dataflow, inputs: Sequence[str]) -> dict[str, int]:
    found = ((name, _fewest_rows(flow, name)) for name in inputs)
    return {name: rows for name, rows in found if rows and flow.inferred[name].type in _INDEX_TYPES}


def find_length_limits(flow: Dataflow) -> dict[str, int]:
    limits: dict[str, int] = {}
    for node in flow.nodes:
        find = {"Slice": _sliced_positions, "Range": _counted_positions}.get(node.operator)
        dimension, limit = find(flow, node) if find else (None, None)
        if dimension and limit:
            limits[dimension] = min(limit, limits.get(dimension, limit))
    return limits


def _keeps(flow: Dataflow, node: Node) -> bool:
    is_cast = node.operator == "Cast" and flow.inferred[node.writes[0]].type in _INDEX_TYPES
    return is_cast or node.operator in _KEEPING


def _uses(flow: Dataflow, name: str) -> Iterator[tuple[str, Node]]:
    """Each reader of a tensor's values, and the name that it knows them by."""
    names = [name]
    for _ in range(_MAX_DEPTH):
        uses = [(name, reader) for name in names for reader in flow.readers[name]]
        yield from uses
        names = [it.writes[0] for name, it in uses if _keeps(flow, it) and it.inputs[0] == name]


def _lookups(flow: Dataflow, ids: str) -> Iterator[tuple[Node, int]]:
    """Each Gather that picks rows of a constant matrix by these ids, and the matrix's rows."""
    for name, node in _uses(flow, ids):
        if node.operator == "Gather" and node.inputs[1] == name and not node.attribute("axis", 0):
            stored = flow.made_by(node.inputs[0], "DequantizeLinear") or node
            table = flow.constants.get(stored.inputs[0])
            if table is not None and table.ndim == 2:
                yield node, len(table)


def _fewest_rows(flow: Dataflow, ids: str) -> int | None:
    return min((rows for _, rows in _lookups(flow, ids)), default=None)


def _dimension(flow: Dataflow, size: str) -> str | None:
    """The name of the dimension whose size this tensor holds."""
    for _ in range(_MAX_DEPTH):
        node = flow.makers.get(size)
        if node and (
            _keeps(flow, node) or (node.operator == "Add" and flow.scalar(node.inputs[1]) == 0)
        ):
            size = node.inputs[0]
    pick = flow.made_by(size, "Gather")
    shape = flow.made_by(pick.inputs[0] if pick else size, "Shape")
    if not shape:
        return None
    axes = slice(shape.attribute("start"), shape.attribute("end"))
    sizes = list(flow.inferred[shape.inputs[0]].shape[axes])
    index = flow.scalar(pick.inputs[1]) if pick else 0 if len(sizes) == 1 else None
    if index is None or not -len(sizes) <= index < len(sizes):
        return None
    name = sizes[int(index)]
    return name if isinstance(name, str) else None


def _counted_positions(flow: Dataflow, node: Node) -> tuple[str | None, int | None]:
    """table[range(length)]"""
    start, end, step = node.inputs
    if (flow.scalar(start), flow.scalar(step)) != (0, 1):
        return None, None
    return _dimension(flow, end), _fewest_rows(flow, node.writes[0])


def _sliced_positions(flow: Dataflow, node: Node) -> tuple[str | None, int | None]:
    """table[positions[:length]] + x. A slice stops at the end, but then the sum would fail."""
    positions = flow.constants.get(node.inputs[0])
    if positions is None or len(node.inputs) < 4:
        return None, None
    start, axis, *step = (flow.scalar(name) for name in (node.inputs[1], *node.inputs[3:]))
    dimension = _dimension(flow, node.inputs[2])
    if start != 0 or step not in ([], [1]) or axis not in (-1, positions.ndim - 1):
        return None, None
    for lookup, _ in _lookups(flow, node.writes[0]):
        for _, reader in _uses(flow, lookup.writes[0]):
            if reader.operator == "Add" and positions.shape[-1] > 1:
                lengths = (flow.inferred[name].shape[-2:-1] for name in reader.inputs)
                if any(dimension in length for length in lengths):
                    return dimension, positions.shape[-1]
    return None, None
