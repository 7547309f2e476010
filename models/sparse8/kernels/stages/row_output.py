"""The output stage: a strip's sums become the layer's output, while they are still in cache."""

from typing import Any

import numpy as np

from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import Bytes, Float32, Floats, Ints, local, retyped
from sparse8.kernels.compiler.vector import (
    any_nan,
    broadcast,
    convert,
    load,
    maximum,
    minimum,
    store,
    store_first,
)
from sparse8.kernels.constants import (
    FP32,
    INT8,
    INT32,
    OK,
    OUTPUT_NOT_FINITE,
    STRIP,
    SUMS_PITCH,
    WIDE,
)
from sparse8.kernels.stages.activations import activate, only_clips
from sparse8.kernels.stages.rounding import to_bytes
from sparse8.kernels.structs import LayerRecord, RowQuantization
from sparse8.spec.values import LARGEST_FLOAT


@inlined
def requantizes(quantization: RowQuantization, datatype: int) -> bool:
    """Whether sums become bytes directly, rather than by way of real values."""
    return bool(datatype < FP32 and only_clips(quantization[0].activation))


@inlined
def channel_terms(
    layers: LayerRecord,
    corrections: Ints,
    first: int,
    count: int,
    quantization: RowQuantization,
    requantize: bool,
    offsets: Ints,
    scales: Floats,
    shifts: Floats,
) -> None:
    """What one quantization adds to each channel's sum, and then multiplies and shifts it by."""
    layer, given = layers[0], quantization[0]
    weight_scales, biases = layer.scales + first, layer.biases + first
    weight_sums = layer.weight_sums + first
    for at in range(0, count, WIDE):
        zero_sum = load(weight_sums + at, WIDE) * given.input_zero_point
        store(offsets + at, load(corrections + at, WIDE) - zero_sum)
        scale, shift = load(weight_scales + at, WIDE) * given.input_scale, load(biases + at, WIDE)
        if requantize:
            scale, shift = scale / given.output_scale, shift / scale
        store(scales + at, scale)
        store(shifts + at, shift)


@inlined
def _bounded(x: Any, layers: LayerRecord, channel: int, activation: int, unit: Float32) -> Any:
    """The activation, between the layer's bounds. `x` is `unit` times the real value."""
    layer = layers[0]
    if layer.has_linear_bounds:
        x = maximum(load(layer.linear_min + channel, WIDE) * unit, x)
        x = minimum(load(layer.linear_max + channel, WIDE) * unit, x)
    x = maximum(broadcast(layer.output_min * unit, WIDE), activate(x, activation))
    return minimum(broadcast(layer.output_max * unit, WIDE), x)


@inlined
def cannot_overflow(layers: LayerRecord, quantization: RowQuantization) -> bool:
    scale = np.float64(quantization[0].input_scale) * layers[0].greatest_scale
    return bool(scale * 2.0**31 + layers[0].greatest_bias < LARGEST_FLOAT / 2)


@inlined
def _plain_floats(
    layers: LayerRecord,
    sums: Ints,
    corrections: Ints,
    first: int,
    count: int,
    quantization: RowQuantization,
    out: Floats,
) -> None:
    """One row of what models mostly need, from its sums to its activation in registers."""
    layer, given = layers[0], quantization[0]
    weight_scales, biases = layer.scales + first, layer.biases + first
    weight_sums = layer.weight_sums + first
    scale, zero_point, activation = given.input_scale, given.input_zero_point, given.activation
    for at in range(0, count, WIDE):
        offsets = load(corrections + at, WIDE) - load(weight_sums + at, WIDE) * zero_point
        acc = convert(load(sums + at, WIDE) + offsets, np.float32)
        real = acc * (load(weight_scales + at, WIDE) * scale) + load(biases + at, WIDE)
        store_first(out + at, activate(real, activation), count - at)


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
    """Write `rows` rows of the strip that starts at channel `first`."""
    out_features = layers[0].out_features
    count = min(STRIP, out_features - first)
    offsets = local(np.int32, STRIP)
    scales, shifts = local(np.float32, STRIP), local(np.float32, STRIP)
    flip = 0x80 if datatype == INT8 else 0
    # v * 0 is NaN just where v is not finite.
    poison = broadcast(np.float32(0), WIDE)

    is_plain = datatype == FP32 and not layers[0].is_bounded
    for row in range(rows):
        given = quantization + row * per_row
        source, start = sums + row * SUMS_PITCH, row * out_features + first
        if is_plain and cannot_overflow(layers, given):
            target = retyped(out, np.float32) + start
            _plain_floats(layers, source, corrections, first, count, given, target)
            continue

        output_scale, zero_point = given[0].output_scale, given[0].output_zero_point
        activation, requantize = given[0].activation, requantizes(given, datatype)
        if row == 0 or per_row:
            channel_terms(
                layers, corrections, first, count, given, requantize, offsets, scales, shifts
            )
        reciprocal = np.float32(1) / output_scale
        if requantize:
            for at in range(0, count, WIDE):
                real = convert(load(source + at, WIDE) + load(offsets + at, WIDE), np.float32)
                scaled = (real + load(shifts + at, WIDE)) * load(scales + at, WIDE)
                scaled = _bounded(scaled, layers, first + at, activation, reciprocal)
                store_first(out + (start + at), to_bytes(scaled, zero_point, 0, flip), count - at)
            continue

        for at in range(0, count, WIDE):
            acc = load(source + at, WIDE) + load(offsets + at, WIDE)
            if datatype == INT32:
                store_first(retyped(out, np.int32) + (start + at), acc, count - at)
                continue
            real = convert(acc, np.float32) * load(scales + at, WIDE) + load(shifts + at, WIDE)
            real = _bounded(real, layers, first + at, activation, np.float32(1))
            if datatype == FP32:
                poison = poison + real * 0.0
                store_first(retyped(out, np.float32) + (start + at), real, count - at)
            else:
                quantized = to_bytes(real * reciprocal, zero_point, 0, flip)
                store_first(out + (start + at), quantized, count - at)
    return OUTPUT_NOT_FINITE if any_nan(poison) else OK
