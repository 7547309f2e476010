"""Layer or RMS normalization over the last axis, with the residual sum that comes before it."""

import numpy as np

from sparse8.kernels.compiler.fma_and_reductions import multiply_add, total
from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import Float32, Floats, Struct, claim, local, retyped
from sparse8.kernels.compiler.vector import broadcast, load, maximum, store
from sparse8.kernels.constants import WIDE
from sparse8.kernels.threads import THREAD_POOL
from sparse8.spec.values import Array

_SET_BY_EACH_CALL = "claimed", "rows", "x", "residual", "sums", "out"
_ROWS_A_CLAIM = 4
_SECONDS_A_VALUE = 0.25e-9


class NormJob(Struct):
    #: First, so that the record's address is the counter's.
    claimed: int
    rows: int
    width: int
    epsilon: Float32
    #: If not, the mean is taken to be 0.
    subtracts_mean: int
    #: 0 for a ReLU after it, or else -inf.
    least: Float32
    gains: Floats
    shifts: Floats
    x: Floats
    has_residual: int
    residual: Floats
    #: Where x + residual goes. It may be `out`.
    sums: Floats
    out: Floats


@inlined
def _add(x: Floats, residual: Floats, width: int, sums: Floats) -> None:
    whole = width & -WIDE
    for at in range(0, whole, WIDE):
        store(sums + at, load(x + at, WIDE) + load(residual + at, WIDE))
    for at in range(whole, width):
        sums[at] = x[at] + residual[at]


@inlined
def _mean(x: Floats, width: int) -> Float32:
    whole, sums = width & -WIDE, broadcast(np.float32(0), WIDE)
    for at in range(0, whole, WIDE):
        sums = sums + load(x + at, WIDE)
    result = total(sums)
    for at in range(whole, width):
        result += x[at]
    return result / np.float32(width)


@inlined
def _variance(x: Floats, width: int, mean: Float32) -> Float32:
    """A pass of its own keeps a large mean from swamping it."""
    whole, squares = width & -WIDE, broadcast(np.float32(0), WIDE)
    for at in range(0, whole, WIDE):
        centred = load(x + at, WIDE) - mean
        squares = multiply_add(centred, centred, squares)
    result = total(squares)
    for at in range(whole, width):
        result += (x[at] - mean) * (x[at] - mean)
    return result / np.float32(width)


@inlined
def _normalize(jobs: NormJob, x: Floats, mean: Float32, factor: Float32, out: Floats) -> None:
    width, gains, shifts, least = jobs[0].width, jobs[0].gains, jobs[0].shifts, jobs[0].least
    whole, floor = width & -WIDE, broadcast(least, WIDE)
    for at in range(0, whole, WIDE):
        unit = (load(x + at, WIDE) - mean) * factor
        y = multiply_add(unit, load(gains + at, WIDE), load(shifts + at, WIDE))
        store(out + at, maximum(floor, y))
    for at in range(whole, width):
        value = (x[at] - mean) * factor * gains[at] + shifts[at]
        out[at] = least if value < least else value


@Stage
def normalize_rows(jobs: NormJob) -> int:
    """max((x - mean) / sqrt(variance + epsilon) * gains + shifts, least)"""
    job, counter = jobs[0], retyped(jobs, np.int64)
    means, factors = local(np.float32, _ROWS_A_CLAIM), local(np.float32, _ROWS_A_CLAIM)
    width, first = job.width, claim(counter, _ROWS_A_CLAIM)
    while first < job.rows:
        rows, start = min(_ROWS_A_CLAIM, job.rows - first), first * width
        x = job.x + start
        if job.has_residual:
            _add(x, job.residual + start, rows * width, job.sums + start)
            x = job.sums + start
        # Each pass takes all the rows, so that none waits for its own divisions.
        for row in range(rows):
            means[row] = _mean(x + row * width, width) if job.subtracts_mean else 0
        for row in range(rows):
            variance = _variance(x + row * width, width, means[row])
            factors[row] = np.float32(1) / np.sqrt(variance + job.epsilon)
        for row in range(rows):
            _normalize(
                jobs, x + row * width, means[row], factors[row], job.out + start + row * width
            )
        first = claim(counter, _ROWS_A_CLAIM)
    return 0


@Kernel
def _describe_norm(
    jobs: NormJob, rows: int, x: Floats, residual: Floats, sums: Floats, out: Floats
) -> None:
    job = jobs[0]
    job.rows, job.x, job.residual, job.sums, job.out = rows, x, residual, sums, out


class LayerNormKernel:
    def __init__(
        self,
        gains: Array,
        shifts: Array,
        epsilon: float,
        has_residual: bool,
        subtracts_mean: bool = True,
    ) -> None:
        self._kept_alive = gains, shifts
        self.width = len(gains)
        self._template = NormJob.new(
            width=self.width,
            epsilon=epsilon,
            subtracts_mean=subtracts_mean,
            least=-np.inf,
            gains=gains,
            shifts=shifts,
            has_residual=has_residual,
            **dict.fromkeys(_SET_BY_EACH_CALL, 0),
        ).view(np.int64)
        self._describe = _describe_norm.call
        normalize_rows.load()

    def apply(self, x: Array, residual: Array, sums: Array, out: Array) -> None:
        """All are contiguous float32 of one size. With no residual, two of them are not used."""
        job = self._template.copy()
        self._describe(job, x.size // self.width, x, residual, sums, out)
        THREAD_POOL.run_parallel(
            normalize_rows, job, THREAD_POOL.threads_for(x.size * _SECONDS_A_VALUE)
        )
