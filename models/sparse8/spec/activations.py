"""The activations that a layer can end in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparse8.spec.values import Array

#: A minimax fit of p, highest power first, in  a * (1 - Phi(a)) = a / 2 / p(a) ** 16.
GELU_TAIL = (
    6.33294985e-6,
    4.13840608e-5,
    5.9717433e-5,
    3.24931601e-3,
    0.0211572964,
    0.0498641357,
    1.0,
)


class Activation(NamedTuple):
    #: The definition, on float32. The kernels' own form is in `kernels/stages/activations.py`.
    function: Callable[[Array], Array]
    #: The operator's name in ONNX and QCIR, and the class's in `torch.nn`.
    operator: str | None = None
    module: str | None = None
    #: Whether it does no more than clip, so that it can wait until after rounding.
    only_clips: bool = True


def _gelu(x: Array) -> Array:
    """x * Phi(x), as max(x, 0) - |x| * (1 - Phi(|x|))."""
    size = np.minimum(np.abs(x), 12)
    p = np.polyval(np.array(GELU_TAIL, np.float32), size)
    for _ in range(4):
        p *= p
    return np.asarray(np.maximum(x, 0) - size * 0.5 / p)


NONE, RELU, GELU = "none", "relu", "gelu"
ACTIVATIONS = {
    NONE: Activation(lambda x: x),
    RELU: Activation(lambda x: np.maximum(x, 0), "Relu", "ReLU"),
    GELU: Activation(_gelu, "Gelu", "GELU", only_clips=False),
}


def of_operator(operator: str) -> str | None:
    """The activation that an ONNX or QCIR operator is, if any."""
    return next((name for name, row in ACTIVATIONS.items() if row.operator == operator), None)
