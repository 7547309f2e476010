"""The spectrum and the inverse of G or A, mostly by float32 matrix products.

NumPy's own routines work in float64, which for a wide layer would be most of compression's time.
"""

from typing import NamedTuple

import numpy as np

from sparse8.spec.values import Array

#: A wider matrix keeps only its largest eigenvalues. Damping makes the others much alike.
_WIDEST_IN_FULL, _SHARE_KEPT = 1024, 0.2
_POWER_STEPS = 2
_WIDEST_INVERTED_WHOLE = 256


class Spectrum(NamedTuple):
    #: Ascending.
    values: Array
    vectors: Array
    #: The mean of those that are left out, if any are.
    rest: float | None = None

    @classmethod
    def of(cls, matrix: Array) -> "Spectrum":
        """A wide one by subspace iteration (https://arxiv.org/abs/0909.4061)."""
        if len(matrix) <= _WIDEST_IN_FULL:
            return cls(*np.linalg.eigh(matrix))
        shape = len(matrix), round(_SHARE_KEPT * len(matrix))
        basis = np.random.default_rng(0).standard_normal(shape, np.float32)
        for _ in range(1 + _POWER_STEPS):
            basis = _orthonormal(matrix @ basis)
        values, rotation = np.linalg.eigh(basis.T @ matrix @ basis)
        rest = (matrix.trace() - values.sum()) / (len(matrix) - len(values))
        return cls(values, basis @ rotation, float(rest))


def inverse_of(matrix: Array) -> Array:
    """Of a damped covariance, by halves and their Schur complement."""
    if len(matrix) <= _WIDEST_INVERTED_WHOLE:
        return np.linalg.inv(matrix)
    half = len(matrix) // 2
    first, across = inverse_of(matrix[:half, :half]), matrix[:half, half:]
    explained = first @ across
    explained += first @ (across - matrix[:half, :half] @ explained)  # undoes most of the rounding
    second = inverse_of(matrix[half:, half:] - across.T @ explained)
    corner = explained @ -second
    return np.block([[first - corner @ explained.T, corner], [corner.T, second]])


def _orthonormal(columns: Array) -> Array:
    """By Cholesky QR, which is all matrix products. Damping keeps it well conditioned."""
    wide = columns.astype(np.float64)
    return np.asarray(wide @ np.linalg.inv(np.linalg.cholesky(wide.T @ wide)).T, np.float32)
