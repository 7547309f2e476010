"""Which blocks stay."""

import numpy as np

from sparse8.spec.dense import as_blocks, occupied_blocks
from sparse8.spec.values import Array


def sparsity_of(weight: Array, block: tuple[int, int]) -> float:
    """The share of blocks that hold only zeros."""
    occupied = occupied_blocks(weight != 0, block)
    return float(np.count_nonzero(~occupied) / occupied.size)


def has_blocks_to_lose(weight: Array, block: tuple[int, int], sparsity: float) -> bool:
    occupied = occupied_blocks(weight != 0, block)
    return bool(np.count_nonzero(~occupied) < round(sparsity * occupied.size))


def largest_blocks(weight: Array, block: tuple[int, int], sparsity: float) -> Array:
    """A mask of `weight` without that share of its blocks: those of least squared sum."""
    blocks = as_blocks(weight, block)
    scores = np.einsum("rchw,rchw->rc", blocks, blocks, dtype=np.float64)
    kept = np.ones(scores.shape, bool)
    if removed := round(sparsity * scores.size):
        kept.flat[np.argpartition(scores, removed - 1, axis=None)[:removed]] = False
    mask = kept.repeat(block[0], axis=0).repeat(block[1], axis=1)
    return mask[: weight.shape[0], : weight.shape[1]]
