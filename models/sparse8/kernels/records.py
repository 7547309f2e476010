"""The sizes and records that the kernels share."""

from sparse8.kernels.compiler.memory import (
    Bytes,
    Float32,
    Floats,
    Int32,
    Ints,
    Struct,
)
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
OK, BAD_SCALE, OUTPUT_NOT_FINITE, INPUT_NOT_FINITE = range(4)


class RowQuantization(Struct):
    """One row's parameters. Zero points are those of uint8 tensors, whatever the datatype."""

    input_scale: Float32
    input_zero_point: Int32
    output_scale: Float32
    output_zero_point: Int32
    activation: Int32


class Pass(Struct):
    """One way to multiply a tile of rows: its three stages and the layout that they read."""

    rows: int
    prepare: int
    multiply: int
    finish: int
    layout: Bytes
    #: acc = sum + corrections - input zero point * weight_sums
    corrections: Ints


class LayerRecord(Struct):
    in_features: int
    out_features: int
    #: By the number of rows left, up to MAX_TILE + 1: the pass to run next.
    passes: Pass
    schedule: Bytes
    #: The addresses of `driver.work` and `row_output.finish`.
    work: int
    finish_rows: int
    scales: Floats
    biases: Floats
    weight_sums: Ints
    #: Whether it has bounds at all; each channel's before the activation; those after it.
    is_bounded: int
    has_linear_bounds: int
    linear_min: Floats
    linear_max: Floats
    output_min: Float32
    output_max: Float32
    least_scale: Float32
    greatest_scale: Float32
    greatest_bias: Float32
