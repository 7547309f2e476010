"""One head's attention with both products in 8 bits. As in `attention.py`, each query has a lane.

    keys      0 to 127 over each feature's range. Its step goes into the queries, and its offset
              moves all of a query's scores alike, which softmax ignores.
    queries   -64 to 64, with a scale for each query
    weights   0 to 254, over each query's largest
    values    -64 to 64 over each feature's range

These ranges cannot saturate x86's 16-bit sums, so every CPU path multiplies the same integers.
"""

import math
from typing import Any

import numpy as np

from sparse8.kernels.compiler.fma_and_reductions import multiply_add
from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import Bytes, Floats, Ints, line_up, local, retyped
from sparse8.kernels.compiler.vector import (
    any_nan,
    broadcast,
    convert,
    load,
    maximum,
    minimum,
    registers,
    reinterpret,
    store,
)
from sparse8.kernels.constants import LANES, OK, OUTPUT_NOT_FINITE
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.simd_dispatch import dot_acc16, dot_small, low_bytes, zeros
from sparse8.kernels.operators.attention import (
    FIRST_BIAS,
    KEYS,
    QUERIES,
    VALUES,
    AttentionJob,
    highest_scores,
)
from sparse8.kernels.operators.float_panels import (
    LOG2_E,
    SPARE_ROWS,
    TILE,
    add_to_panel,
    from_panel,
    to_panel,
)

#: A head's size must be a multiple of the first, and at most the second.
FEATURE_UNIT, MAX_FEATURES = 16, 256
#: With more keys, a sum of weights times values could overflow int32.
MAX_KEYS = 2**16
_KEY_STEPS, _SIGNED_STEPS, _WEIGHT_STEPS = 127, 64, 254
_LOG2_WEIGHT_STEPS = math.log2(_WEIGHT_STEPS)
#: The keys, or features, whose sums are in registers at once.
_HEIGHT = 4
_SUMS = 2 * _HEIGHT
#: Adding this to a small float leaves it, rounded, in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
#: A fit of 2 ** f from -0.5 to 0.5, highest power first, good to half a step of the weights.
_EXP2 = (0.23842894, 0.70344801, 1.00044314)
_TINY = 1e-30
#: Where `dot` takes x - 128, the weights are flipped, and their sums corrected.
_FLIP, _LOST = (-0x7F7F7F80, 128) if ISA.signed_input else (0, 0)


def scratch_floats(keys: int, features: int) -> int:
    """For the scores, a panel, and the keys and values as bytes."""
    rows = keys + _HEIGHT + SPARE_ROWS
    return (rows + features + SPARE_ROWS) * TILE + rows * features // 2


@inlined
def _rounded(x: Any) -> Any:
    return reinterpret(x + _ROUNDER, np.int32)


@inlined
def _range(column: Floats, pitch: int, count: int) -> tuple[Any, Any]:
    """The least of each of some features, and how far their greatest is above it."""
    low = high = load(column, FEATURE_UNIT)
    for row in range(1, count):
        x = load(column + row * pitch, FEATURE_UNIT)
        low, high = minimum(low, x), maximum(high, x)
    return low, maximum(high - low, _TINY)


@inlined
def _quantize_keys(
    keys: Floats, pitch: int, count: int, features: int, steps: Floats, out: Bytes
) -> None:
    """To `[key][feature]`."""
    for at in range(0, features, FEATURE_UNIT):
        low, span = _range(keys + at, pitch, count)
        store(steps + at, span * (1 / _KEY_STEPS))
        factor = _KEY_STEPS / span
        for key in range(count):
            level = _rounded((load(keys + (key * pitch + at), FEATURE_UNIT) - low) * factor)
            store(out + (key * features + at), convert(level, np.uint8))


