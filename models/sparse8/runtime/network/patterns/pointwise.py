"""DequantizeLinear, a bias, an activation and QuantizeLinear: any of them, in this order."""

import math
from collections.abc import Set
from dataclasses import dataclass, field

import numpy as np

from sparse8.kernels.operators.pointwise import Coding
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node
from sparse8.spec.activations import GELU, NONE, RELU
from sparse8.spec.values import SMALLEST_NORMAL, Array

_BYTES = {"tensor(uint8)": np.dtype(np.uint8), "tensor(int8)": np.dtype(np.int8)}
#: A pair with any other attribute has blocks, or another precision.
_PLAIN_ATTRIBUTES = {"axis", "saturate"}


@dataclass
class PointwiseMatch:
    output: str
    #: It moves back as nodes are taken.
    input: str
    #: In order.
    nodes: list[Node] = field(default_factory=list)
    takes: Coding | None = None
    bias: Array | None = None
    activation: str = NONE
    gives: Coding | None = None


def pointwise_ending_at(flow: Dataflow, last: Node, free: Set[Node]) -> PointwiseMatch | None:
    """The longest run of `free` nodes."""
    match = PointwiseMatch(last.writes[0], last.writes[0])

    def take(nodes: list[Node], source: str) -> bool:
        """Unless their results are wanted elsewhere."""
        inside = {name for node in nodes for name in node.writes} - {match.output}
        readers = {reader for name in inside for reader in flow.readers[name]}
        if not inside.isdisjoint(flow.outputs) or not readers <= {*nodes, *match.nodes}:
            return False
        if not free >= set(nodes):
            return False
        match.nodes[:0], match.input = sorted(nodes, key=lambda node: node.position), source
        return True

    if last.operator == "QuantizeLinear" and flow.is_float(last.inputs[0]):
        match.gives = _coding(flow, last, match.output)
        if match.gives:
            take([last], last.inputs[0])
    if not flow.is_float(match.input):
        return None
    if (found := _activation(flow, match.input)) and take(*found[1:]):
        match.activation = found[0]
    if add := flow.made_by(match.input, "Add"):
        for x, bias in (add.inputs, add.inputs[::-1]):
            if flow.vector(bias) is not None and take([add], x):
                match.bias = flow.vector(bias)
                break
    if node := flow.made_by(match.input, "DequantizeLinear"):
        coding = _coding(flow, node, node.inputs[0])
        if coding and take([node], node.inputs[0]):
            match.takes = coding
    return match if match.nodes else None


def _coding(flow: Dataflow, node: Node, coded: str) -> Coding | None:
    """One constant pair for the whole tensor."""
    _, scale_name, zero_name = [*node.inputs, ""][:3]
    scale, zero_point = flow.scalar(scale_name), flow.scalar(zero_name) if zero_name else 0
    if scale is None or zero_point is None or not SMALLEST_NORMAL <= scale < math.inf:
        return None
    settings = {each.name for each in node.proto.attribute if node.attribute(each.name)}
    dtype = _BYTES.get(flow.inferred[coded].type) if coded in flow.inferred else None
    if dtype is None or settings - _PLAIN_ATTRIBUTES or not flow.is_float(scale_name):
        return None
    return Coding(scale, int(zero_point), dtype)


def _activation(flow: Dataflow, name: str) -> tuple[str, list[Node], str] | None:
    """The activation that makes this tensor, its nodes, and its input."""
    node = flow.made_by(name, "Relu", "Gelu", "com.microsoft.Gelu", "Mul")
    if not node or node.attribute("approximate", b"none") != b"none":
        return None
    if node.operator != "Mul":
        return RELU if node.operator == "Relu" else GELU, [node], node.inputs[0]
    # x * (1 + erf(x / sqrt(2))) * 0.5, with its three factors in any order.
    for partial in node.inputs:
        inner = flow.made_by(partial, "Mul")
        factors = [*inner.inputs, node.other_input(partial)] if inner else []
        others = [each for each in factors if flow.scalar(each) != 0.5]
        if inner and len(others) == 2:
            for x, total in (others, others[::-1]):
                if nodes := _one_plus_erf(flow, x, total):
                    return GELU, [*nodes, inner, node], x
    return None


def _one_plus_erf(flow: Dataflow, x: str, total: str) -> list[Node]:
    """The nodes of total = 1 + erf(x / sqrt(2)), or none."""
    add = flow.made_by(total, "Add")
    others = [each for each in add.inputs if flow.scalar(each) != 1] if add else []
    erf = flow.made_by(others[0], "Erf") if len(others) == 1 else None
    scaling = erf and flow.made_by(erf.inputs[0], "Div", "Mul")
    if not add or not erf or not scaling:
        return []
    divides = scaling.operator == "Div"
    if x not in scaling.inputs[: 1 if divides else 2]:
        return []
    root = float(np.sqrt(np.float32(2 if divides else 0.5)))
    return [scaling, erf, add] if flow.scalar(scaling.other_input(x)) == root else []
