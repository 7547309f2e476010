"""A linear layer as it was trained."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparse8.errors import ParameterError, StateError
from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS
from sparse8.spec.parameters import QParams
from sparse8.spec.values import Array


@dataclass(frozen=True, eq=False)
class FloatLayer:
    """`activation(x @ weight.T + bias)`, in float32."""

    weight: Array
    bias: Array | None
    activation: str
    name: str
    transposed: bool
    folded: tuple[str, ...] = ()
    """The batch norms that it has absorbed."""
    grid: tuple[Array, Array] | None = None
    """The scales and zero points that it came quantized with."""
    input_qparams: QParams | None = None

    @classmethod
    def parse(
        cls, weight: Any, bias: Any, activation: str, name: str = "weight", transposed: bool = False
    ) -> "FloatLayer":
        """`transposed` says that `weight` comes as `[in, out]`."""
        weight = values.finite_floats(weight, name, StateError)
        if weight.ndim != 2 or not weight.size:
            raise StateError(
                f"{name} has shape {list(weight.shape)}; it must be "
                "[out_features, in_features], each 1 or more"
            )
        weight = np.ascontiguousarray(weight.T if transposed else weight)
        if bias is not None:
            bias = values.finite_floats(bias, "bias", StateError)
            if bias.shape != weight.shape[:1]:
                raise StateError(
                    f"bias has shape {list(bias.shape)}; it must be [{len(weight)}], as {name} "
                    f"is read as [out_features, in_features] = {list(weight.shape)}"
                )
        values.choice(activation, "activation", ACTIVATIONS, ParameterError)
        return cls(weight, bias, activation, name, transposed)

    @property
    def out_features(self) -> int:
        return int(self.weight.shape[0])

    @property
    def in_features(self) -> int:
        return int(self.weight.shape[1])

    def part(self, channels: Array | None = None, features: Array | None = None) -> "FloatLayer":
        """With only these output channels and input features, in their order. None is all."""
        weight, bias = self.weight, self.bias
        if channels is not None:
            weight, bias = weight[channels], None if bias is None else bias[channels]
        if features is not None:
            weight = weight.take(features, axis=1)
        return replace(self, weight=weight, bias=bias)

    def followed_by(self, gain: Array, shift: Array, name: str | None = None) -> "FloatLayer":
        """The layer that gives `(x @ weight.T + bias) * gain + shift`. `name` is a batch norm's."""
        bias = shift if self.bias is None else self.bias * gain + shift
        return self._folded(self.weight * gain[:, None].astype(np.float32), bias, name)

    def preceded_by(self, gain: Array, shift: Array, name: str | None = None) -> "FloatLayer":
        """The layer that gives, from `x`, what this one gives from `x * gain + shift`."""
        bias = self.weight @ shift + (0 if self.bias is None else self.bias)
        return self._folded(self.weight * gain.astype(np.float32), bias, name)

    def _folded(self, weight: Array, bias: Array, name: str | None) -> "FloatLayer":
        folded = (*self.folded, name) if name else self.folded
        return replace(self, weight=weight, bias=bias.astype(np.float32), folded=folded)
