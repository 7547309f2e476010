"""One call into compiled code: prepare a tile, then multiply and finish it strip by strip."""

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.memory import (
    CACHE_LINE,
    Bytes,
    Longs,
    claim,
    invoke,
    line_up,
    local,
    retyped,
)
from sparse8.kernels.records import (
    BAD_SCALE,
    CHANNEL_UNIT,
    FP32,
    INT32,
    MAX_TILE,
    OK,
    STRIP,
    SUMS_PITCH,
    LayerRecord,
    RowQuantization,
)
from sparse8.kernels.stages.panels import row_pitch
from sparse8.spec.values import LARGEST_FLOAT, SMALLEST_NORMAL

#: For each row of a tile.
_SUMS_BYTES = 4 * SUMS_PITCH

#: Scratch memory up to this size is on the stack, which spares short calls an allocation.
STACK_BYTES = 32 * 1024


def scratch_bytes(in_features: int, tile: int) -> int:
    return CACHE_LINE + tile * (_SUMS_BYTES + row_pitch(in_features))


@inlined
def _is_normal(scale: float) -> bool:
    return SMALLEST_NORMAL <= scale <= LARGEST_FLOAT


@Kernel
def drive(
    layers: LayerRecord,
    x: Bytes,
    flip: int,
    quantization: RowQuantization,
    per_row: int,
    datatype: int,
    out: Bytes,
    scratch: Bytes,
    on_stack: bool,
    all_rows: int,
    claimed: Longs,
    portion: int,
) -> int:
    """Compute the output. `per_row` is 0 if all rows share one quantization.

    With a `portion`, threads share the call. Each claims that many strips at a time, counted
    through all the tiles, so that a faster core does more of them.
    """
    layer = layers[0]
    if datatype != INT32:
        # Rounding keeps order, so the extreme channels stand for all.
        for at in range(all_rows if per_row else 1):
            for weight_scale in (layer.least_scale, layer.greatest_scale):
                scale = quantization[at].input_scale * weight_scale
                multiplier = scale if datatype == FP32 else scale / quantization[at].output_scale
                if not (_is_normal(scale) and _is_normal(multiplier)):
                    return BAD_SCALE

    features, pitch = layer.in_features, row_pitch(layer.in_features)
    row_bytes = layer.out_features * (4 if datatype >= FP32 else 1)
    scratch = local(np.uint8, STACK_BYTES) if on_stack else line_up(scratch)
    sums = retyped(scratch, np.int32)
    status, row, strip = OK, 0, 0
    # This thread's claim, in strips. A thread that works alone never reaches the end of its own.
    claim_start = 0
    claim_end = 0 if portion else -1
    while row < all_rows:
        plan = layer.passes + layer.schedule[min(all_rows - row, MAX_TILE + 1)]
        tile = plan[0].rows
        rows = min(tile, all_rows - row)
        panel, prepared = scratch + tile * _SUMS_BYTES, False
        given, target = quantization + row * per_row, out + row * row_bytes
        for first in range(0, layer.out_features, STRIP):
            if strip == claim_end:
                claim_start = claim(claimed, portion)
                claim_end = claim_start + portion
            strip += 1
            if strip <= claim_start:
                continue
            if not prepared:
                invoke(plan[0].prepare, x + row * features, features, rows, tile, flip, panel)
                prepared = True
            channels = min(STRIP, (layer.out_features - first + CHANNEL_UNIT - 1) & -CHANNEL_UNIT)
            invoke(plan[0].multiply, plan[0].layout, panel, pitch, rows, first, channels, sums)
            status |= invoke(
                plan[0].finish, layers, sums, tile, rows, first, given, per_row, datatype, target
            )
        row += rows
    return status
