"""The float32 product of a compressed sparse row (CSR) matrix and a dense one."""

import numpy as np

from sparse8.kernels.compiler.jit import Kernel
from sparse8.kernels.compiler.pointers import (
    CACHE_LINE,
    Bytes,
    Floats,
    Ints,
    Longs,
    line_up,
    retyped,
)
from sparse8.kernels.compiler.vector import broadcast, load, load_first, store, store_first
from sparse8.kernels.constants import LANES
from sparse8.spec.values import Array

_NARROW, _BROAD = LANES, 4 * LANES


def _product(tile: int) -> Kernel:
    def product(
        offsets: Longs,
        columns: Ints,
        values: Floats,
        rows: int,
        depth: int,
        dense: Floats,
        width: int,
        first: int,
        last: int,
        accumulate: bool,
        out: Floats,
        scratch: Bytes,
    ) -> None:
        panel = retyped(line_up(scratch), np.float32)
        for left in range(first, last, tile):
            for line in range(depth):
                store(
                    panel + line * tile,
                    load_first(dense + (line * width + left), tile, last - left),
                )
            for row in range(rows):
                # Two sums take turns, to hide the latency of the addition.
                total = other = broadcast(np.float32(0), tile)
                for at in range(offsets[row], offsets[row + 1]):
                    total, other = (
                        other,
                        total + load(panel + columns[at] * tile, tile) * values[at],
                    )
                total = total + other
                target = out + (row * width + left)
                if accumulate:
                    total = total + load_first(target, tile, last - left)
                store_first(target, total, last - left)

    return Kernel(product)


_single, _narrow, _broad = _product(1), _product(_NARROW), _product(_BROAD)


def multiply(
    matrix: tuple[Array, Array, Array], dense: Array, accumulate: bool, out: Array
) -> None:
    depth, width = dense.shape
    # Past one narrow tile, a broad one is faster even if it is partly empty.
    edge = width - width % _BROAD if width % _BROAD <= _NARROW else width
    scratch = np.empty(CACHE_LINE + 4 * depth * (_BROAD if edge else _NARROW), np.uint8)
    rest = _single if width - edge == 1 else _narrow
    for kernel, first, last in ((_broad, 0, edge), (rest, edge, width)):
        if first < last:
            kernel.call(
                *matrix, len(out), depth, dense, width, first, last, accumulate, out, scratch
            )
