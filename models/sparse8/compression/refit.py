"""Pruning with calibration: choose blocks and weights together, to keep the output.

For sample inputs X and the product Y that the float layer gave, find the sparse W that minimizes

    |X W' - Y|^2 / rows  +  damping * |W - trained W|^2

with each feature of X scaled to about unit variance. Up to a constant that is
`W H W' - 2 W G'`, where H is the damped covariance of X and G the covariance of Y with X.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparse8.compression.prune.blocks import largest_blocks
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import SMALLEST_NORMAL, Array

GROWING_STEPS = 12
SETTLING_STEPS = 8
POLISHING_STEPS = 6
STEPS = GROWING_STEPS + SETTLING_STEPS + POLISHING_STEPS

# A feature that is quiet in the samples may speak later, so it keeps a share of the mean variance.
VARIANCE_FLOOR = 0.1


def prune_and_refit(
    layer: FloatLayer,
    x: Array,
    product: Array,
    block: tuple[int, int],
    sparsity: float,
    on_step: Callable[[], None],
) -> FloatLayer:
    """The layer at `sparsity` that best turns `x` into `product`."""
    # A bias can absorb any constant error, so the weights need only fit what varies.
    x_mean, product_mean = (
        a.mean(axis=0, dtype=np.float64).astype(np.float32) * (layer.bias is not None)
        for a in (x, product)
    )
    x = x - x_mean
    spread = _spread(x)
    x /= spread
    # Weights of about 1 keep every square below inside float32.
    trained = layer.weight * spread
    unit = max(float(np.abs(trained).max()), SMALLEST_NORMAL)
    trained /= unit

    rows, features = x.shape
    damping = 0.02 + 0.25 * features / rows  # the fewer the samples, the less they are trusted
    hessian = x.T @ x / rows
    hessian[np.diag_indices(features)] += damping
    target = ((product - product_mean) / unit).T @ x / rows + damping * trained

    weight = _choose(hessian, target, trained, 1 + damping, block, sparsity, on_step)
    weight = _polish(hessian, target, weight, on_step) * unit / spread
    bias = None if layer.bias is None else layer.bias + product_mean - weight @ x_mean
    return replace(layer, weight=weight, bias=bias)


def _spread(x: Array) -> Array:
    variance = np.einsum("rk,rk->k", x, x, dtype=np.float64) / len(x)
    spread: Array = np.sqrt(variance + VARIANCE_FLOOR * variance.mean()).astype(np.float32)
    return spread if spread.min() >= SMALLEST_NORMAL else np.ones_like(spread)


def _choose(
    hessian: Array,
    target: Array,
    trained: Array,
    stiffness: float,
    block: tuple[int, int],
    sparsity: float,
    on_step: Callable[[], None],
) -> Array:
    """ADMM: alternate a dense fit, tied to the sparse weights, with pruning that fit.

    `debt` sums what pruning took from the fits. A block whose debt outgrows a kept block takes
    its place, so blocks are ranked by their effect on the output once the others have adapted.
    """
    inverse = np.linalg.inv(hessian + stiffness * np.eye(len(hessian), dtype=np.float32))
    allowed = trained != 0
    sparse, debt = trained, np.zeros_like(trained)
    for step in range(1, GROWING_STEPS + SETTLING_STEPS + 1):
        wanted = (target + stiffness * (sparse - debt)) @ inverse + debt
        share = sparsity * (1 - max(0.0, 1 - step / GROWING_STEPS) ** 3)
        sparse = wanted * allowed
        sparse *= largest_blocks(sparse, block, share)
        debt = wanted - sparse
        on_step()
    return sparse


def _polish(hessian: Array, target: Array, weight: Array, on_step: Callable[[], None]) -> Array:
    """Least squares on the weights that remain: conjugate gradients, every channel at once."""
    kept = weight != 0
    direction = residual = (target - weight @ hessian) * kept
    size = _dots(residual, residual)
    for _ in range(POLISHING_STEPS):
        bent = direction @ hessian * kept
        length = size / (_dots(direction, bent) + SMALLEST_NORMAL)
        weight = weight + length * direction
        residual = residual - length * bent
        size, before = _dots(residual, residual), size
        direction = residual + size / (before + SMALLEST_NORMAL) * direction
        on_step()
    return weight


def _dots(a: Array, b: Array) -> Array:
    return np.asarray(np.vecdot(a, b))[:, None]
