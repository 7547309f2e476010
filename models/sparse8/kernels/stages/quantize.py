"""Static quantization and dequantization of float tensors, and their range."""

import math

import numpy as np

from sparse8.kernels.compiler.jit import Kernel
from sparse8.kernels.compiler.pointers import Bytes, Floats
from sparse8.kernels.compiler.vector import (
    any_nan,
    broadcast,
    convert,
    greatest,
    least,
    load,
    load_first,
    maximum,
    minimum,
    store_first,
)
from sparse8.kernels.constants import INPUT_NOT_FINITE, OK, WIDE
from sparse8.kernels.stages.rounding import to_bytes


@Kernel
def min_max(x: Floats, count: int, bounds: Floats) -> bool:
    """The least and greatest of at least one value. Returns whether all are finite."""
    low = high = broadcast(x[0], WIDE)
    poison = broadcast(np.float32(0), WIDE)
    whole = count & -WIDE
    for at in range(0, whole, WIDE):
        values = load(x + at, WIDE)
        low, high, poison = minimum(low, values), maximum(high, values), poison + values * 0.0
    lowest, highest, finite = least(low), greatest(high), not any_nan(poison)
    for at in range(whole, count):
        lowest, highest = min(lowest, x[at]), max(highest, x[at])
        finite &= math.isfinite(x[at])
    bounds[0], bounds[1] = lowest, highest
    return finite


@Kernel
def quantize(x: Floats, count: int, scale: float, zero_point: int, flip: int, out: Bytes) -> int:
    reciprocal = np.float32(1) / np.float32(scale)
    poison = broadcast(np.float32(0), WIDE)
    for at in range(0, count, WIDE):
        values = load_first(x + at, WIDE, count - at)
        poison = poison + values * 0.0
        store_first(out + at, to_bytes(values * reciprocal, zero_point, 0, flip), count - at)
    return INPUT_NOT_FINITE if any_nan(poison) else OK


@Kernel
def dequantize(q: Bytes, count: int, scale: float, zero_point: int, flip: int, out: Floats) -> None:
    for at in range(0, count, WIDE):
        steps = convert(load_first(q + at, WIDE, count - at) ^ flip, np.int32) - zero_point
        store_first(out + at, convert(steps, np.float32) * scale, count - at)
