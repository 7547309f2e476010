"""Chooses a scale and a zero point for a range of values, as PyTorch or ONNX does."""

import math

import numpy as np

from sparse8.kernels.compiler.jit import inlined
from sparse8.spec.parameters import DYNAMIC_OPTIONS

PRESERVE_SPARSITY, POWER_OF_TWO, REDUCE_RANGE = DYNAMIC_OPTIONS.values()
_SMALL_SCALE = float(np.float32(6.1e-5))


@inlined
def compute_qparams(
    low: float, high: float, qmin: int, qmax: int, options: int
) -> tuple[float, int]:
    """`sparse8.choose_qparams`, for finite bounds in order. It also runs uncompiled."""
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
def choose_as_onnx(low: float, high: float) -> tuple[float, int]:
    f32 = np.float32
    lowest, highest = min(f32(low), f32(0)), max(f32(high), f32(0))
    scale = (highest - lowest) / f32(255)
    if scale == 0:
        scale = f32(1)
    return float(np.float64(scale)), int(np.rint(min(-lowest / scale, f32(255))))
