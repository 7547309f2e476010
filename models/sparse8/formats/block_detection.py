"""Finds the block that a matrix was pruned in."""

import math

import numpy as np

from sparse8.spec.dense import occupied_blocks
from sparse8.spec.values import Array

Block = tuple[int, int]

#: The earlier of two equally good ones wins.
_BLOCKS = (
    *((1, 4), (4, 1), (4, 4), (8, 1), (2, 1), (1, 2), (2, 2), (1, 8), (16, 1), (1, 16)),
    *((2, 4), (4, 2), (8, 4), (4, 8), (8, 8), (16, 16)),
)
_BAND = 16
_SAMPLE_SIZE = 2**16
#: Rounding alone makes some weights zero. With fewer than these, nothing was pruned.
_LEAST_BLOCK_SPARSITY = 0.04
_LEAST_FINE_SPARSITY = 0.25
#: A block must shorten the description by this share and these bits, or it may be chance.
_LEAST_GAIN, _LEAST_BITS = 0.02, 8


def find_block(matrix: Array, zero_points: Array, unpruned: Block) -> Block:
    """The block that describes the zeros of an `[out, in]` matrix in the fewest bits.

    A description says which blocks are present, and then which weights in those are not zero.
    """
    bands = -(-len(matrix) // _BAND)
    stride = max(1, min(bands // 4, matrix.size // _SAMPLE_SIZE))
    rows = np.flatnonzero(np.arange(len(matrix)) // _BAND % stride == 0)
    nonzero = matrix[rows] != np.broadcast_to(zero_points, len(matrix))[rows, None]
    count = int(np.count_nonzero(nonzero))

    best = (1, 1) if 1 - count / nonzero.size >= _LEAST_FINE_SPARSITY else unpruned
    shortest = _bits(count, nonzero.size)
    for block in _BLOCKS:
        occupied = occupied_blocks(nonzero, block)
        present = int(np.count_nonzero(occupied))
        if 1 - present / occupied.size < _LEAST_BLOCK_SPARSITY:
            continue
        heights, widths = map(_sides, nonzero.shape, block)
        bits = _bits(present, occupied.size) + _bits(count, heights @ occupied @ widths)
        if bits < shortest * (1 - _LEAST_GAIN) - _LEAST_BITS:
            best, shortest = block, bits
    return best


def _sides(length: int, side: int) -> Array:
    """The blocks' sides along one axis; the last may be cut short."""
    return np.asarray(np.minimum(side, length - np.arange(0, length, side)), np.float64)


def _bits(chosen: float, total: float) -> float:
    """The entropy of choosing this many of `total` places."""
    return sum(-part * math.log2(part / total) for part in (chosen, total - chosen) if part > 0)
