"""The float side: layers as they were trained, and sample inputs for them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparse8.advice import option
from sparse8.errors import ParameterError, StateError, TensorError
from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS
from sparse8.spec.parameters import QParams
from sparse8.spec.values import Array

FEWEST_ROWS = 16
FEATURES_PER_ROW = 4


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

    def product(self, x: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            product: Array = x @ self.weight.T
        if not np.isfinite(product).all():
            raise TensorError(f"{self.name} overflows float32 on the calibration rows")
        return product

    def finish(self, product: Array) -> Array:
        """Add the bias and apply the activation."""
        y = product if self.bias is None else product + self.bias
        return ACTIVATIONS[self.activation].function(y)

    def __call__(self, x: Array) -> Array:
        return self.finish(self.product(x))


def calibration_rows(samples: Any, layer: FloatLayer) -> Array:
    """Sample inputs of any rank, as float32 `[rows, in_features]`."""
    x = values.finite_floats(samples, option("calibration"), TensorError)
    if x.shape[-1:] != (layer.in_features,):
        message = (
            f"{option('calibration')} has shape {list(x.shape)}; "
            f"it must be [rows, {layer.in_features}], the inputs of {layer.name}"
        )
        if x.shape[-1:] == (layer.out_features,):
            message += ". If the weights are stored [in, out], they must be read transposed"
        raise TensorError(message)
    return x.reshape(-1, layer.in_features)


def rows_needed(in_features: int) -> int:
    """Below this, sample rows say too little about how the features move together."""
    return max(FEWEST_ROWS, math.ceil(in_features / FEATURES_PER_ROW))


def distinct_rows(x: Array) -> Array:
    """The index of each row's first appearance, in order."""
    whole = np.ascontiguousarray(x).view(f"V{x.shape[1] * x.itemsize}").ravel()
    return np.sort(np.unique(whole, return_index=True)[1])


def require_rows(found: int, needed: int, in_features: int) -> None:
    if found < needed:
        raise TensorError(
            f"{option('calibration')} has {found} distinct rows; a sound refit of "
            f"{in_features} input features needs at least {needed}, and gains from "
            f"{2 * max(in_features, needed)} or more"
        )
