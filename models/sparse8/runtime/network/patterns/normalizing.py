"""Layer normalization, as one node or spelled out, and the residual sum before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node
from sparse8.spec.values import Array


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
    #: The sum's name, if something else reads it too.
    sum: str | None = None


def find_norms(flow: Dataflow) -> Iterator[NormMatch]:
    taken: set[Node] = set()
    for node in flow.nodes:
        find = {"LayerNormalization": _single, "ReduceMean": _spelled_out}.get(node.operator)
        if not find or not flow.is_float(node.inputs[0]) or not (match := find(flow, node)):
            continue
        add = flow.made_by(match.terms[0], "Add")
        if add and add not in taken and _adds_alike(flow, add):
            taken.add(add)
            total = match.terms[0]
            shared = total in flow.outputs or not set(flow.readers[total]) <= set(match.nodes)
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


def _vector(flow: Dataflow, name: str) -> Array | None:
    array = flow.constants.get(name)
    fits = array is not None and array.ndim == 1 and array.size > 1 and array.dtype == np.float32
    return array if fits else None


def _single(flow: Dataflow, node: Node) -> NormMatch | None:
    x, gain, shift = [*node.inputs, ""][:3]
    gains = _vector(flow, gain)
    if (
        gains is None
        or node.writes != node.proto.output[:1]
        or node.attribute("stash_type", 1) != 1
    ):
        return None
    shifts = _vector(flow, shift) if shift else np.zeros_like(gains)
    if shifts is None or shifts.shape != gains.shape:
        return None
    epsilon, axis = node.attribute("epsilon", 1e-5), node.attribute("axis", -1)
    return NormMatch([node], [x], node.writes[0], gains, shifts, epsilon, axis)


def _mean_axis(flow: Dataflow, node: Node) -> int | None:
    """The one axis that a ReduceMean averages and keeps."""
    given = flow.constants.get(node.inputs[1]) if len(node.inputs) > 1 else node.attribute("axes")
    if given is None or np.shape(given) != (1,) or node.attribute("keepdims", 1) != 1:
        return None
    return int(given[0])


def _other(node: Node, name: str) -> str:
    return node.inputs[node.inputs[0] == name]


def _spelled_out(flow: Dataflow, mean: Node) -> NormMatch | None:
    """d = x - mean(x);  d / sqrt(mean(d ** 2) + epsilon) * gains + shifts"""
    x, axis = mean.inputs[0], _mean_axis(flow, mean)
    centre = flow.only_reader(mean.writes[0], "Sub")
    if axis is None or not centre or centre.inputs != [x, mean.writes[0]]:
        return None
    centred = centre.writes[0]
    readers = flow.readers[centred]
    if len(readers) != 2 or centred in flow.outputs:
        return None
    square = readers[0]
    by_power = square.operator == "Pow" and flow.scalar(square.inputs[1]) == 2
    if not (by_power or (square.operator == "Mul" and square.inputs == [centred, centred])):
        return None

    chain = [square]
    for operator in ("ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"):
        if not (reader := flow.only_reader(chain[-1].writes[0], operator)):
            return None
        chain.append(reader)
    _, variance, soften, root, divide, gain, shift = chain
    epsilon = flow.scalar(_other(soften, variance.writes[0]))
    gains = _vector(flow, _other(gain, divide.writes[0]))
    shifts = _vector(flow, _other(shift, gain.writes[0]))
    if epsilon is None or gains is None or shifts is None or gains.shape != shifts.shape:
        return None
    if _mean_axis(flow, variance) != axis or divide.inputs != [centred, root.writes[0]]:
        return None
    return NormMatch([mean, centre, *chain], [x], shift.writes[0], gains, shifts, epsilon, axis)