@inlined
def _quantize_values(
    values: Floats, pitch: int, count: int, features: int, terms: Any, out: Ints
) -> None:
    """To `[group of four keys][feature]`."""
    steps, middles, totals = terms
    for at in range(0, features, FEATURE_UNIT):
        low, span = _range(values + at, pitch, count)
        store(steps + at, span * (0.5 / _SIGNED_STEPS))
        store(middles + at, low + span * 0.5)
    four = registers(zeros(), 4)
    for at in range(0, features, LANES):
        middle, factor, total = load(middles + at, LANES), 1.0 / load(steps + at, LANES), zeros()
        for first in range(0, count, 4):
            for key in range(4):
                four[key] = zeros()
                if first + key < count:
                    level = (load(values + ((first + key) * pitch + at), LANES) - middle) * factor
                    # In a range of a few ulps, the rounded middle can lie at one end.
                    level = minimum(maximum(level, -_SIGNED_STEPS), _SIGNED_STEPS)
                    four[key] = _rounded(level) - _ROUNDER_BITS
                total = total + four[key]
            groups = low_bytes(four[0], four[1], four[2], four[3])
            store(out + ((first >> 2) * features + at), groups)
        store(totals + at, total)


@inlined
def _pack_four_rows(rows: Floats, factor: Any) -> Any:
    return low_bytes(
        _rounded(load(rows, LANES) * factor),
        _rounded(load(rows + TILE, LANES) * factor),
        _rounded(load(rows + 2 * TILE, LANES) * factor),
        _rounded(load(rows + 3 * TILE, LANES) * factor),
    )


@inlined
def _quantize_queries(panel: Floats, features: int, key_steps: Floats, steps: Floats) -> None:
    """In place, to `[group of four features][lane]`."""
    for lane in range(0, TILE, LANES):
        lanes, peak = panel + lane, broadcast(np.float32(_TINY), LANES)
        for feature in range(features):
            x = load(lanes + feature * TILE, LANES) * key_steps[feature]
            store(lanes + feature * TILE, x)
            peak = maximum(peak, reinterpret(reinterpret(x, np.int32) & 0x7FFFFFFF, np.float32))
        store(steps + lane, peak * (1 / _SIGNED_STEPS))
        factor = _SIGNED_STEPS / peak
        for group in range(features >> 2):
            store(lanes + group * TILE, _pack_four_rows(lanes + 4 * group * TILE, factor))


@inlined
def _score(keys: Ints, count: int, groups: int, queries: Ints, steps: Floats, out: Floats) -> None:
    for first in range(0, count, _HEIGHT):
        sums, rows = registers(zeros(), _SUMS), keys + first * groups
        for group in range(0, groups, 2):
            lanes = queries + group * TILE
            for row in range(_HEIGHT):
                key = rows + (row * groups + group)
                x, y = broadcast(key[0], LANES), broadcast(key[1], LANES)
                for half in range(2):
                    for_x = load(lanes + half * LANES, LANES)
                    for_y = load(lanes + (TILE + half * LANES), LANES)
                    sums[2 * row + half] = dot_acc16(sums[2 * row + half], x, for_x, y, for_y)
        for at in range(_SUMS):
            scores = convert(sums[at], np.float32) * load(steps + (at & 1) * LANES, LANES)
            store(out + (first * TILE + at * LANES), scores)


@inlined
def _weight(scores: Floats, shift: Any) -> Any:
    power = maximum(multiply_add(load(scores, LANES), LOG2_E, shift), -30.0)
    rounded = power + _ROUNDER
    fraction = power - (rounded - _ROUNDER)
    series = multiply_add(multiply_add(fraction, _EXP2[0], _EXP2[1]), fraction, _EXP2[2])
    exponent = reinterpret(rounded, np.int32) * 2**23
    return reinterpret(reinterpret(series, np.int32) + exponent, np.float32)


