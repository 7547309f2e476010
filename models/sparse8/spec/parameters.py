"""The parameters of a call, and what a layer stores in their place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparse8.advice import option
from sparse8.errors import ParameterError
from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS

QParams = tuple[float, int]
"""A scale, and a zero point as that of a uint8 tensor."""

DATATYPES: dict[str, type[np.generic]] = {
    "UINT8": np.uint8,
    "INT8": np.int8,
    "FP32": np.float32,
    "INT32": np.int32,
}
DYNAMIC_MODES = ("tensor", "row")
#: Whose formula for dynamic quantization a layer follows.
DYNAMIC_RULES = ("pytorch", "onnx")


class Parameter(NamedTuple):
    kind: type
    summary: str
    choices: tuple[str, ...] = ()


PARAMETERS = {
    "input_scale": Parameter(float, "The input's scale; give it with its zero point."),
    "input_zero_point": Parameter(int, "The input's zero point."),
    "output_scale": Parameter(float, "The output's scale; give it with its zero point."),
    "output_zero_point": Parameter(int, "The output's zero point."),
    "output_datatype": Parameter(str, "The type of the output.", tuple(DATATYPES)),
    "activation": Parameter(str, "The activation after the last layer.", tuple(ACTIVATIONS)),
    "dynamic": Parameter(
        str, "Quantize the input dynamically, by tensor or by row.", DYNAMIC_MODES
    ),
    "preserve_sparsity": Parameter(bool, "Dynamic quantization uses a symmetric range."),
    "force_scale_power_of_two": Parameter(bool, "Dynamic scales are powers of two."),
    "reduce_range": Parameter(bool, "Dynamic quantization uses seven bits."),
}
#: The parameters that shape a dynamic choice, each with its bit in a set of them.
DYNAMIC_OPTIONS = {
    name: 1 << bit
    for bit, name in enumerate(name for name, each in PARAMETERS.items() if each.kind is bool)
}
#: In place of all those: choose and round as ONNX's `DynamicQuantizeLinear` does.
ONNX_RULE = 1 << len(DYNAMIC_OPTIONS)


class Defaults(NamedTuple):
    """What a layer stores for the call. Zero points are those of uint8 tensors."""

    input_scale: float | None
    input_zero_point: int | None
    output_scale: float | None
    output_zero_point: int | None
    activation: str | None
    dynamic: str | None
    dynamic_rule: str | None

    def qparams(self, side: str) -> QParams | None:
        scale = getattr(self, f"{side}_scale")
        return None if scale is None else (scale, getattr(self, f"{side}_zero_point"))


def zero_point_shift(dtype: Any) -> int:
    """What turns a zero point of this datatype into the uint8 one."""
    return 128 if dtype == np.int8 else 0


def given_qparams(scale: Any, zero_point: Any, dtype: Any, prefix: str = "") -> QParams:
    shift = zero_point_shift(dtype)
    field = option(f"{prefix}zero_point")
    return (
        values.scale(scale, option(f"{prefix}scale"), ParameterError),
        values.integer(zero_point, field, -shift, 255 - shift, ParameterError) + shift,
    )


def dynamic_options(given: Mapping[str, Any]) -> int:
    return sum(
        bit
        for name, bit in DYNAMIC_OPTIONS.items()
        if values.boolean(given.get(name, False), option(name), ParameterError)
    )
