"""The activations that a layer can end in, as one operator or spelled out in several."""

import math
from dataclasses import dataclass
from functools import partial

from sparse8.graph.graph import Graph
from sparse8.graph.matcher import Match, Op, Pattern, fuse, op
from sparse8.spec.activations import ACTIVATIONS, GELU


@dataclass(frozen=True)
class Activation:
    #: Its key in `ACTIVATIONS`.
    name: str
    x: str

    @property
    def inputs(self) -> list[str]:
        return [self.x]


def _gelu(scaling: Op, first: str | float, second: str | float, third: str | float) -> Pattern:
    return Pattern(
        scaling,
        op("erf", "Erf", "scaled"),
        op("sum", "Add", "erf", 1.0),
        op("partial", "Mul", first, second),
        op("y", "Mul", "partial", third),
    )


_SCALINGS = op("scaled", "Div", "x", math.sqrt(2)), op("scaled", "Mul", "x", math.sqrt(0.5))
_FACTORS: tuple[tuple[str | float, ...], ...] = (
    ("x", "sum", 0.5),
    ("x", 0.5, "sum"),
    ("sum", 0.5, "x"),
)
#: The activations that tools write as several operators. We write the first form of each.
SPELLED_OUT: dict[str, tuple[Pattern, ...]] = {
    # x * (1 + erf(x / sqrt(2))) * 0.5, with its factors in any order. `Gelu` needs opset 20.
    GELU: tuple(_gelu(scaling, *factors) for scaling in _SCALINGS for factors in _FACTORS),
}


def fuse_activations(graph: Graph) -> None:
    for name, row in ACTIVATIONS.items():
        single = [Pattern(op("y", row.operator, "x"))] if row.operator else []
        for pattern in (*single, *SPELLED_OUT.get(name, ())):
            fuse(graph, pattern, partial(_describe, name))


def _describe(name: str, graph: Graph, match: Match) -> Activation | None:
    return Activation(name, match.names["x"]) if match.names["x"] else None
