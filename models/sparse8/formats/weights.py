"""A dense quantized matrix as other formats keep it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparse8.errors import FormatError
from sparse8.formats.block_detection import find_block
from sparse8.spec import values
from sparse8.spec.dense import state_from_dense
from sparse8.spec.state import WEIGHT_OFFSET, LayerState
from sparse8.spec.values import Array


@dataclass(frozen=True)
class Weights:
    matrix: Array
    scales: Any
    zero_points: Any
    axis: int = 0
    """The axis that the scales run along, if there are several."""
    finds_block: bool = False
    """Whether the zeros choose the block. The one given is then for a matrix with few."""

    def transposed(self) -> "Weights":
        axis = {0: 1, -2: 1, 1: 0, -1: 0}.get(self.axis, self.axis)
        return replace(self, matrix=self.matrix.T, axis=axis)

    def to_state(self, bias: Any, block: Any = (1, 4), **defaults: Any) -> LayerState:
        """Find the zero blocks of an `[out, in]` matrix."""
        matrix, zero_points = self.matrix, self.zero_points
        if matrix.dtype not in (np.int8, np.uint8):
            raise FormatError(f"the weight is {matrix.dtype}; it must be int8 or uint8")
        if np.ndim(self.scales) > 1 and np.size(self.scales) > max(np.shape(self.scales)):
            raise FormatError(f"the weight has block-wise scales; {SCALES_RULE}")
        if np.size(self.scales) > 1 and self.axis not in (0, -2):
            along = "the input axis" if self.axis in (1, -1) else "an axis that it lacks"
            raise FormatError(f"the weight has scales along {along}; {SCALES_RULE}")
        if matrix.dtype == np.uint8:
            matrix = _signed(matrix)
            zero_points = _signed(
                values.integers(zero_points, "zero_points", np.uint8, FormatError)
            )
        if self.finds_block and matrix.size and np.size(zero_points) in (1, len(matrix)):
            block = find_block(matrix, np.ravel(zero_points), block)
        return state_from_dense(matrix, self.scales, zero_points, bias, block, **defaults)


SCALES_RULE = "it must have one scale, or one per output channel"


def _signed(array: Array) -> Array:
    return np.asarray(np.bitwise_xor(array, WEIGHT_OFFSET, order="C")).view(np.int8)


def qparams_fields(side: str, qparams: tuple[Any, Any] | None) -> dict[str, Any]:
    return {f"{side}_scale": qparams[0], f"{side}_zero_point": qparams[1]} if qparams else {}
