"""The sparse W nearest to a dense one, where D = W - dense costs trace(G D A D').

G and A have about 1 on their diagonals. In their eigenvectors the cost is a weighted sum of
squares, so the dense step of ADMM takes four matrix products at any rho.

Boza, "Fast and Effective Weight Update for Pruned Large Language Models", uses ADMM in this way:
https://arxiv.org/abs/2401.02938
"""

import numpy as np

from sparse8.compression.prune.blocks import largest_blocks
from sparse8.compression.prune.linear_algebra import Spectrum
from sparse8.spec.values import SMALLEST_NORMAL, Array

_STEPS, _GROWING_STEPS, _POLISHING_STEPS = 24, 10, 6
#: Below about 0.4 the mask never settles.
_FIRST_RHO, _LAST_RHO = 0.08, 0.8


class Metric:
    """`inputs` is A. `outputs` is G, or None for the identity."""

    def __init__(self, inputs: Array, outputs: Array | None) -> None:
        self._inputs, self._outputs = inputs, outputs
        self.of_inputs = Spectrum.of(inputs)
        self.of_outputs = None if outputs is None else Spectrum.of(outputs)

    def yielded(self, pull: Array, rho: float) -> Array:
        """How far weights move from the dense ones, under a pull of this strength."""
        values, vectors, rest = self.of_inputs
        sizes = self.of_outputs.values[:, None] if self.of_outputs else 1
        if self.of_outputs:
            pull = self.of_outputs.vectors.T @ pull
        along = pull @ vectors
        if rest is None:
            along *= rho / (sizes * values + rho)
            moved = along @ vectors.T
        else:
            usual = rho / (sizes * rest + rho)
            along *= rho / (sizes * values + rho) - usual
            moved = along @ vectors.T
            moved += pull * usual
        return np.asarray(self.of_outputs.vectors @ moved if self.of_outputs else moved)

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
            wanted += metric.yielded(sparse - wanted, rho)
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
