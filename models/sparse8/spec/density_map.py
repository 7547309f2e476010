"""Where a layer's blocks lie, on a map small enough to draw."""

import math

import numpy as np

from sparse8.spec.state import LayerState
from sparse8.spec.values import Array


def density(state: LayerState, most: tuple[int, int]) -> Array:
    """The share of blocks present in each cell of a map at most `most` cells in size."""
    shape = min(most[0], state.grid[0]), min(most[1], state.grid[1])
    # Block i of n falls in cell i * cells // n.
    rows = np.arange(state.grid[0]) * shape[0] // state.grid[0]
    columns = state.col_block_indices.astype(np.int64) * shape[1] // state.grid[1]
    cells = np.repeat(rows, np.diff(state.row_block_indices)) * shape[1] + columns
    height, width = (
        np.diff(-(-np.arange(size + 1) * blocks // size))
        for size, blocks in zip(shape, state.grid, strict=True)
    )
    present = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
    return np.asarray(present / np.outer(height, width))
