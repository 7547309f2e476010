"""From a dense int8 matrix to a layer state."""

from typing import Any

import numpy as np

from sparse8.errors import StateError, shown
from sparse8.spec import values
from sparse8.spec.state import DEFAULT_FIELDS, MAX_BLOCK_SIZE, WEIGHT_OFFSET, LayerState
from sparse8.spec.values import Array


def block_shape(block: Any) -> tuple[int, int]:
    sizes = values.integers(block, "block", np.int64, StateError, (1, MAX_BLOCK_SIZE))
    if sizes.shape != (2,):
        raise StateError(f"block is {shown(block)}; it must be (height, width)")
    return int(sizes[0]), int(sizes[1])


def as_blocks(matrix: Array, block: tuple[int, int]) -> Array:
    """`matrix` as [block row, block column, height, width], its edges padded with zeros."""
    height, width = block
    padding = (0, -matrix.shape[0] % height), (0, -matrix.shape[1] % width)
    if padding != ((0, 0), (0, 0)):
        matrix = np.pad(matrix, padding)
    return matrix.reshape(len(matrix) // height, height, -1, width).swapaxes(1, 2)


def occupied_blocks(nonzero: Array, block: tuple[int, int]) -> Array:
    """Which blocks of a boolean matrix hold a true value."""
    blocks = as_blocks(nonzero, block)
    # NumPy reduces short axes slowly, so fold them slice by slice.
    lines = np.zeros((*blocks.shape[:2], block[0]), bool)
    for column in range(block[1]):
        lines |= blocks[..., column]
    occupied = np.zeros(blocks.shape[:2], bool)
    for line in range(block[0]):
        occupied |= lines[..., line]
    return occupied


def state_from_dense(
    weight: Any,
    scales: Any,
    zero_points: Any = 0,
    bias: Any = None,
    block: Any = (1, 4),
    **defaults: Any,
) -> LayerState:
    """Keep the blocks of an int8 `[out, in]` matrix that are not all real zero."""
    for name in defaults:
        values.choice(name, "a keyword", DEFAULT_FIELDS, StateError)
    weight = values.integers(weight, "weight", np.int8, StateError)
    if weight.ndim != 2 or not weight.size:
        raise StateError(
            f"weight has shape {list(weight.shape)}; it must be [out_features, in_features], "
            "each 1 or more"
        )
    channels = len(weight)
    block = block_shape(block)
    scales = values.scales(scales, "scales", StateError).ravel()
    zero_points = values.integers(zero_points, "zero_points", np.int8, StateError).ravel()
    for field, array in (("scales", scales), ("zero_points", zero_points)):
        if array.size not in (1, channels):
            raise StateError(f"{field} has {array.size} values; it must have 1 or {channels}")
    scales, zero_points = np.broadcast_arrays(scales, zero_points)

    occupied = occupied_blocks(weight != zero_points[:, None], block)
    # Masks over whole blocks, because int64 positions would outweigh the matrix.
    blocks = np.ascontiguousarray(as_blocks(weight, block)).reshape(-1)
    stored = blocks.view(f"V{block[0] * block[1]}")[occupied.ravel()].view(np.uint8)
    stored ^= WEIGHT_OFFSET
    columns = np.broadcast_to(np.arange(occupied.shape[1], dtype=np.int32), occupied.shape)
    fields = {
        "serialization_version": 2,
        "bias": bias,
        "out_features_block_size": block[0],
        "in_features_block_size": block[1],
        "weight_scales": scales,
        "weight_zero_points": zero_points,
        "per_tensor": scales.size == 1,
        "row_block_indices": np.append(0, np.cumsum(np.count_nonzero(occupied, axis=1))),
        "col_block_indices": columns[occupied],
        "weight_values": stored,
        "out_features": channels,
        "in_features": weight.shape[1],
    }
    return LayerState.parse(defaults | fields)
