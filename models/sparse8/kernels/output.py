"""The output stage: a strip's sums become the contract's output, while they are still in cache."""

import numpy as np

from sparse8.kernels.isa.memory import Bytes, Ints, local, retyped
from sparse8.kernels.isa.vector import (
    any_nan,
    broadcast,
    convert,
    load,
    maximum,
    store,
    store_first,
)
from sparse8.kernels.jit import Stage
from sparse8.kernels.records import (
    FP32,
    GELU,
    INT8,
    INT32,
    OK,
    OUTPUT_NOT_FINITE,
    RELU,
    STRIP,
    SUMS_PITCH,
    WIDE,
    Layer,
    RowQuantization,
)
from sparse8.kernels.rounding import gelu, to_bytes


@Stage
def finish(
    layers: Layer,
    sums: Ints,
    rows: int,
    first: int,
    quantization: RowQuantization,
    per_row: int,
    datatype: int,
    out: Bytes,
) -> int:
    """Write `rows` rows of the strip that starts at channel `first`."""
    layer = layers[0]
    out_features = layer.out_features
    count = min(STRIP, out_features - first)
    weight_scales, biases = layer.scales + first, layer.biases + first
    corrections, weight_sums = layer.corrections + first, layer.weight_sums + first
    offsets = local(np.int32, STRIP)
    scales, shifts = local(np.float32, STRIP), local(np.float32, STRIP)
    flip = 0x80 if datatype == INT8 else 0
    # v * 0 is NaN just where v is not finite.
    poison = broadcast(np.float32(0), WIDE)

    for row in range(rows):
        given = quantization[row * per_row]
        input_scale, input_zero_point = given.input_scale, given.input_zero_point
        output_scale, zero_point = given.output_scale, given.output_zero_point
        activation = given.activation
        requantize = datatype < FP32 and activation != GELU
        if row == 0 or per_row:
            for at in range(0, count, WIDE):
                zero_sum = load(weight_sums + at, WIDE) * input_zero_point
                store(offsets + at, load(corrections + at, WIDE) - zero_sum)
                scale, shift = load(weight_scales + at, WIDE) * input_scale, load(biases + at, WIDE)
                if requantize:
                    scale, shift = scale / output_scale, shift / scale
                store(scales + at, scale)
                store(shifts + at, shift)

        source, start = sums + row * SUMS_PITCH, row * out_features + first
        if requantize:
            low = zero_point if activation == RELU else 0
            for at in range(0, count, WIDE):
                real = convert(load(source + at, WIDE) + load(offsets + at, WIDE), np.float32)
                scaled = (real + load(shifts + at, WIDE)) * load(scales + at, WIDE)
                store_first(out + (start + at), to_bytes(scaled, zero_point, low, flip), count - at)
            continue

        reciprocal = np.float32(1) / output_scale
        for at in range(0, count, WIDE):
            acc = load(source + at, WIDE) + load(offsets + at, WIDE)
            if datatype == INT32:
                store_first(retyped(out, np.int32) + (start + at), acc, count - at)
                continue
            real = convert(acc, np.float32) * load(scales + at, WIDE) + load(shifts + at, WIDE)
            if activation == RELU:
                real = maximum(real, 0.0)
            elif activation == GELU:
                real = gelu(real)
            if datatype == FP32:
                poison = poison + real * 0.0
                store_first(retyped(out, np.float32) + (start + at), real, count - at)
            else:
                quantized = to_bytes(real * reciprocal, zero_point, 0, flip)
                store_first(out + (start + at), quantized, count - at)
    return OUTPUT_NOT_FINITE if any_nan(poison) else OK
