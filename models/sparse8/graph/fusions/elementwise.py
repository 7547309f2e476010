"""DequantizeLinear, a bias, an activation and QuantizeLinear: any of them, in this order."""

import math
from dataclasses import dataclass

import numpy as np

from sparse8.graph.graph import Graph
from sparse8.graph.matcher import ANY, Match, Pattern, alias, fuse, op
from sparse8.graph.node import FusedNode, Node
from sparse8.spec.activations import NONE
from sparse8.spec.network import TensorQuantization
from sparse8.spec.values import SMALLEST_NORMAL, Array


@dataclass(frozen=True, eq=False)
class Elementwise:
    x: str
    #: None for floats.
    input_quantization: TensorQuantization | None
    bias: Array | None
    activation: str
    output_quantization: TensorQuantization | None

    @property
    def inputs(self) -> list[str]:
        return [self.x]


# With one scale the axis has no effect, and `saturate` has one only on float8.
_PATTERN = Pattern(
    op("real", "DequantizeLinear", "x", "x_scale", "x_zero_point", axis=ANY),
    alias("real", "x"),
    op("biased", "Add", "real", "bias"),
    alias("biased", "real"),
    op("activated", "sparse8.Activation", "biased"),
    alias("activated", "biased"),
    op("y", "QuantizeLinear", "activated", "y_scale", "y_zero_point", axis=ANY, saturate=ANY),
    alias("y", "activated"),
)


def fuse_elementwise(graph: Graph) -> None:
    """After `fuse_activations`."""
    fuse(graph, _PATTERN, _describe)


def _describe(graph: Graph, match: Match) -> Elementwise | None:
    names, nodes = match.names, match.nodes
    takes = _quantization(graph, nodes["real"], names["x"]) if "real" in nodes else None
    gives = _quantization(graph, nodes["y"], names["y"]) if "y" in nodes else None
    bias = graph.constants.vector(names["bias"]) if "biased" in nodes else None
    parts = {"real": takes, "biased": bias, "y": gives}
    if any(part is None and variable in nodes for variable, part in parts.items()):
        return None
    if not graph.is_float32(names["activated"]):
        return None
    node = nodes.get("activated")
    activation = node.fusion.name if isinstance(node, FusedNode) else NONE
    return Elementwise(names["x"], takes, bias, activation, gives)


def _quantization(graph: Graph, node: Node, quantized: str) -> TensorQuantization | None:
    """Only one constant scale and zero point for a whole 8-bit tensor."""
    _, scale_name, zero_point_name = node.operands(3)
    scale = graph.constants.scalar(scale_name)
    zero_point = graph.constants.scalar(zero_point_name) if zero_point_name else 0
    if scale is None or zero_point is None or not SMALLEST_NORMAL <= scale < math.inf:
        return None
    if graph.dtype(quantized) not in ("uint8", "int8") or not graph.is_float32(scale_name):
        return None
    return TensorQuantization(scale, int(zero_point), np.dtype(graph.dtype(quantized)))
