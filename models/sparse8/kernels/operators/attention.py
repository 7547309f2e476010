"""softmax(scale * queries @ keys + mask) @ values, one tile of queries at a time.

Each query has a lane. So softmax runs down the lanes, and both products are one loop, which
reads keys and values where they lie:

    scores  [key][lane]       = keys   [key][feature] @ queries [feature][lane]
    mixed   [feature][lane]   = values [feature][key] @ scores  [key][lane]
"""

import numpy as np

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
    reinterpret,
    store,
)
from sparse8.kernels.constants import OK, OUTPUT_NOT_FINITE
from sparse8.kernels.operators.float_panels import (
    SPARE_ROWS,
    TILE,
    add_to_panel,
    exp,
    from_panel,
    multiply_panel,
    to_panel,
)

#: The rows of the table of strides. Each has four: batch, head, and the matrix's two axes.
QUERIES, KEYS, VALUES, KEPT, FIRST_BIAS = range(5)
MAX_BIASES = 2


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
    #: [batch][query][head][feature], with `out_pitch` elements for each query.
    out: Floats
    out_pitch: int
    scratch: Bytes


def scratch_floats(keys: int, features: int) -> int:
    """For each thread."""
    return (keys + max(keys, features) + 2 * SPARE_ROWS) * TILE


@inlined
def highest_scores(scores: Floats, count: int) -> Floats:
    even = odd = load(scores + (count - 1) * TILE, TILE)
    for key in range(0, count - 1, 2):
        even = maximum(even, load(scores + key * TILE, TILE))
        odd = maximum(odd, load(scores + (key + 1) * TILE, TILE))
    return maximum(even, odd)


@inlined
def _exponentiate(scores: Floats, count: int) -> Floats:
    """Softmax but for its division. Returns each lane's sum."""
    highest, sums = highest_scores(scores, count), broadcast(np.float32(0), TILE)
    for key in range(count):
        weights = exp(load(scores + key * TILE, TILE) - highest)
        store(scores + key * TILE, weights)
        sums = sums + weights
    return sums


@inlined
def matrix_at(data: Floats, strides: Longs, batch: int, head: int, row: int) -> Floats:
    return data + (batch * strides[0] + head * strides[1] + row * strides[2])


@inlined
def _attend_tile(jobs: AttentionJob, batch: int, head: int, first: int, scores: Floats) -> bool:
    """Whether the output is finite."""
    job = jobs[0]
    keys, features = job.key_count, job.value_features
    rows = min(TILE, job.query_count - first)
    panel = scores + (keys + SPARE_ROWS) * TILE

    strides = job.strides + 4 * QUERIES
    queries = matrix_at(job.queries, strides, batch, head, first)
    to_panel(queries, strides[2], rows, job.key_features, panel)
    for at in range(0, job.key_features * TILE, TILE):
        store(panel + at, load(panel + at, TILE) * job.scale)
    strides = job.strides + 4 * KEYS
    matrix = matrix_at(job.keys, strides, batch, head, 0)
    multiply_panel(matrix, (strides[3], strides[2]), keys, job.key_features, panel, scores)

    if job.has_kept:
        strides, fill = job.strides + 4 * KEPT, job.fill
        to_panel(matrix_at(job.kept, strides, batch, head, first), strides[2], rows, keys, panel)
        for at in range(0, keys * TILE, TILE):
            bits = reinterpret(load(scores + at, TILE), np.int32)
            kept = reinterpret(load(panel + at, TILE), np.int32)
            store(scores + at, ((bits ^ fill) & kept) ^ fill)
    for index in range(job.bias_count):
        strides = job.strides + 4 * (FIRST_BIAS + index)
        bias = matrix_at(job.second_bias if index else job.first_bias, strides, batch, head, first)
        add_to_panel(bias, strides[2], rows, keys, scores)
    reciprocals = 1.0 / _exponentiate(scores, keys)

    strides = job.strides + 4 * VALUES
    matrix = matrix_at(job.values, strides, batch, head, 0)
    multiply_panel(matrix, (strides[3], strides[2]), features, keys, scores, panel)
    # v * 0 is NaN just where v is not finite.
    poison = broadcast(np.float32(0), TILE)
    for at in range(0, features * TILE, TILE):
        mixed = load(panel + at, TILE) * reciprocals
        store(panel + at, mixed)
        poison = poison + mixed * 0.0
    pitch = job.out_pitch
    out = job.out + ((batch * job.query_count + first) * pitch + head * features)
    from_panel(panel, rows, features, out, pitch)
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
