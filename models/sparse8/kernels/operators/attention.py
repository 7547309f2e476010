"""softmax(scale * queries @ keys + mask) @ values, one tile of queries at a time.

Each query has a lane. So softmax runs down the lanes, and both products are one loop, which
reads keys and values where they lie:

    scores  [key][lane]       = keys   [key][feature] @ queries [feature][lane]
    mixed   [feature][lane]   = values [feature][key] @ scores  [key][lane]
"""

import math
from collections.abc import Callable

import numpy as np

from sparse8.kernels.compiler.inexact_math import multiply_add
from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import (
    Bytes,
    Float32,
    Floats,
    Int32,
    Longs,
    Struct,
    claim,
    line_up,
    retyped,
)
from sparse8.kernels.compiler.vector import (
    any_nan,
    broadcast,
    load,
    maximum,
    registers,
    reinterpret,
    store,
)
from sparse8.kernels.constants import LANES, OK, OUTPUT_NOT_FINITE
from sparse8.kernels.cpu.simd import transpose, zeros

#: Queries in a tile. With six rows of two registers, the sums fill twelve of AVX2's sixteen.
TILE = 2 * LANES
_TALL, _SHORT = 6, 4
#: Rows that a product or a transposition may write past the end of a panel.
SPARE_ROWS = max(LANES, _TALL)
#: The rows of the table of strides. Each has four: batch, head, and the matrix's two axes.
QUERIES, KEYS, VALUES, KEPT, FIRST_BIAS = range(5)
MAX_BIASES = 2

_LOG2_E = math.log2(math.e)
#: Adding this rounds a float to an integer, and leaves it in the low bits as a float's exponent.
_TO_EXPONENT = 1.5 * 2**23 + 127
#: A fit of 2 ** f from -0.5 to 0.5, highest power first, good to 2e-7.
_EXP2 = (1.3264727e-3, 9.6715129e-3, 5.5507337e-2, 0.24022242, 0.69314698, 1.0)


class AttentionJob(Struct):
    #: Threads count off the heads, and their parts of the scratch memory.
    claimed_heads: int
    claimed_scratch: int
    batches: int
    heads: int
    query_count: int
    key_count: int
    key_features: int
    value_features: int
    scale: Float32
    #: Where `kept` is 0, a score becomes these bits. Elsewhere `kept` is -1.
    fill: Int32
    has_kept: int
    bias_count: int
    scratch_floats: int
    strides: Longs
    queries: Floats
    keys: Floats
    values: Floats
    kept: Floats
    first_bias: Floats
    second_bias: Floats
    #: [batch][query][head][feature]
    out: Floats
    scratch: Bytes


def _rows_times_panel(height: int) -> Callable[..., None]:
    @inlined
    def multiply(
        matrix: Floats, strides: tuple[int, int], rows: int, steps: int, panel: Floats, out: Floats
    ) -> None:
        sums = registers(broadcast(np.float32(0), TILE), height)
        for step in range(steps):
            lanes, column = load(panel + step * TILE, TILE), matrix + step * strides[1]
            for row in range(height):
                factor = column[min(row, rows - 1) * strides[0]]
                sums[row] = multiply_add(lanes, factor, sums[row])
        for row in range(height):
            store(out + row * TILE, sums[row])

    return multiply


_multiply_tall, _multiply_short = _rows_times_panel(_TALL), _rows_times_panel(_SHORT)


@inlined
def _multiply(
    matrix: Floats, strides: tuple[int, int], rows: int, steps: int, panel: Floats, out: Floats
) -> None:
    """out[row][lane] = sum of matrix[row][step] * panel[step][lane]"""
    row = 0
    while row < rows:
        left, part = rows - row, matrix + row * strides[0]
        if left >= _TALL and left != 2 * _SHORT:
            _multiply_tall(part, strides, _TALL, steps, panel, out + row * TILE)
            row += _TALL
        else:
            _multiply_short(part, strides, left, steps, panel, out + row * TILE)
            row += _SHORT


def _into_panel(adds: bool) -> Callable[..., None]:
    @inlined
    def put(target: Floats, values: Floats) -> None:
        store(target, load(target, LANES) + values if adds else values)

    @inlined
    def transposed(source: Floats, pitch: int, rows: int, columns: int, panel: Floats) -> None:
        """panel[column][lane] gets source[lane][column]. Lanes past the last row repeat it."""
        if pitch == 0:
            for column in range(columns):
                for top in range(0, TILE, LANES):
                    put(panel + (column * TILE + top), broadcast(source[column], LANES))
            return
        square = registers(zeros(), LANES)
        whole = columns & -LANES
        for top in range(0, TILE, LANES):
            for at in range(0, whole, LANES):
                for row in range(LANES):
                    part = load(source + (min(top + row, rows - 1) * pitch + at), LANES)
                    square[row] = reinterpret(part, np.int32)
                transpose(square)
                for column in range(LANES):
                    part = reinterpret(square[column], np.float32)
                    put(panel + ((at + column) * TILE + top), part)
        for column in range(whole, columns):
            for lane in range(TILE):
                value, at = source[min(lane, rows - 1) * pitch + column], column * TILE + lane
                panel[at] = panel[at] + value if adds else value

    return transposed


_to_panel, _add_to_panel = _into_panel(adds=False), _into_panel(adds=True)


