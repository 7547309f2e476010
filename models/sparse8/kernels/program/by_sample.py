"""The instructions that see all of a sample's tokens: attention and pooling."""

import numpy as np

from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import (
    CACHE_LINE,
    Floats,
    invoke,
    local,
    local_record,
    retyped,
)
from sparse8.kernels.compiler.vector import any_nan, broadcast, load_first, maximum, store_first
from sparse8.kernels.constants import INPUT_NOT_FINITE, OK, WIDE
from sparse8.kernels.operators import attention as float_attention
from sparse8.kernels.operators import int8_attention
from sparse8.kernels.operators.attention import FIRST_BIAS, KEYS, QUERIES, VALUES, AttentionJob
from sparse8.kernels.operators.int8_attention import FEATURE_UNIT, MAX_FEATURES, MAX_KEYS
from sparse8.kernels.program.instructions import Operation, Task, floats_of, width_of

POOLINGS = "sum", "max", "first", "last"
_SUM, _MAX, _FIRST, _LAST = range(len(POOLINGS))
#: With fewer tokens, quantizing a head costs more than 8 bits save.
FEWEST_INT8_TOKENS = 32
#: From this many queries, it pays to copy a head's float keys and values together.
_MANY_QUERIES = 64
_SECONDS_A_PRODUCT = 15e-12
_STRIDES = 4 * (FIRST_BIAS + 1)
_new_job = local_record(AttentionJob)


def attention(heads: int, widths: tuple[int, int], scale: float, in_int8: bool) -> Operation:
    """Queries, keys, values and perhaps a bias -> the heads' outputs, side by side.

    `widths` are those of a head's keys and values. The queries may be those of the first tokens
    alone, with a row for each sample. The bias is `[head][key - query + longest - 1]`.
    """
    features = max(widths)
    fits_int8 = in_int8 and features <= MAX_FEATURES and not any(x % FEATURE_UNIT for x in widths)
    helpers = float_attention.attend.address, int8_attention.attend_int8.address if fits_int8 else 0

    def scratch_bytes(tokens: int) -> int:
        in_floats = float_attention.scratch_floats(tokens, features) + 2 * tokens * features
        return 4 * max(in_floats, int8_attention.scratch_floats(tokens, features)) + CACHE_LINE

    return Operation(
        "attention",
        _attend,
        helpers,
        heads,
        scale,
        parts=heads,
        scratch_bytes=scratch_bytes,
        seconds_a_pair=heads * sum(widths) * _SECONDS_A_PRODUCT,
    )


@inlined
def _copy_head(source: Floats, pitch: int, rows: int, features: int, out: Floats) -> Floats:
    for row in range(rows):
        for at in range(0, features, FEATURE_UNIT):
            part = load_first(source + (row * pitch + at), FEATURE_UNIT, features - at)
            store_first(out + (row * features + at), part, features - at)
    return out


@Stage
def _attend(tasks: Task) -> int:
    task, instruction, jobs = tasks[0], tasks[0].instruction[0], _new_job()
    job, last, tokens = jobs[0], instruction.operand_count - 1, task.rows
    key_pitch, value_pitch = width_of(tasks, 0), width_of(tasks, 2)
    key_features, value_features = key_pitch // instruction.code, value_pitch // instruction.code
    first_key, first_value = task.part * key_features, task.part * value_features
    job.claimed_heads, job.claimed_scratch, job.batches, job.heads = 0, 0, 1, 1
    job.query_count = 1 if instruction.operands[0].per_sample else tokens
    job.key_count, job.key_features, job.value_features = tokens, key_features, value_features
    job.scale, job.has_kept, job.bias_count = instruction.number, 0, last - 3
    job.queries, job.keys = floats_of(tasks, 0) + first_key, floats_of(tasks, 1) + first_key
    job.values, job.out = floats_of(tasks, 2) + first_value, floats_of(tasks, last) + first_value
    job.first_bias = floats_of(tasks, 3) + (task.part * (2 * task.longest - 1) + task.longest - 1)
    job.out_pitch, job.scratch, job.scratch_floats = value_pitch, task.scratch, 0

    stage, query_pitch = instruction.helpers[0], key_pitch
    if instruction.helpers[1] and FEWEST_INT8_TOKENS <= job.query_count <= MAX_KEYS:
        stage = instruction.helpers[1]
    elif job.query_count >= _MANY_QUERIES:
        copies = retyped(task.scratch, np.float32)
        job.keys = _copy_head(job.keys, key_pitch, tokens, key_features, copies)
        copies = copies + tokens * key_features
        job.values = _copy_head(job.values, value_pitch, tokens, value_features, copies)
        job.scratch = task.scratch + 4 * tokens * (key_features + value_features)
        key_pitch, value_pitch = key_features, value_features

    strides = job.strides = local(np.int64, _STRIDES)
    for at in range(_STRIDES):
        strides[at] = 1
    strides[4 * QUERIES + 2], strides[4 * FIRST_BIAS + 2] = query_pitch, -1
    strides[4 * KEYS + 3], strides[4 * VALUES + 2] = key_pitch, value_pitch
    return int(invoke(stage, jobs))


def pooling(mode: str) -> Operation:
    """A row for each token -> a row for each sample"""
    return Operation("pooling", _pool, code=POOLINGS.index(mode), parts=1)


@Stage
def _pool(tasks: Task) -> int:
    mode, width, tokens = tasks[0].instruction[0].code, width_of(tasks, 0), tasks[0].rows
    x = floats_of(tasks, 0) + (tokens - 1 if mode == _LAST else 0) * width
    poison = broadcast(np.float32(0), WIDE)
    for at in range(0, width, WIDE):
        pooled = load_first(x + at, WIDE, width - at)
        poison = poison + pooled * 0.0
        for token in range(1, tokens if mode <= _MAX else 1):
            values = load_first(x + (token * width + at), WIDE, width - at)
            pooled = pooled + values if mode == _SUM else maximum(pooled, values)
            poison = poison + values * 0.0
        store_first(floats_of(tasks, 1) + at, pooled, width - at)
    return INPUT_NOT_FINITE if any_nan(poison) else OK
