"""Tile sizes, datatype codes and status codes that the kernels share."""

from sparse8.kernels.cpu import ISA
from sparse8.spec.parameters import DATATYPES

LANES = ISA.lanes
STREAMS = ISA.streams
SATURATES = ISA.saturates
#: The channels that share a run of the grouped layout, and the rows of its widest tile.
GROUPED_STREAMS, GROUPED_TILE = (
    (2 * STREAMS, 2 * LANES) if ISA.bound_by_loads else (STREAMS, 4 * LANES)
)
#: The length of the vectors that element-wise loops use.
WIDE = 4 * LANES
STRIP = 256
#: Channels are padded, with empty ones, to a multiple of every band and vector.
CHANNEL_UNIT = WIDE
MAX_TILE = 64
#: Elements between the rows of a strip's sums. The slack keeps rows off each other's cache sets.
SUMS_PITCH = STRIP + 16

DATATYPE_CODES = {dtype: code for code, dtype in enumerate(DATATYPES.values())}
UINT8, INT8, FP32, INT32 = DATATYPE_CODES.values()
OK, BAD_SCALE, OUTPUT_NOT_FINITE, INPUT_NOT_FINITE, BAD_INDEX = range(5)
