"""A graph's node as the ONNX and QCIR readers see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sparse8.errors import shown
from sparse8.formats.weights import Weights
from sparse8.spec.activations import RELU
from sparse8.spec.parameters import QParams
from sparse8.spec.values import Array

Role = Literal[
    "linear", "bias", "clip", "activation", "requantize", "identity", "quantize", "other"
]
"""`requantize` quantizes or dequantizes a layer's output, and `quantize` the next one's input."""
Bounds = tuple[Array | float, Array | float]
"""The least and the greatest value, each for all channels or for each."""


def nothing() -> None:
    return None


@dataclass(eq=False)
class Operator:
    """An operator. Its constants are read by the callables, and only if its layer is picked."""

    role: Role
    name: str
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    input_qparams: Callable[[], QParams | None] = nothing
    output_qparams: Callable[[], QParams | None] = nothing
    weights: Callable[[], Weights] | None = None
    bias: Callable[[], Array] | None = None
    bounds: Callable[[], Bounds] | None = None
    activation: str | None = None
    shape: tuple[int, ...] = ()
    """Of a layer's weight, as `[out, in]`."""
    width: int = 1
    """How many values a bias or a bound has."""
    dynamic_fields: Mapping[str, Any] = field(default_factory=dict)
    """The state's fields that say how a layer quantizes its input dynamically."""
    inexact: str | None = None
    """Why a network can't take it: in a chain, types, ranks and small roundings may change."""
    expects_floats: bool = False
    """Whether the graph multiplies an input that it has not quantized."""

    @property
    def reads(self) -> Sequence[str]:
        return self.inputs

    @property
    def writes(self) -> Sequence[str]:
        return [name for name in self.outputs if name]

    @property
    def is_curved(self) -> bool:
        """Whether it is an activation that bounds can't stand for, as they do for a ReLU."""
        return self.activation not in (None, RELU)

    @property
    def label(self) -> str:
        return f"the operator {shown(self.operator)} (node {shown(self.name)})"