@inlined
def _weigh(scores: Floats, count: int, totals: Floats, lost: Floats) -> None:
    """In place, to `[group of four keys][lane]`. `lost` is what rounding took from `totals`."""
    store(totals, highest_scores(scores, count))
    for key in range(count, (count + 3) & -4):
        store(scores + key * TILE, broadcast(np.float32(-np.inf), TILE))
    ones = broadcast(np.int32(0x01010101), LANES)
    for lane in range(0, TILE, LANES):
        shift = _LOG2_WEIGHT_STEPS - load(totals + lane, LANES) * LOG2_E
        total, kept = broadcast(np.float32(0), LANES), zeros()
        for group in range((count + 3) >> 2):
            four = scores + (4 * group * TILE + lane)
            a, b = _weight(four, shift), _weight(four + TILE, shift)
            c, d = _weight(four + 2 * TILE, shift), _weight(four + 3 * TILE, shift)
            total = total + ((a + b) + (c + d))
            weights = low_bytes(_rounded(a), _rounded(b), _rounded(c), _rounded(d)) ^ _FLIP
            kept = dot_small(kept, weights, ones)
            store(scores + (group * TILE + lane), weights)
        # Scores so large that `shift` is coarse may overflow a byte. Then the total is NaN.
        total = total + shift * 1e34 * 0.0
        store(totals + lane, total)
        store(lost + lane, total - convert(kept + _LOST * ((count + 3) & -4), np.float32))


@inlined
def _mix(values: Ints, features: int, groups: int, weights: Ints, out: Ints) -> None:
    for first in range(0, features, _HEIGHT):
        sums = registers(zeros(), _SUMS)
        for group in range(groups):
            for row in range(_HEIGHT):
                value = broadcast(values[group * features + first + row], LANES)
                for half in range(2):
                    x = load(weights + (group * TILE + half * LANES), LANES)
                    sums[2 * row + half] = dot_small(sums[2 * row + half], x, value)
        for at in range(_SUMS):
            store(out + (first * TILE + at * LANES), sums[at])


@Stage
def attend_int8(jobs: AttentionJob) -> int:
    """For a job of one head, with at most one bias."""
    job = jobs[0]
    count, features, strides = job.key_count, job.value_features, job.strides
    key_features = job.key_features
    rows = count + _HEIGHT + SPARE_ROWS
    scores = retyped(line_up(job.scratch), np.float32)
    panel = scores + rows * TILE
    keys = retyped(panel + (max(features, key_features) + SPARE_ROWS) * TILE, np.int32)
    values = keys + rows * (key_features >> 2)
    key_steps, value_steps = local(np.float32, MAX_FEATURES), local(np.float32, MAX_FEATURES)
    middles, value_totals = local(np.float32, MAX_FEATURES), local(np.int32, MAX_FEATURES)
    steps, totals, lost = local(np.float32, TILE), local(np.float32, TILE), local(np.float32, TILE)

    key_bytes, terms = retyped(keys, np.uint8), (value_steps, middles, value_totals)
    _quantize_keys(job.keys, strides[4 * KEYS + 3], count, key_features, key_steps, key_bytes)
    _quantize_values(job.values, strides[4 * VALUES + 2], count, features, terms, values)
    poison, share = broadcast(np.float32(0), TILE), np.float32(1 / count)
    for first in range(0, job.query_count, TILE):
        lanes, pitch = min(TILE, job.query_count - first), strides[4 * QUERIES + 2]
        to_panel(job.queries + first * pitch, pitch, lanes, key_features, panel)
        _quantize_queries(panel, key_features, key_steps, steps)
        store(steps, load(steps, TILE) * job.scale)
        _score(keys, count, key_features >> 2, retyped(panel, np.int32), steps, scores)
        if job.bias_count:
            pitch = strides[4 * FIRST_BIAS + 2]
            add_to_panel(job.first_bias + first * pitch, pitch, lanes, count, scores)
        _weigh(scores, count, totals, lost)

        sums = retyped(panel, np.int32)
        _mix(values, features, (count + 3) >> 2, retyped(scores, np.int32), sums)
        # Many small weights round to 0. What they lose goes to the mean of the values.
        reciprocals, spread = 1.0 / load(totals, TILE), load(lost, TILE) * share
        for feature in range(features):
            total = value_totals[feature]
            mixed = convert(load(sums + feature * TILE, TILE) + _LOST * total, np.float32)
            mixed = multiply_add(spread, np.float32(total), mixed) * reciprocals
            mixed = multiply_add(mixed, value_steps[feature], middles[feature])
            store(panel + feature * TILE, mixed)
            poison = poison + mixed * 0.0
        from_panel(panel, lanes, features, job.out + first * job.out_pitch, job.out_pitch)
    return OUTPUT_NOT_FINITE if any_nan(poison) else OK
