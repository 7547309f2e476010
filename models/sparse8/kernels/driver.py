"""A layer's matrix product in one compiled call: the loops over tiles of rows and strips."""

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import (
    CACHE_LINE,
    Bytes,
    Longs,
    Struct,
    claim,
    invoke,
    line_up,
    local,
    local_record,
    retyped,
)
from sparse8.kernels.constants import (
    BAD_SCALE,
    CHANNEL_UNIT,
    FP32,
    INT32,
    MAX_TILE,
    OK,
    STRIP,
    SUMS_PITCH,
)
from sparse8.kernels.fork_join import run_parallel
from sparse8.kernels.stages.input_panels import row_pitch
from sparse8.kernels.structs import LayerRecord, RowQuantization
from sparse8.spec.values import LARGEST_FLOAT, SMALLEST_NORMAL

#: For each row of a tile.
_SUMS_BYTES = 4 * SUMS_PITCH
#: Scratch memory up to this size is on the stack, which spares short calls an allocation.
STACK_BYTES = 48 * 1024


class _MatmulJob(Struct):
    #: Two counters for the threads that share it: the strips, and the scratch areas, claimed.
    strips: int
    areas: int
    layers: LayerRecord
    x: Bytes
    rows: int
    flip: int
    quantization: RowQuantization
    per_row: int
    datatype: int
    out: Bytes
    scratch: Bytes
    area_bytes: int
    portion: int


_new_job = local_record(_MatmulJob)


def scratch_bytes(in_features: int, tile: int, panel_rows: int) -> int:
    """For each thread."""
    return CACHE_LINE + tile * _SUMS_BYTES + panel_rows * row_pitch(in_features)


@inlined
def _is_normal(scale: float) -> bool:
    return SMALLEST_NORMAL <= scale <= LARGEST_FLOAT


@inlined
def multiply_rows(
    layers: LayerRecord,
    x: Bytes,
    rows: int,
    flip: int,
    quantization: RowQuantization,
    per_row: int,
    datatype: int,
    out: Bytes,
    scratch: Bytes,
    area_bytes: int,
    mailbox: Longs,
    threads: int,
    portion: int,
) -> int:
    """Compute the output. `per_row` is 0 if all rows share one quantization.

    Each thread claims a `portion` of strips at a time, counted through all the tiles, so that a
    faster core does more of them. A thread that works alone has a portion of 0.
    """
    layer = layers[0]
    if datatype != INT32:
        # Rounding keeps order, so the extreme channels stand for all.
        for at in range(rows if per_row else 1):
            for weight_scale in (layer.least_scale, layer.greatest_scale):
                scale = quantization[at].input_scale * weight_scale
                multiplier = scale if datatype == FP32 else scale / quantization[at].output_scale
                if not (_is_normal(scale) and _is_normal(multiplier)):
                    return BAD_SCALE

    jobs = _new_job()
    job = jobs[0]
    job.strips, job.areas, job.portion = 0, 0, portion
    job.layers, job.x, job.rows, job.flip = layers, x, rows, flip
    job.quantization, job.per_row, job.datatype, job.out = quantization, per_row, datatype, out
    job.scratch, job.area_bytes = scratch, area_bytes
    return run_parallel(mailbox, layer.work, retyped(jobs, np.uint8), threads)


drive = Kernel(multiply_rows)


@Stage
def work(jobs: _MatmulJob) -> int:
    job, counters = jobs[0], retyped(jobs, np.int64)
    layers, all_rows, portion = job.layers, job.rows, job.portion
    per_row, datatype, layer = job.per_row, job.datatype, layers[0]
    features, pitch = layer.in_features, row_pitch(layer.in_features)
    row_bytes = layer.out_features * (4 if datatype >= FP32 else 1)
    scratch = local(np.uint8, STACK_BYTES)
    if job.area_bytes > STACK_BYTES:
        scratch = line_up(job.scratch + claim(counters + 1, 1) * job.area_bytes)
    sums = retyped(scratch, np.int32)

    status, row, strip = OK, 0, 0
    # This thread's claim, in strips. A thread that works alone never reaches the end of its own.
    claim_start = 0
    claim_end = 0 if portion else -1
    while row < all_rows:
        kernel = layer.kernels[layer.schedule[min(all_rows - row, MAX_TILE + 1)]]
        tile = kernel.rows
        rows = min(tile, all_rows - row)
        panel, prepared = scratch + tile * _SUMS_BYTES, False
        given, out = job.quantization + row * per_row, job.out + row * row_bytes
        for first in range(0, layer.out_features, STRIP):
            if strip == claim_end:
                claim_start = claim(counters, portion)
                claim_end = claim_start + portion
            strip += 1
            if strip <= claim_start:
                continue
            if not prepared:
                invoke(
                    kernel.prepare, job.x + row * features, features, rows, tile, job.flip, panel
                )
                prepared = True
            channels = min(STRIP, (layer.out_features - first + CHANNEL_UNIT - 1) & -CHANNEL_UNIT)
            invoke(kernel.multiply, kernel.layout, panel, pitch, rows, first, channels, sums)
            lacking = kernel.corrections + first
            status |= invoke(
                kernel.finish,
                layers,
                sums,
                lacking,
                tile,
                rows,
                first,
                given,
                per_row,
                datatype,
                out,
            )
        row += rows
    return status
