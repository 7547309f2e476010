"""Float tensors in and out: their range, the choice of a pair, quantize and dequantize."""

import math

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.memory import Bytes, Floats
from sparse8.kernels.compiler.vector import (
    any_nan,
    broadcast,
    convert,
    least,
    load,
    load_first,
    maximum,
    minimum,
    store_first,
)
from sparse8.kernels.records import INPUT_NOT_FINITE, OK, WIDE, RowQuantization
from sparse8.kernels.stages.rounding import to_bytes
from sparse8.spec.parameters import DYNAMIC_OPTIONS, ONNX_RULE

PRESERVE_SPARSITY, POWER_OF_TWO, REDUCE_RANGE = DYNAMIC_OPTIONS.values()
_SMALL_SCALE = float(np.float32(6.1e-5))


@inlined
def choose_pair(low: float, high: float, qmin: int, qmax: int, options: int) -> tuple[float, int]:
    """The contract's `choose_qparams`, for finite bounds in order. It also runs uncompiled."""
    f32, f64 = np.float32, np.float64
    if options & REDUCE_RANGE:
        qmin, qmax = int(qmin / 2), int(qmax / 2)
    steps = qmax - qmin
    lowest, highest = f32(low), f32(high)
    symmetric = options & PRESERVE_SPARSITY != 0 and lowest < 0 < highest
    if symmetric:
        half = steps // 2
        step = max(abs(lowest / f32(half + 1)), abs(highest / f32(half)))
        lowest, highest = f32(-(half + 1)) * step, f32(half) * step
    lowest, highest = min(lowest, f32(0)), max(highest, f32(0))

    scale = (f64(highest) - f64(lowest)) / steps
    if f32(scale) == 0 or math.isinf(f32(1) / f32(scale)):
        scale = f64(0.1)
    if options & POWER_OF_TWO:
        fraction, exponent = math.frexp(scale)
        if 0.5 < fraction < 1:
            scale = f64(math.ldexp(1.0, exponent))
    if scale < _SMALL_SCALE:
        small = f32(_SMALL_SCALE)
        if lowest == 0:
            highest = small * f32(steps)
        elif highest == 0:
            lowest = -small * f32(steps)
        else:
            growth = small / f32(scale)
            lowest, highest = lowest * growth, highest * growth
        scale = f64(small)

    below, above = f64(lowest) / scale, f64(highest) / scale
    if symmetric:
        zero_point = f64((qmin + qmax) / 2)
    elif abs(qmin) - abs(below) < abs(qmax) - abs(above):
        zero_point = qmin - below
    else:
        zero_point = qmax - above
    return scale, int(np.rint(min(max(zero_point, f64(qmin)), f64(qmax))))


@inlined
def _choose_as_onnx(low: float, high: float) -> tuple[float, int]:
    f32 = np.float32
    lowest, highest = min(f32(low), f32(0)), max(f32(high), f32(0))
    scale = (highest - lowest) / f32(255)
    if scale == 0:
        scale = f32(1)
    return float(np.float64(scale)), int(np.rint(min(-lowest / scale, f32(255))))


@inlined
def _range(x: Floats, count: int) -> tuple[float, float, bool]:
    """The least and greatest of at least one value, and whether all are finite."""
    low = high = broadcast(x[0], WIDE)
    poison = broadcast(np.float32(0), WIDE)
    whole = count & -WIDE
    for at in range(0, whole, WIDE):
        values = load(x + at, WIDE)
        low, high, poison = minimum(low, values), maximum(high, values), poison + values * 0.0
    lowest, highest, finite = least(low), -least(high * -1.0), not any_nan(poison)
    for at in range(whole, count):
        lowest, highest = min(lowest, x[at]), max(highest, x[at])
        finite &= math.isfinite(x[at])
    return lowest, highest, finite


@inlined
def _quantize(
    x: Floats, count: int, scale: float, zero_point: int, divides: bool, flip: int, out: Bytes
) -> bool:
    reciprocal = np.float32(1) / np.float32(scale)
    poison = broadcast(np.float32(0), WIDE)
    for at in range(0, count, WIDE):
        values = load_first(x + at, WIDE, count - at)
        poison = poison + values * 0.0
        scaled = values / scale if divides else values * reciprocal
        store_first(out + at, to_bytes(scaled, zero_point, 0, flip), count - at)
    return not any_nan(poison)


@Kernel
def min_max(x: Floats, count: int, bounds: Floats) -> bool:
    bounds[0], bounds[1], finite = _range(x, count)
    return finite


@Kernel
def quantize(x: Floats, count: int, scale: float, zero_point: int, flip: int, out: Bytes) -> int:
    return OK if _quantize(x, count, scale, zero_point, False, flip, out) else INPUT_NOT_FINITE


@Kernel
def quantize_dynamically(
    x: Floats,
    parts: int,
    count: int,
    options: int,
    template: RowQuantization,
    chosen: RowQuantization,
    out: Bytes,
) -> int:
    """Give each of `parts` stretches of `count` values an input pair of its own."""
    for part in range(parts):
        low, high, finite = _range(x + part * count, count)
        if not finite:
            return INPUT_NOT_FINITE
        if options == ONNX_RULE:
            scale, zero_point = _choose_as_onnx(low, high)
        else:
            scale, zero_point = choose_pair(low, high, 0, 255, options)
        record, given = chosen[part], template[0]
        record.input_scale, record.input_zero_point = scale, zero_point
        record.output_scale, record.output_zero_point = given.output_scale, given.output_zero_point
        record.activation = given.activation
        _quantize(
            x + part * count, count, scale, zero_point, options == ONNX_RULE, 0, out + part * count
        )
    return OK


@Kernel
def dequantize(q: Bytes, count: int, scale: float, zero_point: int, flip: int, out: Floats) -> None:
    for at in range(0, count, WIDE):
        steps = convert(load_first(q + at, WIDE, count - at) ^ flip, np.int32) - zero_point
        store_first(out + at, convert(steps, np.float32) * scale, count - at)
