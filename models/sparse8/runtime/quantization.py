"""Choose quantization parameters, quantize, dequantize and requantize."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparse8.errors import ParameterError, TensorError, shown
from sparse8.kernels.stages import quantize as kernels
from sparse8.kernels.stages.qparams import compute_qparams
from sparse8.spec import values
from sparse8.spec.parameters import dynamic_options, given_qparams, zero_point_shift
from sparse8.spec.state import INT32_MAX
from sparse8.spec.values import Array


def choose_qparams(
    min: float,
    max: float,
    qmin: int = 0,
    qmax: int = 255,
    *,
    preserve_sparsity: bool = False,
    force_scale_power_of_two: bool = False,
    reduce_range: bool = False,
) -> tuple[float, int]:
    """The scale and zero point that cover `min` to `max`, by docs/reference/numerics.md."""
    low, high = (
        float(
            values.finite_floats(values.single(value, field, ParameterError), field, ParameterError)
        )
        for field, value in (("min", min), ("max", max))
    )
    if low > high:
        raise ParameterError(f"min is {low}; it must be at most max, which is {high}")
    options = dynamic_options(
        {
            "preserve_sparsity": preserve_sparsity,
            "force_scale_power_of_two": force_scale_power_of_two,
            "reduce_range": reduce_range,
        }
    )
    qmin = values.integer(qmin, "qmin", -INT32_MAX - 1, INT32_MAX, ParameterError)
    qmax = values.integer(qmax, "qmax", -INT32_MAX - 1, INT32_MAX, ParameterError)
    steps = int(qmax / 2) - int(qmin / 2) if reduce_range else qmax - qmin
    needed = 2 if preserve_sparsity and low < 0 < high else 1
    if steps < needed:
        raise ParameterError(
            f"qmin is {qmin} and qmax is {qmax}; they must leave at least {needed + 1} levels"
        )
    with np.errstate(all="ignore"):
        scale, zero_point = compute_qparams(low, high, qmin, qmax, options)
    if scale > values.LARGEST_FLOAT:
        raise ParameterError(f"min is {low} and max is {high}; their scale must fit float32")
    return float(scale), zero_point


def min_max(x: Any) -> tuple[float, float]:
    """The least and the greatest value, as float32. An empty tensor gives (0, 0)."""
    x = values.numbers(x, "x", TensorError)
    bounds = np.zeros(2, np.float32)
    if x.size and not kernels.min_max.call(values.contiguous_float32(x), x.size, bounds):
        values.finite_floats(x, "x", TensorError)
    return float(bounds[0]), float(bounds[1])


def _eight_bits(dtype: Any) -> np.dtype[Any]:
    for allowed in map(np.dtype, (np.uint8, np.int8)):
        if any(dtype is name for name in (allowed, allowed.type)) or str(dtype) == allowed.name:
            return allowed
    raise ParameterError(f"dtype is {shown(dtype)}; it must be uint8 or int8")


def quantize(x: Any, scale: float, zero_point: int, dtype: DTypeLike = np.uint8) -> Array:
    """clip(rint(x * (1 / scale)) + zero_point), as uint8 or int8."""
    dtype = _eight_bits(dtype)
    qparams = given_qparams(scale, zero_point, dtype)
    x = values.numbers(x, "x", TensorError)
    out = np.empty(x.shape, dtype)
    if kernels.quantize.call(
        values.contiguous_float32(x), x.size, *qparams, zero_point_shift(dtype), out
    ):
        values.finite_floats(x, "x", TensorError)
    return out


def dequantize(q: Any, scale: float, zero_point: int) -> Array:
    """(q - zero_point) * scale, as float32, for uint8 or int8."""
    q = values.numbers(q, "q", TensorError)
    if q.dtype not in (np.uint8, np.int8):
        raise TensorError(f"q is of type {q.dtype}; it must be uint8 or int8")
    qparams = given_qparams(scale, zero_point, q.dtype)
    out = np.empty(q.shape, np.float32)
    kernels.dequantize.call(
        np.ascontiguousarray(q), q.size, *qparams, zero_point_shift(q.dtype), out
    )
    return out


def requantization_scales(
    input_scale: float, weight_scales: Any, output_scale: float | None = None
) -> Array:
    """input_scale * weight_scales / output_scale in float32, checked to be positive and normal."""
    name, formula = "weight_scales", f"input_scale {shown(input_scale)} * weight_scales"
    with np.errstate(all="ignore"):
        scales = np.float32(values.scale(input_scale, "input_scale", ParameterError))
        products = np.asarray(scales * values.scales(weight_scales, name, ParameterError))
        values.scales(products, formula, ParameterError)
        if output_scale is None:
            return products
        divisor = np.float32(values.scale(output_scale, "output_scale", ParameterError))
        formula = f"({formula} / output_scale {shown(output_scale)})"
        return values.scales(products / divisor, formula, ParameterError)


def requantize(
    acc: Any,
    multipliers: Any,
    output_zero_point: int,
    *,
    bias: Any = 0,
    input_zero_point: int = 0,
    weight_sums: Any = None,
    weight_zero_points: Any = 0,
    input_sums: Any = None,
    in_features: int | None = None,
    relu: bool = False,
    dtype: DTypeLike = np.uint8,
) -> Array:
    """From int32 `[..., channels]` to 8 bits: clip(rint((acc + bias) * multipliers) + zero point).

    `bias` is in the units of `acc`. If `acc` sums raw products, give the zero points to take out:
    `input_zero_point` with each channel's `weight_sums`, `weight_zero_points` with each row's
    `input_sums`, and `in_features` if there are both.
    """
    dtype = _eight_bits(dtype)
    acc = values.integers(acc, "acc", np.int32, TensorError).astype(np.int64)
    if not acc.ndim:
        raise TensorError(f"acc is {acc}; it must have shape [..., channels]")

    def per_channel(array: Array, field: str) -> Array:
        if array.ndim > 1 or array.size not in (1, acc.shape[-1]):
            raise ParameterError(
                f"{field} has shape {list(array.shape)}; it must have 1 or {acc.shape[-1]} values"
            )
        return array

    def sums(value: Any, field: str, user: str) -> Array:
        if value is None:
            raise ParameterError(f"{field} is absent; it is needed to take out {user}")
        return values.integers(value, field, np.int32, ParameterError).astype(np.int64)

    input_zero = values.integer(input_zero_point, "input_zero_point", -128, 255, ParameterError)
    weight_zeros = per_channel(
        values.integers(
            weight_zero_points, "weight_zero_points", np.int64, ParameterError, (-128, 255)
        ),
        "weight_zero_points",
    )
    if input_zero:
        acc -= input_zero * per_channel(
            sums(weight_sums, "weight_sums", "input_zero_point"), "weight_sums"
        )
    if weight_zeros.any():
        row_sums = sums(input_sums, "input_sums", "weight_zero_points")
        if row_sums.shape != acc.shape[:-1]:
            raise ParameterError(
                f"input_sums has shape {list(row_sums.shape)}; it must be {list(acc.shape[:-1])}"
            )
        acc -= row_sums[..., None] * weight_zeros
        if input_zero:
            depth = values.integer(in_features, "in_features", 1, INT32_MAX, ParameterError)
            acc += depth * input_zero * weight_zeros

    multipliers = values.finite_floats(multipliers, "multipliers", ParameterError)
    bias = values.finite_floats(bias, "bias", ParameterError)
    qmin = -zero_point_shift(dtype)
    zero = values.integer(output_zero_point, "output_zero_point", qmin, qmin + 255, ParameterError)
    with np.errstate(over="ignore"):
        real = acc.astype(np.float32) + per_channel(bias, "bias")
        scaled = np.rint(real * per_channel(multipliers, "multipliers"))
    low = zero if values.boolean(relu, "relu", ParameterError) else qmin
    return np.asarray(np.clip(scaled + zero, low, qmin + 255), dtype)
