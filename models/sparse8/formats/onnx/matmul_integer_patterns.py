"""An int8 product as `MatMulInteger` and the nodes around it. We read each form that we write."""

from typing import Any

from onnx import TensorProto

from sparse8.graph.matcher import Pattern, op
from sparse8.spec.values import SMALLEST_NORMAL

_SUMS = op("sums", "MatMulInteger", "q", "w", "zero", "w_zero")
_FLOATS = op("floats", "Cast", "sums", to=TensorProto.FLOAT)
_RESCALE = _FLOATS, op("factor", "Mul", "scale", "w_scale"), op("y", "Mul", "floats", "factor")

#: A product of the 8-bit `q`, quantized with `scale` and `zero`.
OF_BYTES = Pattern(_SUMS, *_RESCALE)
#: The same, with one scale after the other.
OF_BYTES_IN_TURN = Pattern(
    *(_SUMS, _FLOATS),
    *(op("partial", "Mul", "floats", "scale"), op("y", "Mul", "partial", "w_scale")),
)
#: SparseML's forms: one constant holds both scales, and a bias is added to the sums.
RESCALED = Pattern(_SUMS, _FLOATS, op("y", "Mul", "floats", "w_scale"))
RESCALED_WITH_BIAS = Pattern(
    op("unbiased", "MatMulInteger", "q", "w", "zero", "w_zero"),
    op("sums", "Add", "unbiased", "bias"),
    *RESCALED.ops[1:],
)

_TIMES_RECIPROCAL = op("inverse", "Reciprocal", "scale"), op("steps", "Mul", "x", "inverse")
#: A product of the float `x` with static quantization. QuantizeLinear alone would divide by the
#: scale, which rounds a few values the other way than a layer does.
OF_FLOATS = Pattern(
    *_TIMES_RECIPROCAL, op("q", "QuantizeLinear", "steps", 1.0, "zero"), *OF_BYTES.ops
)


def _dynamic(by_row: bool, as_onnx: bool) -> Pattern:
    """A product of the float `x`, quantized as docs/reference/numerics.md says."""
    over: dict[str, Any] = {"axes": (-1,) if by_row else (), "keepdims": 1}
    return Pattern(
        op("least", "ReduceMin", "x", **over),
        op("greatest", "ReduceMax", "x", **over),
        op("low", "Min", "least", 0.0),
        op("high", "Max", "greatest", 0.0),
        op("span", "Sub", "high", "low"),
        op("step", "Div", "span", 255.0),
        op("positive", "Max", "step", SMALLEST_NORMAL),
        op("below", "Div", "low", "positive"),
        op("above", "Neg", "below"),
        op("zero", "Round", "above"),
        op("scale", "Max", "step", SMALLEST_NORMAL if as_onnx else 6.1e-5),
        *([op("steps", "Div", "x", "scale")] if as_onnx else _TIMES_RECIPROCAL),
        op("whole", "Round", "steps"),
        op("shifted", "Add", "whole", "zero"),
        op("clipped", "Clip", "shifted", 0.0, 255.0),
        op("q", "Cast", "clipped", to=TensorProto.UINT8),
        # ONNX Runtime's MatMulInteger takes only one zero point, so each row's comes off after.
        op("unshifted", "MatMulInteger", "q", "w", "", "w_zero"),
        op("wide_w", "Cast", "w", to=TensorProto.INT32),
        op("wide_w_zero", "Cast", "w_zero", to=TensorProto.INT32),
        op("centered", "Sub", "wide_w", "wide_w_zero"),
        op("totals", "ReduceSum", "centered", axes=(0,), keepdims=0),
        op("wide_zero", "Cast", "zero", to=TensorProto.INT32),
        op("shift", "Mul", "wide_zero", "totals"),
        op("sums", "Sub", "unshifted", "shift"),
        *_RESCALE,
    )


#: Products with dynamic quantization, by a state's `dynamic` and `dynamic_rule`.
DYNAMIC: dict[tuple[str | None, str | None], Pattern] = {
    (None, "onnx"): Pattern(op("q scale zero", "DynamicQuantizeLinear", "x"), *OF_BYTES.ops),
    (None, None): _dynamic(by_row=False, as_onnx=False),
    ("row", "onnx"): _dynamic(by_row=True, as_onnx=True),
    ("row", None): _dynamic(by_row=True, as_onnx=False),
}
