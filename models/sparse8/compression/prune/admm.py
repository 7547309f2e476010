"""The sparse W nearest to a dense one, where D = W - dense costs trace(G D A D').

G and A have about 1 on their diagonals. In their eigenvectors the cost is a weighted sum of
squares, so the dense step of ADMM takes four matrix products at any rho.

Boza, "Fast and Effective Weight Update for Pruned Large Language Models", uses ADMM in this way:
https://arxiv.org/abs/2401.02938
"""

import numpy as np

from sparse8.compression.calibration.moments import Moments
from sparse8.compression.prune.blocks import largest_blocks
from sparse8.spec.values import SMALLEST_NORMAL, Array

_STEPS, _GROWING_STEPS, _POLISHING_STEPS = 24, 10, 6
#: Below about 0.4 the mask never settles.
_FIRST_RHO, _LAST_RHO = 0.08, 0.8


class Metric:
    """`outputs` is G, or None for the identity."""

    def __init__(self, inputs: Moments, outputs: Array | None) -> None:
        self._inputs, self._outputs = inputs.hessian, outputs
        self.values, self._right = inputs.eigen
        self.output_eigen = None if outputs is None else np.linalg.eigh(outputs)
        self._left = None
        if self.output_eigen:
            values, self._left = self.output_eigen
            self.values = np.outer(values, self.values)

    def rotated(self, matrix: Array) -> Array:
        return np.asarray((matrix if self._left is None else self._left.T @ matrix) @ self._right)

    def restored(self, matrix: Array) -> Array:
        return np.asarray((matrix if self._left is None else self._left @ matrix) @ self._right.T)

    def times(self, matrix: Array) -> Array:
        left = matrix if self._outputs is None else self._outputs @ matrix
        return np.asarray(left @ self._inputs)

    def dots(self, a: Array, b: Array) -> Array:
        """One for each row where rows are independent, and otherwise one for all."""
        rows = np.asarray(np.vecdot(a, b))[:, None]
        return rows if self._outputs is None else rows.sum(keepdims=True)


def nearest_sparse(
    dense: Array, allowed: Array, metric: Metric, block: tuple[int, int], sparsity: float
) -> Array:
    """ADMM, with the sparsity and the pull toward the sparse weights both growing.

    `dual` sums what pruning took. A block whose dual outgrows a kept block takes its place.
    """
    unit = float(np.abs(dense).max()) + SMALLEST_NORMAL  # keeps every square inside float32
    dense = dense / unit
    sparse, dual, before = dense, np.zeros_like(dense), _FIRST_RHO
    for step, rho in enumerate(np.geomspace(_FIRST_RHO, _LAST_RHO, _STEPS).tolist(), 1):
        dual *= before / rho
        wanted = dense + dual
        if step > 1:
            pull = metric.rotated(sparse - wanted)
            pull *= rho / (metric.values + rho)
            wanted += metric.restored(pull)
        sparse = wanted * allowed
        sparse *= largest_blocks(
            sparse, block, sparsity * (1 - max(0, 1 - step / _GROWING_STEPS) ** 3)
        )
        dual, before = wanted - sparse, rho
    return _polished(sparse, dense, metric) * unit


def _polished(weight: Array, dense: Array, metric: Metric) -> Array:
    """Conjugate gradients on the weights that remain."""
    kept = weight != 0
    direction = residual = metric.times(dense - weight) * kept
    size = metric.dots(residual, residual)
    for _ in range(_POLISHING_STEPS):
        bent = metric.times(direction) * kept
        length = size / (metric.dots(direction, bent) + SMALLEST_NORMAL)
        weight = weight + length * direction
        residual = residual - length * bent
        size, before = metric.dots(residual, residual), size
        direction = residual + size / (before + SMALLEST_NORMAL) * direction
    return weight
