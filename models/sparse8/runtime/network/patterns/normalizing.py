"""Layer and RMS normalization, as one node or spelled out, and the residual sum before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node
from sparse8.spec.values import Array

#: The operators that normalize, and whether each subtracts the mean.
_CENTRES = {"LayerNormalization": True, "RMSNormalization": False}


class NormMatch(NamedTuple):
    #: In order.
    nodes: list[Node]
    #: The input, or the two tensors whose sum it is.
    terms: list[str]
    output: str
    gains: Array
    shifts: Array
    epsilon: float
    #: The kernel applies only if this is the last one.
    axis: int
    #: False for RMS normalization.
    centres: bool
    #: The sum's name, if something else reads it too.
    sum: str | None = None


def find_norms(flow: Dataflow) -> Iterator[NormMatch]:
    taken: set[Node] = set()
    for node in flow.nodes:
        if node.operator not in ("ReduceMean", *_CENTRES) or not flow.is_float(node.inputs[0]):
            continue
        match = _single(flow, node) if node.operator in _CENTRES else _spelled_out(flow, node)
        if not match:
            continue
        add = flow.made_by(match.terms[0], "Add")
        if add and add not in taken and _adds_alike(flow, add):
            taken.add(add)
            total = match.terms[0]
            shared = not _is_inside(flow, total, match.nodes)
            nodes = [add, *match.nodes]
            match = match._replace(nodes=nodes, terms=add.inputs, sum=total if shared else None)
        taken.update(match.nodes)
        yield match


def _adds_alike(flow: Dataflow, add: Node) -> bool:
    """False where one term is plainly broadcast, as a bias or a table of positions is."""
    if any(map(flow.is_constant, add.inputs)):
        return False
    left, right = (flow.inferred[name].shape for name in add.inputs)
    ones = [[size == 1 for size in shape] for shape in (left, right)]
    return not (left and right) or ones[0] == ones[1]


def _single(flow: Dataflow, node: Node) -> NormMatch | None:
    x, gain, shift = [*node.inputs, ""][:3]
    gains = flow.vector(gain)
    if (
        gains is None
        or node.writes != node.proto.output[:1]
        or node.attribute("stash_type", 1) != 1
    ):
        return None
    shifts = flow.vector(shift) if shift else np.zeros_like(gains)
    if shifts is None or shifts.shape != gains.shape:
        return None
    epsilon, axis = node.attribute("epsilon", 1e-5), node.attribute("axis", -1)
    return NormMatch(
        [node], [x], node.writes[0], gains, shifts, epsilon, axis, _CENTRES[node.operator]
    )


def _mean_axis(flow: Dataflow, node: Node) -> int | None:
    """The one axis that a ReduceMean averages and keeps."""
    given = flow.constants.get(node.inputs[1]) if len(node.inputs) > 1 else node.attribute("axes")
    if given is None or np.shape(given) != (1,) or node.attribute("keepdims", 1) != 1:
        return None
    return int(given[0])


def _spelled_out(flow: Dataflow, variance: Node) -> NormMatch | None:
    """d / sqrt(mean(d ** 2) + epsilon) * gains + shifts, where d is x or x - mean(x)"""
    axis, square = _mean_axis(flow, variance), flow.made_by(variance.inputs[0], "Pow", "Mul")
    if axis is None or not square:
        return None
    d, second = square.inputs
    if not (flow.scalar(second) == 2 if square.operator == "Pow" else second == d):
        return None
    nodes = [square]
    if not all(_extend(flow, nodes, operator) for operator in ("ReduceMean", "Add", "Sqrt")):
        return None
    epsilon = flow.scalar(nodes[2].other_input(variance.writes[0]))
    if epsilon is None or not _take_division(flow, nodes, d) or not _extend(flow, nodes, "Mul"):
        return None
    gains = flow.vector(nodes[-1].other_input(nodes[-2].writes[0]))
    if gains is None:
        return None

    shifts, scaled = np.zeros_like(gains), nodes[-1].writes[0]
    if add := flow.only_reader(scaled, "Add"):
        given = flow.vector(add.other_input(scaled))
        if given is not None and given.shape == gains.shape:
            nodes.append(add)
            shifts = given
    centring = _centring(flow, d, axis) if _is_inside(flow, d, nodes) else []
    x, output = centring[0].inputs[0] if centring else d, nodes[-1].writes[0]
    return NormMatch(centring + nodes, [x], output, gains, shifts, epsilon, axis, bool(centring))


def _extend(flow: Dataflow, nodes: list[Node], *operators: str) -> bool:
    """Appends the only reader of the last node, if it is one of these."""
    if reader := flow.only_reader(nodes[-1].writes[0], *operators):
        nodes.append(reader)
    return bool(reader)


def _take_division(flow: Dataflow, nodes: list[Node], d: str) -> bool:
    """d / root, or d * (1 / root)"""
    root = nodes[-1].writes[0]
    if not _extend(flow, nodes, "Div", "Reciprocal"):
        return False
    division = nodes[-1]
    if division.inputs == [d, root]:
        return True
    inverts = division.operator == "Reciprocal" or flow.scalar(division.inputs[0]) == 1
    return (
        inverts and _extend(flow, nodes, "Mul") and nodes[-1].other_input(division.writes[0]) == d
    )


def _is_inside(flow: Dataflow, name: str, nodes: list[Node]) -> bool:
    return name not in flow.outputs and set(flow.readers[name]) <= set(nodes)


def _centring(flow: Dataflow, d: str, axis: int) -> list[Node]:
    """The two nodes of d = x - mean(x), or none."""
    centre = flow.made_by(d, "Sub")
    mean = centre and flow.made_by(centre.inputs[1], "ReduceMean")
    if not centre or not mean or not _is_inside(flow, mean.writes[0], [centre]):
        return []
    fits = mean.inputs[0] == centre.inputs[0] and _mean_axis(flow, mean) == axis
    return [mean, centre] if fits else []