@inlined
def _from_panel(panel: Floats, rows: int, columns: int, target: Floats, pitch: int) -> None:
    square = registers(zeros(), LANES)
    whole = columns & -LANES
    for top in range(0, rows, LANES):
        for at in range(0, whole, LANES):
            for column in range(LANES):
                part = load(panel + ((at + column) * TILE + top), LANES)
                square[column] = reinterpret(part, np.int32)
            transpose(square)
            for row in range(LANES):
                if top + row < rows:
                    store(target + ((top + row) * pitch + at), square[row])
    for column in range(whole, columns):
        for lane in range(rows):
            target[lane * pitch + column] = panel[column * TILE + lane]


@inlined
def _exp(x: Floats) -> Floats:
    """Of numbers up to 0. It is 0 below about -88, and NaN for NaN."""
    power = maximum(broadcast(np.float32(-127), TILE), x * _LOG2_E)
    rounded = power + _TO_EXPONENT
    fraction = power - (rounded - _TO_EXPONENT)
    series = multiply_add(fraction, _EXP2[0], _EXP2[1])
    for coefficient in _EXP2[2:]:
        series = multiply_add(series, fraction, coefficient)
    return series * reinterpret(reinterpret(rounded, np.int32) * 2**23, np.float32)


@inlined
def _exponentiate(scores: Floats, count: int) -> Floats:
    """Softmax but for its division. Returns each lane's sum."""
    even = odd = load(scores + (count - 1) * TILE, TILE)
    for key in range(0, count - 1, 2):
        even = maximum(even, load(scores + key * TILE, TILE))
        odd = maximum(odd, load(scores + (key + 1) * TILE, TILE))
    highest, sums = maximum(even, odd), broadcast(np.float32(0), TILE)
    for key in range(count):
        weights = _exp(load(scores + key * TILE, TILE) - highest)
        store(scores + key * TILE, weights)
        sums = sums + weights
    return sums


@inlined
def _start(data: Floats, strides: Longs, batch: int, head: int, row: int) -> Floats:
    return data + (batch * strides[0] + head * strides[1] + row * strides[2])


@inlined
def _attend_tile(jobs: AttentionJob, batch: int, head: int, first: int, scores: Floats) -> bool:
    """Whether the output is finite."""
    job = jobs[0]
    keys, features = job.key_count, job.value_features
    rows = min(TILE, job.query_count - first)
    panel = scores + (keys + SPARE_ROWS) * TILE

    strides = job.strides + 4 * QUERIES
    queries = _start(job.queries, strides, batch, head, first)
    _to_panel(queries, strides[2], rows, job.key_features, panel)
    for at in range(0, job.key_features * TILE, TILE):
        store(panel + at, load(panel + at, TILE) * job.scale)
    strides = job.strides + 4 * KEYS
    matrix = _start(job.keys, strides, batch, head, 0)
    _multiply(matrix, (strides[3], strides[2]), keys, job.key_features, panel, scores)

    if job.has_kept:
        strides, fill = job.strides + 4 * KEPT, job.fill
        _to_panel(_start(job.kept, strides, batch, head, first), strides[2], rows, keys, panel)
        for at in range(0, keys * TILE, TILE):
            bits = reinterpret(load(scores + at, TILE), np.int32)
            kept = reinterpret(load(panel + at, TILE), np.int32)
            store(scores + at, ((bits ^ fill) & kept) ^ fill)
    for index in range(job.bias_count):
        strides = job.strides + 4 * (FIRST_BIAS + index)
        bias = _start(job.second_bias if index else job.first_bias, strides, batch, head, first)
        _add_to_panel(bias, strides[2], rows, keys, scores)
    reciprocals = 1.0 / _exponentiate(scores, keys)

    strides = job.strides + 4 * VALUES
    matrix = _start(job.values, strides, batch, head, 0)
    _multiply(matrix, (strides[3], strides[2]), features, keys, scores, panel)
    # v * 0 is NaN just where v is not finite.
    poison = broadcast(np.float32(0), TILE)
    for at in range(0, features * TILE, TILE):
        mixed = load(panel + at, TILE) * reciprocals
        store(panel + at, mixed)
        poison = poison + mixed * 0.0
    pitch = job.heads * features
    out = job.out + ((batch * job.query_count + first) * pitch + head * features)
    _from_panel(panel, rows, features, out, pitch)
    return not any_nan(poison)


@Stage
def attend(jobs: AttentionJob) -> int:
    job, counters = jobs[0], retyped(jobs, np.int64)
    own_start = claim(counters + 1, 1) * job.scratch_floats
    scratch = retyped(line_up(job.scratch), np.float32) + own_start
    finite = True
    index = claim(counters, 1)
    while index < job.batches * job.heads:
        batch, head = index // job.heads, index % job.heads
        for first in range(0, job.query_count, TILE):
            finite &= _attend_tile(jobs, batch, head, first, scratch)
        index = claim(counters, 1)
    return OK if finite else OUTPUT_NOT_FINITE


@Kernel
def describe_attention(
    jobs: AttentionJob,
    scale: float,
    queries: Floats,
    keys: Floats,
    values: Floats,
    kept: Floats,
    first_bias: Floats,
    second_bias: Floats,
    out: Floats,
    scratch: Bytes,
) -> None:
    job = jobs[0]
    job.scale, job.queries, job.keys, job.values = scale, queries, keys, values
    job.kept, job.first_bias, job.second_bias = kept, first_bias, second_bias
    job.out, job.scratch = out, scratch
