"""The contract in plain NumPy. It shares no code with the library."""

import math

import numpy as np

f32 = np.float32
DTYPES = {"UINT8": np.uint8, "INT8": np.int8, "FP32": np.float32, "INT32": np.int32}


def dense(state):
    """The int8 matrix of a state's fields."""
    height, width = state["out_features_block_size"], state["in_features_block_size"]
    rows, columns = state["out_features"], state["in_features"]
    matrix = np.zeros((rows + height, columns + width), np.int64)
    matrix[:rows] = np.reshape(state["weight_zero_points"], (-1, 1))
    blocks = np.reshape(state["weight_values"], (-1, height, width)).astype(np.int64) - 128
    offsets = np.asarray(state["row_block_indices"], np.int64)
    tops = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)) * height
    lefts = np.asarray(state["col_block_indices"], np.int64) * width
    at = tops[:, None, None] + np.arange(height)[:, None], lefts[:, None, None] + np.arange(width)
    matrix[at] = blocks
    return matrix[:rows, :columns].astype(np.int8)


def choose_qparams(
    low,
    high,
    qmin=0,
    qmax=255,
    preserve_sparsity=False,
    force_scale_power_of_two=False,
    reduce_range=False,
):
    low, high = f32(low), f32(high)
    if reduce_range:
        qmin, qmax = math.trunc(qmin / 2), math.trunc(qmax / 2)
    symmetric = preserve_sparsity and low < 0 < high
    if symmetric:
        h = (qmax - qmin) // 2
        m = max(abs(low / f32(h + 1)), abs(high / f32(h)))
        low, high = -f32(h + 1) * m, f32(h) * m
    low, high = min(low, f32(0)), max(high, f32(0))
    scale = (float(high) - float(low)) / (qmax - qmin)
    with np.errstate(all="ignore"):
        if f32(scale) == 0 or np.isinf(f32(1) / f32(scale)):
            scale = 0.1
    if force_scale_power_of_two:
        scale = next(2.0**power for power in range(-200, 200) if 2.0**power >= scale)
    floor = f32(6.1e-5)
    if scale < float(floor):
        if low == 0:
            high = floor * f32(qmax - qmin)
        elif high == 0:
            low = -floor * f32(qmax - qmin)
        else:
            low, high = low * (floor / f32(scale)), high * (floor / f32(scale))
        scale = float(floor)
    low, high = float(low) / scale, float(high) / scale
    zero_point = qmin - low if abs(qmin) - abs(low) < abs(qmax) - abs(high) else qmax - high
    if symmetric:
        zero_point = (qmin + qmax) / 2
    return scale, round(min(max(zero_point, qmin), qmax))


def onnx_quantize(x):
    """What `DynamicQuantizeLinear` gives."""
    low, high = min(x.min(), f32(0)), max(x.max(), f32(0))
    scale = (high - low) / f32(255) or f32(1)
    zero_point = int(np.rint(min(-low / scale, 255)))
    return to_8_bits(x / scale, zero_point, np.uint8), (scale, zero_point)


def to_8_bits(scaled, zero_point, dtype, relu=False):
    limits = np.iinfo(dtype)
    shifted = np.rint(scaled).astype(np.float64) + zero_point
    return np.clip(shifted, zero_point if relu else limits.min, limits.max).astype(dtype)


def quantize(x, scale, zero_point, dtype=np.uint8):
    with np.errstate(over="ignore"):
        return to_8_bits(np.asarray(x, f32) * (f32(1) / f32(scale)), zero_point, dtype)


def gelu(x):
    x = np.asarray(x, np.float64)
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def _pair(state, given, side, dtype):
    if f"{side}_scale" in given:
        return given[f"{side}_scale"], given[f"{side}_zero_point"]
    if state.get(f"{side}_scale") is None:
        return None
    return state[f"{side}_scale"], state[f"{side}_zero_point"] - 128 * (dtype == np.int8)


def _quantized_input(state, x, given):
    """Rows of integers, with a column each of scales and zero points."""
    pair = _pair(state, given, "input", x.dtype)
    pairs = [pair] * len(x)
    if x.dtype.kind == "f":
        x = x.astype(f32)
        dynamic = given.get("dynamic") or ("input_scale" not in given and state.get("dynamic"))
        if (pair is None or dynamic) and len(x):
            names = ("preserve_sparsity", "force_scale_power_of_two", "reduce_range")
            options = {name: given[name] for name in names if name in given}
            parts = x if dynamic == "row" else [x]
            if state.get("dynamic_rule") == "onnx" and not any(options.values()):
                steps, pairs = zip(*map(onnx_quantize, parts), strict=True)
                return _with_columns(np.reshape(steps, x.shape), pairs * (len(x) // len(parts)))
            pairs = [choose_qparams(part.min(), part.max(), **options) for part in parts]
            pairs *= len(x) // len(parts)
        x = np.reshape([quantize(row, *pair) for row, pair in zip(x, pairs, strict=True)], x.shape)
    return _with_columns(x, pairs)


def _with_columns(x, pairs):
    scales, zero_points = np.reshape(pairs, (-1, 2, 1)).transpose(1, 0, 2)
    return x.astype(np.int64), scales.astype(f32), zero_points.astype(np.int64)


def _finished(state, x, activation, unit=f32(1)):  # noqa: B008
    """Bounds, activation, bounds, for `x` that is `unit` times the real value."""

    def clipped(x, stage):
        low, high = state.get(f"{stage}_min", -np.inf), state.get(f"{stage}_max", np.inf)
        return np.clip(x, np.asarray(low, f32) * unit, np.asarray(high, f32) * unit)

    x = clipped(x, "linear")
    if activation == "gelu":
        x = gelu(x).astype(f32)
    return clipped(np.maximum(x, 0) if activation == "relu" else x, "output")


def call(state, x, **given):
    """One layer's output for valid parameters. GELU is exact here: compare with a tolerance."""
    x = np.asarray(x)
    shape = (*x.shape[:-1], state["out_features"])
    q, input_scales, zero_points = _quantized_input(state, x.reshape(-1, x.shape[-1]), given)
    weights = dense(state).astype(np.int64) - np.reshape(state["weight_zero_points"], (-1, 1))
    # Doubles hold these sums exactly, and multiply much faster than integers.
    acc = ((q - zero_points).astype(float) @ weights.T.astype(float)).astype(np.int64)

    stored_output = x.dtype.kind != "f" and state.get("output_scale") is not None
    default = "UINT8" if "output_scale" in given or stored_output else "FP32"
    dtype = DTYPES[given.get("output_datatype", default)]
    if dtype == np.int32:
        return acc.astype(dtype).reshape(shape)

    activation = given.get("activation") or state.get("activation")
    bias = f32(0) if state.get("bias") is None else np.asarray(state["bias"], f32)
    with np.errstate(over="ignore"):
        s = input_scales * np.asarray(state["weight_scales"], f32)
        real = _finished(state, acc.astype(f32) * s + bias, activation)
        if dtype == f32:
            return real.reshape(shape)
        scale, zero_point = _pair(state, given, "output", dtype)
        if activation == "gelu":
            return quantize(real, scale, zero_point, dtype).reshape(shape)
        scaled = (acc.astype(f32) + bias / s) * (s / f32(scale))
        scaled = _finished(state, scaled, activation, f32(1) / f32(scale))
        return to_8_bits(scaled, zero_point, dtype).reshape(shape)
