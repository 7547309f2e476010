"""Dynamic quantization: the scale and zero point come from the input, by row or by tensor."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from sparse8.kernels.compiler.atomics import raise_to
from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import (
    Bytes,
    Floats,
    Longs,
    Struct,
    claim,
    local,
    local_record,
    retyped,
)
from sparse8.kernels.compiler.vector import (
    broadcast,
    greatest,
    load,
    load_first,
    maximum,
    reinterpret,
    store,
    store_first,
)
from sparse8.kernels.constants import INPUT_NOT_FINITE, OK, WIDE
from sparse8.kernels.fork_join import run_parallel
from sparse8.kernels.stages.qparams import choose_as_onnx, compute_qparams
from sparse8.kernels.stages.rounding import near_steps_to_bytes
from sparse8.kernels.structs import RowQuantization
from sparse8.spec.parameters import ONNX_RULE

SECONDS_A_VALUE = 0.1e-9
#: The values that a thread claims at a time.
_PORTION = 8192
_SIGN, _INFINITY = 0x8000_0000, 0x7F80_0000


class QuantizeJob(Struct):
    #: What the threads share: the values or rows claimed, and the range as `_extremes` gives it.
    claimed: int
    below: int
    above: int
    x: Floats
    rows: int
    features: int
    options: int
    template: RowQuantization
    chosen: RowQuantization
    out: Bytes


_new_job = local_record(QuantizeJob)


@inlined
def _extremes(x: Floats, count: int) -> tuple[int, int]:
    """The bits of the greatest size below zero, and above it. NaN is greater than infinity.

    Read as unsigned, the greatest bits are the lowest value's. Read as signed, the highest's.
    """
    low, high = broadcast(np.uint32(_SIGN), WIDE), broadcast(np.int32(0), WIDE)
    whole = count & -WIDE
    for at in range(0, whole, WIDE):
        values = load(x + at, WIDE)
        low = maximum(low, reinterpret(values, np.uint32))
        high = maximum(high, reinterpret(values, np.int32))
    if whole < count:
        values = load_first(x + whole, WIDE, count - whole)
        low = maximum(low, reinterpret(values, np.uint32))
        high = maximum(high, reinterpret(values, np.int32))
    return int(np.int64(greatest(low)) - _SIGN), int(np.int64(greatest(high)))


@inlined
def _choose(jobs: QuantizeJob, below: int, above: int, chosen: RowQuantization) -> int:
    if max(below, above) >= _INFINITY:
        return INPUT_NOT_FINITE
    bits = local(np.int32, 2)
    bits[0], bits[1] = below, above
    low, high = -retyped(bits, np.float32)[0], retyped(bits, np.float32)[1]
    if jobs[0].options == ONNX_RULE:
        scale, zero_point = choose_as_onnx(low, high)
    else:
        scale, zero_point = compute_qparams(low, high, 0, 255, jobs[0].options)
    record, given = chosen[0], jobs[0].template[0]
    record.input_scale, record.input_zero_point = scale, zero_point
    record.output_scale, record.output_zero_point = given.output_scale, given.output_zero_point
    record.activation = given.activation
    return OK


@inlined
def _quantize(jobs: QuantizeJob, start: int, count: int, chosen: RowQuantization) -> None:
    x, out = jobs[0].x + start, jobs[0].out + start
    scale, zero_point = chosen[0].input_scale, chosen[0].input_zero_point
    divides, reciprocal = jobs[0].options == ONNX_RULE, np.float32(1) / scale
    whole = count & -WIDE
    for at in range(0, whole, WIDE):
        steps = load(x + at, WIDE) / scale if divides else load(x + at, WIDE) * reciprocal
        store(out + at, near_steps_to_bytes(steps, zero_point))
    if whole < count:
        values = load_first(x + whole, WIDE, count - whole)
        steps = values / scale if divides else values * reciprocal
        store_first(out + whole, near_steps_to_bytes(steps, zero_point), count - whole)


@Stage
def each_row(jobs: QuantizeJob) -> int:
    job, counter = jobs[0], retyped(jobs, np.int64)
    features, chosen = job.features, job.chosen
    portion = 4 + _PORTION // features
    first = claim(counter, portion)
    while first < job.rows:
        last = min(first + portion, job.rows)
        # A row is quantized a turn late, while the next one's qparams wait for a division.
        for row in range(first, last + 1):
            if row < last:
                below, above = _extremes(job.x + row * features, features)
                if _choose(jobs, below, above, chosen + row) != OK:
                    return INPUT_NOT_FINITE
            if row > first:
                _quantize(jobs, (row - 1) * features, features, chosen + (row - 1))
        first = claim(counter, portion)
    return OK


@Stage
def _find_range(jobs: QuantizeJob) -> int:
    counters, count = retyped(jobs, np.int64), jobs[0].rows * jobs[0].features
    start = claim(counters, _PORTION)
    while start < count:
        below, above = _extremes(jobs[0].x + start, min(_PORTION, count - start))
        raise_to(counters + 1, below)
        raise_to(counters + 2, above)
        start = claim(counters, _PORTION)
    return OK


@Stage
def _with_shared_qparams(jobs: QuantizeJob) -> int:
    counter, count = retyped(jobs, np.int64), jobs[0].rows * jobs[0].features
    start = claim(counter, _PORTION)
    while start < count:
        _quantize(jobs, start, min(_PORTION, count - start), jobs[0].chosen)
        start = claim(counter, _PORTION)
    return OK


@Kernel
def _quantize_dynamically(
    stages: Longs,
    x: Floats,
    rows: int,
    features: int,
    by_row: bool,
    options: int,
    template: RowQuantization,
    chosen: RowQuantization,
    out: Bytes,
    mailbox: Longs,
    threads: int,
) -> int:
    jobs = _new_job()
    job, record = jobs[0], retyped(jobs, np.uint8)
    job.claimed, job.below, job.above = 0, 0, 0
    job.x, job.rows, job.features, job.options = x, rows, features, options
    job.template, job.chosen, job.out = template, chosen, out
    if by_row:
        return run_parallel(mailbox, stages[0], record, threads)
    run_parallel(mailbox, stages[1], record, threads)
    if _choose(jobs, job.below, job.above, chosen) != OK:
        return INPUT_NOT_FINITE
    job.claimed = 0
    return run_parallel(mailbox, stages[2], record, threads)


@cache
def quantizer() -> Callable[..., int]:
    """Fills `chosen`, with one record or one a row, and `out`. Returns a status."""
    stages = each_row, _find_range, _with_shared_qparams
    addresses = np.array([stage.address for stage in stages], np.int64)
    return partial(_quantize_dynamically.call, addresses)
