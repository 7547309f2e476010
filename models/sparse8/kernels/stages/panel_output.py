"""The output stage after a panel multiply, whose sums are `[channel][row]`."""

from typing import Any

import numpy as np

from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import Bytes, Floats, Ints, invoke, local, retyped
from sparse8.kernels.compiler.vector import (
    convert,
    load,
    registers,
    reinterpret,
    store,
    store_first,
)
from sparse8.kernels.constants import FP32, INT8, LANES, OK, STRIP, SUMS_PITCH, WIDE
from sparse8.kernels.cpu.simd_dispatch import low_bytes, transpose, zeros
from sparse8.kernels.stages.activations import NONE, RELU, activate
from sparse8.kernels.stages.rounding import clipped_steps
from sparse8.kernels.stages.row_output import cannot_overflow, channel_terms, requantizes
from sparse8.kernels.structs import LayerRecord, RowQuantization

#: Rows that are transposed at once: few enough to stay in the first-level cache.
_TURNED_ROWS = LANES
_TURNED_SUMS = _TURNED_ROWS * SUMS_PITCH
#: GELU is one long chain of operations, so it takes many registers at once to fill the CPU.
_ACTIVATED = 2 * WIDE


@inlined
def _steps(terms: Any, channel: int, top: int) -> Any:
    """A register of one channel's outputs, less their zero point."""
    sums, tile, offsets, shifts, scales, zero_point, low = terms
    real = convert(load(sums + (channel * tile + top), LANES) + offsets[channel], np.float32)
    return clipped_steps((real + shifts[channel]) * scales[channel], zero_point, low)


@inlined
def _requantize(
    layers: LayerRecord,
    sums: Ints,
    corrections: Ints,
    tile: int,
    rows: int,
    first: int,
    quantization: RowQuantization,
    flip: int,
    out: Bytes,
) -> None:
    """Making bytes first leaves a quarter as much to transpose."""
    out_features = layers[0].out_features
    count = min(STRIP, out_features - first)
    offsets = local(np.int32, STRIP)
    scales, shifts = local(np.float32, STRIP), local(np.float32, STRIP)
    channel_terms(layers, corrections, first, count, quantization, True, offsets, scales, shifts)
    zero_point = quantization[0].output_zero_point
    low = zero_point if quantization[0].activation == RELU else 0
    terms = sums, tile, offsets, shifts, scales, zero_point, low
    square = registers(zeros(), LANES)
    for left in range(0, count, WIDE):
        for top in range(0, rows, LANES):
            for group in range(LANES):
                at = left + 4 * group
                square[group] = low_bytes(
                    _steps(terms, at, top),
                    _steps(terms, at + 1, top),
                    _steps(terms, at + 2, top),
                    _steps(terms, at + 3, top),
                )
            transpose(square)
            for row in range(min(LANES, rows - top)):
                quantized = reinterpret(square[row], np.uint8) + (zero_point + flip)
                target = out + ((top + row) * out_features + first + left)
                store_first(target, quantized, count - left)


@inlined
def _makes_plain_floats(
    layers: LayerRecord, rows: int, count: int, quantization: RowQuantization, per_row: int
) -> bool:
    is_plain = not layers[0].is_bounded and count % LANES == 0
    for row in range(rows if per_row else 1):
        is_plain &= cannot_overflow(layers, quantization + row)
    return bool(is_plain)


@inlined
def _plain_floats(
    layers: LayerRecord,
    sums: Ints,
    corrections: Ints,
    tile: int,
    rows: int,
    first: int,
    count: int,
    quantization: RowQuantization,
    per_row: int,
    out: Floats,
) -> None:
    """Up to LANES rows of what models mostly need. Sums are transposed and scaled in registers."""
    layer, pitch = layers[0], layers[0].out_features
    weight_scales, biases = layer.scales + first, layer.biases + first
    weight_sums = layer.weight_sums + first
    scales, zero_points = local(np.float32, LANES), local(np.int32, LANES)
    for row in range(rows):
        given = quantization[row * per_row]
        scales[row], zero_points[row] = given.input_scale, given.input_zero_point
    square = registers(zeros(), LANES)
    for left in range(0, count, LANES):
        source = sums + left * tile
        for channel in range(LANES):
            square[channel] = load(source + channel * tile, LANES)
        transpose(square)
        lacking, weight_sum = load(corrections + left, LANES), load(weight_sums + left, LANES)
        weight_scale, bias = load(weight_scales + left, LANES), load(biases + left, LANES)
        for row in range(LANES):
            if row < rows:
                acc = convert(square[row] + lacking - weight_sum * zero_points[row], np.float32)
                store(out + (row * pitch + left), acc * (weight_scale * scales[row]) + bias)


@inlined
def _activate_in_place(values: Floats, count: int, activation: int) -> None:
    whole = count & -_ACTIVATED
    for at in range(0, whole, _ACTIVATED):
        store(values + at, activate(load(values + at, _ACTIVATED), activation))
    for at in range(whole, count, LANES):
        store(values + at, activate(load(values + at, LANES), activation))


@inlined
def _to_rows(sums: Ints, tile: int, rows: int, channels: int, by_row: Ints) -> None:
    square = registers(zeros(), LANES)
    for left in range(0, channels, LANES):
        for top in range(0, rows, LANES):
            for channel in range(LANES):
                square[channel] = load(sums + ((left + channel) * tile + top), LANES)
            transpose(square)
            for row in range(LANES):
                store(by_row + ((top + row) * SUMS_PITCH + left), square[row])


@Stage
def finish(
    layers: LayerRecord,
    sums: Ints,
    corrections: Ints,
    tile: int,
    rows: int,
    first: int,
    quantization: RowQuantization,
    per_row: int,
    datatype: int,
    out: Bytes,
) -> int:
    layer, status = layers[0], OK
    if not (per_row or layer.is_bounded) and requantizes(quantization, datatype):
        flip = 0x80 if datatype == INT8 else 0
        _requantize(layers, sums, corrections, tile, rows, first, quantization, flip, out)
        return OK

    count = min(STRIP, layer.out_features - first)
    if datatype == FP32 and _makes_plain_floats(layers, rows, count, quantization, per_row):
        for top in range(0, rows, LANES):
            some, given = min(LANES, rows - top), quantization + top * per_row
            floats = retyped(out, np.float32) + (top * layer.out_features + first)
            _plain_floats(
                layers, sums + top, corrections, tile, some, first, count, given, per_row, floats
            )
            for row in range(some):
                activation = given[row * per_row].activation
                if activation != NONE:
                    _activate_in_place(floats + row * layer.out_features, count, activation)
        return OK

    by_row = local(np.int32, _TURNED_SUMS)
    row_bytes = layer.out_features * (4 if datatype >= FP32 else 1)
    for top in range(0, rows, _TURNED_ROWS):
        some = min(_TURNED_ROWS, rows - top)
        _to_rows(sums + top, tile, some, count, by_row)
        given, target = quantization + top * per_row, out + top * row_bytes
        status |= invoke(
            layer.finish_rows, layers, by_row, corrections, tile, some, first, given, per_row,
            datatype, target,
        )  # fmt: skip
    return status
