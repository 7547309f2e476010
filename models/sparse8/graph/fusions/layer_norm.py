"""Layer norm and RMS norm over one axis, and the residual sum before either.

d / sqrt(mean(d ** 2) + epsilon) * gains + shifts,   where d is x - mean(x), or x for RMS norm
"""

from dataclasses import dataclass, replace

import numpy as np

from sparse8.graph.graph import Graph
from sparse8.graph.matcher import ANY, Match, Pattern, alias, fuse, op
from sparse8.graph.node import FusedNode
from sparse8.spec.values import Array


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """With a `residual`, the node has the sum as a second output if something else needs it."""

    x: str
    gains: Array
    shifts: Array
    epsilon: float
    #: Only a call's shapes may show whether it is the last one, as it must be.
    axis: int
    #: False for RMS norm.
    subtracts_mean: bool
    #: What is added to `x` first.
    residual: str = ""

    @property
    def inputs(self) -> list[str]:
        return [self.x, self.residual] if self.residual else [self.x]


_OPERATOR = Pattern(
    op("y", "LayerNormalization", "x", "gains", "shifts", axis=ANY, epsilon=ANY),
    op("y", "RMSNormalization", "x", "gains", axis=ANY, epsilon=ANY),
)
_SPELLED_OUT = Pattern(
    op("mean", "ReduceMean", "x", axes=ANY),
    op("d", "Sub", "x", "mean"),
    alias("d", "x"),
    op("squares", "Pow", "d", 2.0),
    op("squares", "Mul", "d", "d"),
    op("variance", "ReduceMean", "squares", axes=ANY),
    op("padded", "Add", "variance", "epsilon"),
    op("root", "Sqrt", "padded"),
    op("inverse", "Reciprocal", "root"),
    op("inverse", "Div", 1.0, "root"),
    op("unit", "Div", "d", "root"),
    op("unit", "Mul", "d", "inverse"),
    op("scaled", "Mul", "unit", "gains"),
    op("y", "Add", "scaled", "shifts"),
    alias("y", "scaled"),
)
_AFTER_A_SUM = Pattern(op("sum", "Add", "x", "residual"), op("y", "sparse8.LayerNorm", "sum"))


def fuse_layer_norms(graph: Graph) -> None:
    fuse(graph, _OPERATOR, _describe_operator)
    fuse(graph, _SPELLED_OUT, _describe_spelled_out)


def fuse_skip_layer_norms(graph: Graph) -> None:
    """After `fuse_layer_norms`."""
    fuse(graph, _AFTER_A_SUM, _describe_skip, exported=["sum"])


def _describe_operator(graph: Graph, match: Match) -> LayerNorm | None:
    node = match.nodes["y"]
    epsilon, axis = node.attribute("epsilon", 1e-5), node.attribute("axis", -1)
    return _layer_norm(graph, match, epsilon, axis, node.operator == "LayerNormalization")


def _describe_spelled_out(graph: Graph, match: Match) -> LayerNorm | None:
    axes = graph.setting(match.nodes["variance"], "axes")
    epsilon, mean = graph.constants.scalar(match.names["epsilon"]), match.nodes.get("mean")
    if epsilon is None or len(axes or ()) != 1 or (mean and graph.setting(mean, "axes") != axes):
        return None
    return _layer_norm(graph, match, epsilon, axes[0], mean is not None)


def _layer_norm(
    graph: Graph, match: Match, epsilon: float, axis: int, subtracts_mean: bool
) -> LayerNorm | None:
    x, gains = match.names["x"], graph.constants.vector(match.names["gains"])
    if gains is None or not graph.is_float32(x):
        return None
    named = match.names.get("shifts")
    shifts = graph.constants.vector(named) if named else np.zeros_like(gains)
    if shifts is None or shifts.shape != gains.shape:
        return None
    return LayerNorm(x, gains, shifts, epsilon, axis, subtracts_mean)


def _describe_skip(graph: Graph, match: Match) -> LayerNorm | None:
    """Not where one term is plainly broadcast, as a bias or a table of positions is."""
    x, residual = terms = match.nodes["sum"].inputs
    ones = [[size == 1 for size in graph.shape(name)] for name in terms]
    if any(name in graph.constants for name in terms) or (all(ones) and ones[0] != ones[1]):
        return None
    node = match.nodes["y"]
    assert isinstance(node, FusedNode)
    norm: LayerNorm = node.fusion
    return replace(norm, x=x, residual=residual)
