"""GELU and its slope, which would take NumPy two dozen passes over memory."""

import numpy as np
from numba import njit

from sparse8.spec.activations import GELU_TAIL
from sparse8.spec.values import Array

_TAIL = tuple(map(np.float32, GELU_TAIL))
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


def gelu(x: Array) -> tuple[Array, Array]:
    """Its value and its slope."""
    y, slope = np.empty(x.shape, np.float32), np.empty(x.shape, np.float32)
    _gelu(np.ascontiguousarray(x, np.float32).ravel(), y.ravel(), slope.ravel())
    return y, slope


@njit(error_model="numpy", nogil=True)  # type: ignore[untyped-decorator]
def _gelu(x: Array, y: Array, slope: Array) -> None:
    """max(x, 0) - |x| * tail, where tail = 1 / 2 / p(|x|) ** 16."""
    for at in range(len(x)):
        size = min(abs(x[at]), np.float32(8))
        p = rise = _ZERO
        for coefficient in _TAIL:
            rise = rise * size + p
            p = p * size + coefficient
        inverse = _ONE / p
        power = inverse * inverse
        power *= power
        power *= power
        tail = _HALF * power * power
        y[at] = max(x[at], _ZERO) - size * tail
        left_slope = tail * (_ONE - np.float32(16) * size * rise * inverse)
        slope[at] = _ONE - left_slope if x[at] > 0 else left_slope
