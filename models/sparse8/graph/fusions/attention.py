"""Scaled dot-product attention. All but the two products and the softmax may be absent:

    scores = (queries * a) @ (keys * b) * c          or divided by them
    scores = where(condition, scores, fill)          or with the branches exchanged
    scores = scores + bias + another bias
    output = softmax(scores) @ values                with NaN weights made 0

From opset 23 it may also be one `Attention` node.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from onnx import TensorProto

from sparse8.graph.graph import Graph
from sparse8.graph.matcher import ANY, Match, Op, Pattern, alias, fuse, op


class Factor(NamedTuple):
    """One number that is computed at each call, such as the root of a head's size."""

    tensor: str
    divides: bool


@dataclass(frozen=True)
class Attention:
    queries: str
    keys: str
    values: str
    #: The constant factors together.
    scale: float = 1.0
    factors: tuple[Factor, ...] = ()
    #: A score becomes `fill` unless the truth of `condition` is `keeps_if_true`.
    condition: str = ""
    keeps_if_true: bool = True
    fill: float = -math.inf
    #: In the order in which they are added.
    biases: tuple[str, ...] = ()
    #: Softmax's. Only a call's shapes may show whether it is the last one, as it must be.
    axis: int = -1
    #: ONNX's `Attention` takes operands of four axes, and keys that are not yet transposed.
    is_onnx_operator: bool = False
    divides_by_root_of_features: bool = False

    @property
    def inputs(self) -> list[str]:
        masks = filter(None, (self.condition, *self.biases))
        return [self.queries, self.keys, self.values, *masks, *(x.tensor for x in self.factors)]


def _optionally_scaled(result: str, x: str) -> list[Op]:
    factor = f"{result}_factor"
    return [op(result, "Mul", x, factor), op(result, "Div", x, factor), alias(result, x)]


#: Each scaling's result and its operand, with the last of each tensor first.
_SCALINGS = {
    **{"scaled": "scaled_once", "scaled_once": "product"},
    **{"left": "left_once", "left_once": "queries"},
    **{"right": "right_once", "right_once": "keys"},
}
_SPELLED_OUT = Pattern(
    op("product", "MatMul", "left", "right"),
    *(each for scaling in _SCALINGS.items() for each in _optionally_scaled(*scaling)),
    # Expanding the condition to the scores' shape does no more than Where's broadcast.
    op("shape", "Shape", "scaled"),
    op("expanded", "Expand", "condition", "shape"),
    op("mask", "Cast", "expanded", to=TensorProto.BOOL),
    alias("mask", "expanded"),
    alias("mask", "condition"),
    op("filled", "Where", "mask", "scaled", "fill"),
    op("filled", "Where", "mask", "fill", "scaled"),
    alias("filled", "scaled"),
    op("biased", "Add", "filled", "first_bias"),
    alias("biased", "filled"),
    op("scores", "Add", "biased", "second_bias"),
    alias("scores", "biased"),
    op("weights", "Softmax", "scores", axis=ANY),
    # NaN weights make the kernel's output NaN, and then the body runs instead.
    op("is_nan", "IsNaN", "weights"),
    op("guarded", "Where", "is_nan", "stand_in", "weights"),
    alias("guarded", "weights"),
    op("y", "MatMul", "guarded", "values"),
)
#: With no cache of keys, no cap, no window, no causal mask of its own, and no other output.
_OPERATOR = Pattern(op("y", "Attention", "queries", "keys", "values", "mask", scale=ANY))


def fuse_attention(graph: Graph) -> None:
    fuse(graph, _SPELLED_OUT, _describe_spelled_out)
    fuse(graph, _OPERATOR, _describe_operator)


def _describe_spelled_out(graph: Graph, match: Match) -> Attention | None:
    names, nodes, scalar = match.names, match.nodes, graph.constants.scalar
    numbers = {x: scalar(names[x]) for x in ("fill", "stand_in") if x in names}
    if None in numbers.values() or not graph.is_float32(names["scores"]):
        return None
    scale, factors = 1.0, []
    for scaling in filter(nodes.__contains__, _SCALINGS):
        factor = Factor(names[f"{scaling}_factor"], nodes[scaling].operator == "Div")
        if not _is_one_number(graph, factor.tensor):
            return None
        if number := scalar(factor.tensor):
            scale = scale / number if factor.divides else scale * number
        else:
            factors.append(factor)
    return Attention(
        names["queries"],
        names["keys"],
        names["values"],
        scale,
        tuple(factors),
        condition=names.get("condition", ""),
        keeps_if_true="filled" in nodes and nodes["filled"].inputs[1] == names["scaled"],
        fill=numbers.get("fill") or 0.0,
        biases=tuple(names[x] for x in ("first_bias", "second_bias") if x in names),
        axis=graph.setting(nodes["weights"], "axis"),
    )


def _is_one_number(graph: Graph, name: str) -> bool:
    if name in graph.constants:
        return graph.constants.scalar(name) is not None
    # Types don't tell a scalar from an unknown rank, but a root is mostly that of a size.
    is_root = graph.rank(name) <= 1 and graph.producer(name, "Sqrt") is not None
    return graph.shape(name) == (1,) or is_root


def _describe_operator(graph: Graph, match: Match) -> Attention | None:
    queries, keys, values, mask = match.nodes["y"].operands(4)
    scale = match.nodes["y"].attribute("scale")
    is_condition = graph.dtype(mask) == "bool"
    biases = (mask,) if mask and not is_condition else ()
    if not all(map(graph.is_float32, (queries, keys, values, *biases))):
        return None
    if scale is not None and not scale > 0:
        return None
    return Attention(
        queries,
        keys,
        values,
        scale or 1.0,
        condition=mask if is_condition else "",
        biases=biases,
        is_onnx_operator=True,
        divides_by_root_of_features=scale is None,
    )
