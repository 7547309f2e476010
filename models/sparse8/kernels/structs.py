"""The C structs that Python fills in and the layer kernels read."""

from sparse8.kernels.compiler.pointers import Bytes, Float32, Floats, Int32, Ints, Struct


class RowQuantization(Struct):
    """One row's parameters. Zero points are those of uint8 tensors, whatever the datatype."""

    input_scale: Float32
    input_zero_point: Int32
    output_scale: Float32
    output_zero_point: Int32
    activation: Int32


class TileKernel(Struct):
    """The kernel for a tile of rows: its three stages and the layout that they read."""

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
    #: By the number of rows left, up to MAX_TILE + 1: the kernel to run next.
    kernels: TileKernel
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
