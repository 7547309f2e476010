"""Layer or RMS normalization over the last axis, with the residual sum that comes before it."""

import numpy as np

from sparse8.kernels.compiler.inexact_math import multiply_add, total
from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import Float32, Floats, Longs, Struct, claim, retyped
from sparse8.kernels.compiler.vector import broadcast, load, store
from sparse8.kernels.constants import WIDE
from sparse8.kernels.threads import THREAD_POOL
from sparse8.spec.values import Array

_SET_BY_EACH_CALL = "claimed", "rows", "x", "residual", "sums", "out"
_ROWS_A_CLAIM = 8
_SECONDS_A_VALUE = 0.25e-9


class NormJob(Struct):
    #: First, so that the record's address is the counter's.
    claimed: int
    rows: int
    width: int
    epsilon: Float32
    #: If not, the mean is taken to be 0.
    subtracts_mean: int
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
def _moments(x: Floats, width: int, subtracts_mean: int) -> tuple[Float32, Float32]:
    """The mean and the variance. Two passes keep a large mean from swamping the variance."""
    whole = width & -WIDE
    sums = squares = broadcast(np.float32(0), WIDE)
    mean = np.float32(0)
    if subtracts_mean:
        for at in range(0, whole, WIDE):
            sums = sums + load(x + at, WIDE)
        mean = total(sums)
        for at in range(whole, width):
            mean += x[at]
        mean /= np.float32(width)

    for at in range(0, whole, WIDE):
        centred = load(x + at, WIDE) - mean
        squares = multiply_add(centred, centred, squares)
    variance = total(squares)
    for at in range(whole, width):
        variance += (x[at] - mean) * (x[at] - mean)
    return mean, variance / np.float32(width)


@Stage
def normalize_rows(jobs: NormJob) -> int:
    """(x - mean) / sqrt(variance + epsilon) * gains + shifts"""
    job = jobs[0]
    width, gains, shifts = job.width, job.gains, job.shifts
    whole = width & -WIDE
    counter: Longs = retyped(jobs, np.int64)
    first = claim(counter, _ROWS_A_CLAIM)
    while first < job.rows:
        for row in range(first, min(first + _ROWS_A_CLAIM, job.rows)):
            x, out = job.x + row * width, job.out + row * width
            if job.has_residual:
                _add(x, job.residual + row * width, width, job.sums + row * width)
                x = job.sums + row * width
            mean, variance = _moments(x, width, job.subtracts_mean)
            factor = np.float32(1) / np.sqrt(variance + job.epsilon)
            for at in range(0, whole, WIDE):
                unit = (load(x + at, WIDE) - mean) * factor
                store(out + at, multiply_add(unit, load(gains + at, WIDE), load(shifts + at, WIDE)))
            for at in range(whole, width):
                out[at] = (x[at] - mean) * factor * gains[at] + shifts[at]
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
