"""Computations that take several standard operators. The reader matches what the writer emits."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import TensorProto

from sparse8.spec.activations import GELU
from sparse8.spec.values import SMALLEST_NORMAL


class Line(NamedTuple):
    """One node. Text is a variable, and empty for an absent input; a number is a float32."""

    outputs: tuple[str, ...]
    operator: str
    inputs: tuple[str | float, ...]
    attributes: Mapping[str, Any]


Formula = tuple[Line, ...]
"""Lines in running order. The last gives the result, `y`."""


def line(outputs: str, operator: str, *inputs: str | float, **attributes: Any) -> Line:
    return Line(tuple(outputs.split()), operator, inputs, attributes)


def _gelu(scaling: Line, first: str | float, second: str | float, third: str | float) -> Formula:
    return (
        scaling,
        line("erf", "Erf", "scaled"),
        line("sum", "Add", "erf", 1.0),
        line("partial", "Mul", first, second),
        line("y", "Mul", "partial", third),
    )


_SCALINGS = line("scaled", "Div", "x", math.sqrt(2)), line("scaled", "Mul", "x", math.sqrt(0.5))
_FACTORS: tuple[tuple[str | float, ...], ...] = (
    ("x", "sum", 0.5),
    ("x", 0.5, "sum"),
    ("sum", 0.5, "x"),
)
#: The activations that tools write as several operators. We write the first form of each.
ACTIVATION_FORMS: dict[str, tuple[Formula, ...]] = {
    # x * (1 + erf(x / sqrt(2))) * 0.5, with its factors in any order. `Gelu` needs opset 20.
    GELU: tuple(_gelu(scaling, *factors) for scaling in _SCALINGS for factors in _FACTORS),
}

_SUMS = line("sums", "MatMulInteger", "q", "w", "zero", "w_zero")
_FLOATS = line("floats", "Cast", "sums", to=TensorProto.FLOAT)
_RESCALE = _FLOATS, line("factor", "Mul", "scale", "w_scale"), line("y", "Mul", "floats", "factor")

#: A product of the 8-bit `q`, under the pair `scale` and `zero`.
OF_BYTES = _SUMS, *_RESCALE
#: The same, with one scale after the other.
OF_BYTES_IN_TURN = (
    *(_SUMS, _FLOATS),
    *(line("partial", "Mul", "floats", "scale"), line("y", "Mul", "partial", "w_scale")),
)
#: SparseML's forms: one constant holds both scales, and a bias is added to the sums.
RESCALED = _SUMS, _FLOATS, line("y", "Mul", "floats", "w_scale")
RESCALED_WITH_BIAS = (
    line("unbiased", "MatMulInteger", "q", "w", "zero", "w_zero"),
    line("sums", "Add", "unbiased", "bias"),
    *RESCALED[1:],
)

_TIMES_RECIPROCAL = line("inverse", "Reciprocal", "scale"), line("steps", "Mul", "x", "inverse")
#: A product of the float `x` under a constant pair. QuantizeLinear alone would divide by the
#: scale, which rounds a few values the other way than a layer does.
OF_FLOATS = *_TIMES_RECIPROCAL, line("q", "QuantizeLinear", "steps", 1.0, "zero"), *OF_BYTES


def _choosing(by_row: bool, as_onnx: bool) -> Formula:
    """A product of the float `x`, quantized as docs/reference/numerics.md says."""
    over: dict[str, Any] = {"axes": (-1,) if by_row else (), "keepdims": 1}
    return (
        line("least", "ReduceMin", "x", **over),
        line("greatest", "ReduceMax", "x", **over),
        line("low", "Min", "least", 0.0),
        line("high", "Max", "greatest", 0.0),
        line("span", "Sub", "high", "low"),
        line("step", "Div", "span", 255.0),
        line("positive", "Max", "step", SMALLEST_NORMAL),
        line("below", "Div", "low", "positive"),
        line("above", "Neg", "below"),
        line("zero", "Round", "above"),
        line("scale", "Max", "step", SMALLEST_NORMAL if as_onnx else 6.1e-5),
        *([line("steps", "Div", "x", "scale")] if as_onnx else _TIMES_RECIPROCAL),
        line("whole", "Round", "steps"),
        line("shifted", "Add", "whole", "zero"),
        line("clipped", "Clip", "shifted", 0.0, 255.0),
        line("q", "Cast", "clipped", to=TensorProto.UINT8),
        # ONNX Runtime's MatMulInteger takes only one zero point, so each row's comes off after.
        line("unshifted", "MatMulInteger", "q", "w", "", "w_zero"),
        line("wide_w", "Cast", "w", to=TensorProto.INT32),
        line("wide_w_zero", "Cast", "w_zero", to=TensorProto.INT32),
        line("centered", "Sub", "wide_w", "wide_w_zero"),
        line("totals", "ReduceSum", "centered", axes=(0,), keepdims=0),
        line("wide_zero", "Cast", "zero", to=TensorProto.INT32),
        line("shift", "Mul", "wide_zero", "totals"),
        line("sums", "Sub", "unshifted", "shift"),
        *_RESCALE,
    )


#: Products that choose their pair, by a state's `dynamic` and `dynamic_rule`.
CHOOSING: dict[tuple[str | None, str | None], Formula] = {
    (None, "onnx"): (line("q scale zero", "DynamicQuantizeLinear", "x"), *OF_BYTES),
    (None, None): _choosing(by_row=False, as_onnx=False),
    ("row", "onnx"): _choosing(by_row=True, as_onnx=True),
    ("row", None): _choosing(by_row=True, as_onnx=False),
}
