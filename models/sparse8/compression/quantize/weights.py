"""A float layer's weights in int8: symmetric, with a scale for each output channel."""

import numpy as np

from sparse8.compression.prune.blocks import sparsity_of
from sparse8.formats.weights import qparams_fields
from sparse8.spec import values
from sparse8.spec.dense import state_from_dense
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

# Any smaller, and a nearly dead channel's scale times the input's could fall out of float32.
_SMALLEST_SCALE = 2.0**-80
#: Largest first. The block only sets how a layer is stored: the planner goes by its zeros.
_STORED_BLOCKS = (1, 16), (1, 4), (4, 1), (2, 1), (1, 1)
_INDEX_BYTES = 2


def quantize_weights(weight: Array) -> tuple[Array, Array]:
    """The int8 matrix and its scales. Each row's largest weight becomes 127 or -127."""
    peaks = np.abs(weight).max(axis=1)
    scales = np.where(peaks > 0, np.maximum(peaks / 127, _SMALLEST_SCALE), 1).astype(np.float32)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def quantize_layer(
    layer: FloatLayer, block: tuple[int, int] | None = None, mean: Array | None = None
) -> LayerState:
    """With the inputs' `mean`, the bias makes up for the weights' rounding (bias correction)."""
    bias = layer.bias
    if stored := _on_its_grid(layer):
        weight, scales, zero_points = stored
    else:
        (weight, scales), zero_points = quantize_weights(layer.weight), np.zeros((), np.int8)
        if mean is not None and bias is not None:
            bias = bias + (layer.weight - weight * scales[:, None]) @ mean
    block = block or min(_STORED_BLOCKS, key=lambda each: _bytes_a_weight(layer.weight, each))
    # Row by row, so that one outlier row can't coarsen the others in its batch.
    inputs = qparams_fields("input", layer.input_qparams) or {"dynamic": "row"}
    return state_from_dense(weight, scales, zero_points, bias=bias, block=block, **inputs)


def _on_its_grid(layer: FloatLayer) -> tuple[Array, Array, Array] | None:
    """A layer that came as int8 keeps its numbers, unless a refit or a fold has moved them."""
    if layer.grid is None or not values.is_scale(layer.grid[0]).all():
        return None
    scales, zero_points = (array[:, None].astype(np.float32) for array in layer.grid)
    weight = np.clip(np.rint(layer.weight / scales) + zero_points, -128, 127)
    is_exact = np.array_equal((weight - zero_points) * scales, layer.weight)
    return (weight.astype(np.int8), *layer.grid) if is_exact else None


def _bytes_a_weight(weight: Array, block: tuple[int, int]) -> float:
    return (1 - sparsity_of(weight, block)) * (1 + _INDEX_BYTES / (block[0] * block[1]))
