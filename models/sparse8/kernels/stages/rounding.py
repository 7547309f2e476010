"""The float32 arithmetic that input and output share, on vectors."""

from typing import Any

import numpy as np

from sparse8.kernels.compiler.jit import inlined
from sparse8.kernels.compiler.vector import convert, maximum, minimum, reinterpret

#: Adding this to a small float leaves it, rounded half to even, in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))


@inlined
def clipped_steps(scaled: Any, zero_point: int, low: int) -> Any:
    """In the low bytes, clip(rint(scaled), low - zero_point, 255 - zero_point)."""
    clipped = minimum(maximum(scaled, low - zero_point), 255 - zero_point)
    return reinterpret(clipped + _ROUNDER, np.int32)


@inlined
def to_bytes(scaled: Any, zero_point: int, low: int, flip: int) -> Any:
    """clip(rint(scaled) + zero_point, low, 255) ^ flip. Clipping first keeps it from wrapping."""
    return convert(clipped_steps(scaled, zero_point, low), np.uint8) + (zero_point + flip)


@inlined
def near_steps_to_bytes(steps: Any, zero_point: int) -> Any:
    """The same, for values within 2**22 of zero: the instructions that narrow them also clip."""
    rounded = reinterpret(steps + _ROUNDER, np.int32) + (zero_point - _ROUNDER_BITS)
    return convert(minimum(maximum(rounded, 0), 255), np.uint8)
