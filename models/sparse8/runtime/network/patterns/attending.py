"""Attention. All but the two products and the softmax may be absent:

scores = (queries * a) @ (keys * b) * c          or divided by them
scores = where(condition, scores, fill)          or with the branches exchanged
scores = scores + bias + another bias
output = softmax(scores) @ values                with NaN weights made 0

From opset 23 it may also be one Attention node.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import TensorProto

from sparse8.kernels.operators.attention import MAX_BIASES
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.nodes import Node

#: Before this opset, Softmax's default axis is 1.
_LAST_AXIS_OPSET = 13


@dataclass
class AttentionMatch:
    nodes: list[Node]
    #: Softmax's. The kernel applies only if it is the last one.
    axis: int
    queries: str = ""
    keys: str = ""
    values: str = ""
    output: str = ""
    #: The constant factors together, then each computed one and whether it divides.
    scale: float = 1.0
    factors: list[tuple[str, bool]] = field(default_factory=list)
    condition: str = ""
    keeps_if_true: bool = False
    fill: float = 0.0
    #: In the order in which they are added.
    biases: list[str] = field(default_factory=list)
    #: An Attention node's operands have four axes, and its keys are not yet transposed.
    is_one_node: bool = False
    divides_by_root_of_features: bool = False


def find_attention(flow: Dataflow) -> Iterator[AttentionMatch]:
    for node in flow.nodes:
        if node.operator == "Attention" and (match := _one_node(flow, node)):
            yield match
        if node.operator != "Softmax" or not flow.is_float(node.inputs[0]):
            continue
        default_axis = -1 if flow.opset >= _LAST_AXIS_OPSET else 1
        match = AttentionMatch([node], node.attribute("axis", default_axis))
        if _take_mixing(flow, match, node) and _take_scores(flow, match, node.inputs[0]):
            match.nodes = sorted(set(match.nodes), key=lambda node: node.position)
            if _is_closed(flow, match):
                yield match


def _one_node(flow: Dataflow, node: Node) -> AttentionMatch | None:
    """With no cache of keys, no cap, no causal mask of its own, and no other output."""
    queries, keys, values, mask, *caches = [*node.inputs, ""]
    settings = {each.name for each in node.proto.attribute if node.attribute(each.name)}
    if any(caches) or node.writes != node.proto.output[:1] or settings - {"scale"}:
        return None
    scale = node.attribute("scale")
    if scale is not None and not scale > 0:
        return None
    match = AttentionMatch([node], -1, queries, keys, values, node.writes[0], scale or 1.0)
    match.is_one_node, match.divides_by_root_of_features = True, scale is None
    if mask and flow.inferred[mask].type == "tensor(bool)":
        match.condition, match.keeps_if_true, match.fill = mask, True, -math.inf
    elif mask:
        match.biases = [mask]
    return match if all(map(flow.is_float, [queries, keys, values, *match.biases])) else None


def _is_closed(flow: Dataflow, match: AttentionMatch) -> bool:
    inside = {name for node in match.nodes for name in node.writes} - {match.output}
    operands = [match.queries, match.keys, match.values, match.condition, *match.biases]
    operands += [name for name, _ in match.factors]
    readers = {reader for name in inside for reader in flow.readers[name]}
    return inside.isdisjoint([*flow.outputs, *operands]) and readers <= set(match.nodes)


def _take_mixing(flow: Dataflow, match: AttentionMatch, softmax: Node) -> bool:
    weights = softmax.writes[0]
    while (cast := flow.only_reader(weights, "Cast", "Identity")) and flow.is_float(cast.writes[0]):
        match.nodes.append(cast)
        weights = cast.writes[0]
    # NaN weights make the output NaN, and then the step leaves the nodes to ONNX Runtime.
    if [node.operator for node in flow.readers[weights]] == ["IsNaN", "Where"]:
        is_nan, where = flow.readers[weights]
        if where.inputs[::2] != [is_nan.writes[0], weights] or flow.scalar(where.inputs[1]) is None:
            return False
        match.nodes += [is_nan, where]
        weights = where.writes[0]
    product = flow.only_reader(weights, "MatMul")
    if not product or product.inputs[0] != weights:
        return False
    match.nodes.append(product)
    match.values, match.output = product.inputs[1], product.writes[0]
    return True


def _take_scores(flow: Dataflow, match: AttentionMatch, scores: str) -> bool:
    while len(match.biases) < MAX_BIASES and (add := flow.made_by(scores, "Add")):
        scores, bias = add.inputs
        if not _leads_to_product(flow, scores):
            bias, scores = add.inputs
        match.biases.insert(0, bias)
        match.nodes.append(add)
    if where := flow.made_by(scores, "Where"):
        condition, if_true, if_false = where.inputs
        match.keeps_if_true = flow.scalar(if_true) is None
        scores, fill = (if_true, if_false) if match.keeps_if_true else (if_false, if_true)
        if (number := flow.scalar(fill)) is None:
            return False
        match.nodes.append(where)
        match.fill, match.condition = number, _take_expansion(flow, match, condition, scores)
    product = flow.made_by(_take_factors(flow, match, scores), "MatMul")
    if not product:
        return False
    match.nodes.append(product)
    match.queries, match.keys = (_take_factors(flow, match, name) for name in product.inputs)
    return True


def _leads_to_product(flow: Dataflow, name: str, depth: int = 4) -> bool:
    if flow.made_by(name, "MatMul"):
        return True
    node = flow.made_by(name, "Mul", "Div", "Where", "Add")
    return bool(node and depth and any(_leads_to_product(flow, x, depth - 1) for x in node.inputs))


def _take_expansion(flow: Dataflow, match: AttentionMatch, condition: str, scores: str) -> str:
    """Expanding the condition to the scores' shape does no more than Where's broadcast."""
    cast = flow.made_by(condition, "Cast")
    casts = [cast] if cast and cast.attribute("to") == TensorProto.BOOL else []
    expand = flow.made_by(casts[0].inputs[0] if casts else condition, "Expand")
    shape = expand and flow.made_by(expand.inputs[1], "Shape")
    if not expand or not shape or shape.inputs != [scores]:
        return condition
    if shape.attribute("start", 0) or shape.attribute("end") is not None:
        return condition
    match.nodes += [*casts, expand, shape]
    return expand.inputs[0]


def _take_factors(flow: Dataflow, match: AttentionMatch, name: str) -> str:
    """Takes the scalings that lead to a tensor. Returns what they scale."""
    while (node := flow.made_by(name, "Mul", "Div")) and not _has_other_uses(flow, match, name):
        scaled, factor = node.inputs
        divides = node.operator == "Div"
        if not divides and not _is_single(flow, factor):
            factor, scaled = node.inputs
        if not _is_single(flow, factor):
            break
        if number := flow.scalar(factor):
            match.scale = match.scale / number if divides else match.scale * number
        else:
            match.factors.append((factor, divides))
        match.nodes.append(node)
        name = scaled
    return name


def _has_other_uses(flow: Dataflow, match: AttentionMatch, name: str) -> bool:
    return name in flow.outputs or not set(flow.readers[name]) <= set(match.nodes)


def _is_single(flow: Dataflow, name: str) -> bool:
    """Whether it is one number: a constant, or the root of a size."""
    if flow.is_constant(name):
        return flow.scalar(name) is not None
    shape = list(flow.inferred[name].shape)
    return shape == [1] or (len(shape) <= 1 and bool(flow.made_by(name, "Sqrt")))
