"""The activations of `spec/activations.py`, on vectors."""

from typing import Any

import numpy as np

from sparse8.kernels.compiler.jit import inlined
from sparse8.kernels.compiler.vector import maximum, minimum, reinterpret
from sparse8.spec import activations
from sparse8.spec.activations import ACTIVATIONS, GELU_TAIL

CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
NONE, RELU, GELU = CODES[activations.NONE], CODES[activations.RELU], CODES[activations.GELU]
_CLIPPING = sum(1 << CODES[name] for name, each in ACTIVATIONS.items() if each.only_clips)


@inlined
def only_clips(activation: int) -> bool:
    return bool(_CLIPPING >> activation & 1)


@inlined
def activate(x: Any, activation: int) -> Any:
    if activation == RELU:
        return maximum(x, 0.0)
    if activation == GELU:
        return _gelu(x)
    return x


@inlined
def _gelu(x: Any) -> Any:
    """x * Phi(x), as max(x, 0) - |x| * (1 - Phi(|x|))."""
    size = minimum(reinterpret(reinterpret(x, np.int32) & 0x7FFFFFFF, np.float32), 12.0)
    p = size * GELU_TAIL[0] + GELU_TAIL[1]
    for coefficient in GELU_TAIL[2:]:
        p = p * size + coefficient
    for _ in range(4):
        p = p * p
    return maximum(x, 0.0) - size * 0.5 / p
