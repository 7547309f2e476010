"""For layers that are hardly sparse. A lane is a channel, and all lanes share their input.

It stores every group but those that are zero throughout a band.
"""

from collections.abc import Iterator

import numpy as np

from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.compiler.pointers import Ints, Longs, Shorts, Struct, aligned_zeros
from sparse8.kernels.compiler.vector import broadcast, load, registers, store
from sparse8.kernels.constants import LANES, MAX_TILE, SATURATES, STREAMS, SUMS_PITCH
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.simd_dispatch import dot, dot_acc16, zeros
from sparse8.kernels.layouts.base import KernelOption, Layout, with_reading
from sparse8.kernels.layouts.packing.channel_interleaving import merge_bands
from sparse8.kernels.layouts.packing.int16_accumulation import (
    match_acc16_steps,
    sign_trick_corrections,
)
from sparse8.kernels.layouts.packing.weight_groups import Groups
from sparse8.kernels.stages import input_panels, row_output
from sparse8.spec.values import Array

#: A step's group is stored in 16 bits.
MOST_FEATURES = 4 * 2**16
#: The registers of a band, and the rows that share them. Narrow bands match more acc16 steps.
_WIDTH, _DEEPEST = (1, 8) if SATURATES else (STREAMS, 4)
_HEIGHT = _WIDTH * LANES


class _DenseRecord(Struct):
    starts: Longs
    #: For each band, how many of its steps are acc16 steps. They come first.
    acc16: Longs
    groups: Shorts
    weights: Ints


class Dense(Layout):
    def __init__(self, groups: Groups) -> None:
        bands = merge_bands(groups, _HEIGHT)
        firsts, lengths = bands.starts[:-1], np.diff(bands.starts)
        step_order = match_acc16_steps(bands.weights.view(np.int8), 2, firsts, lengths)
        pieces = np.arange(0, groups.channels, _HEIGHT), firsts, lengths
        self._corrections = sign_trick_corrections(
            bands.weights, step_order, pieces, groups.channels
        )
        self._acc16 = step_order.acc16
        weights = aligned_zeros(bands.weights.shape, np.int32)
        np.take(bands.weights, step_order.order, axis=0, out=weights, mode="clip")
        places = bands.windows[step_order.order].astype(np.uint16)
        self._bands = bands._replace(windows=places, weights=weights)
        self.record = _DenseRecord.new(
            starts=bands.starts, acc16=self._acc16, groups=places, weights=weights
        )

    def kernel_options(self) -> Iterator[KernelOption]:
        weights = self._bands.weights
        acc16 = int(self._acc16.sum())
        for tile in (1, 2, 4, 8, 16, MAX_TILE):
            depth = min(tile, _DEEPEST)
            # The share of readying the weights that the dot products don't hide.
            exposed = (depth == 1) / 2 if ISA.bound_by_loads else 1 / min(depth, 3)
            acc32_dot = ISA.dot_cycles + exposed * ISA.weight_cycles
            dots = (len(weights) - acc16) * acc32_dot + acc16 * ISA.small_dot_cycles
            # Wider tiles read the weights less often.
            cycles = with_reading(_WIDTH * tile * dots * (1 + 0.2 / tile), weights.nbytes)
            multiply = MULTIPLIES[depth]
            yield KernelOption(
                tile, input_panels.plain, multiply, row_output.finish, cycles, self._corrections
            )

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        return self._bands.unpack(first, last)

    @property
    def nbytes(self) -> int:
        corrections = 0 if self._corrections is None else self._corrections.nbytes
        return self._bands.nbytes + self._acc16.nbytes + corrections


def _dense(depth: int) -> Stage:
    count = depth * _WIDTH

    def dense(
        record: _DenseRecord,
        panel: Ints,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, groups = layout.weights, layout.groups
        starts, acc16 = layout.starts + first // _HEIGHT, layout.acc16 + first // _HEIGHT
        bands, slabs = channels // _HEIGHT, (rows + depth - 1) // depth
        for turn in range(bands * slabs):
            # Acc16 steps read the rows out of order, so those stay in cache. Else the band does.
            band = turn % bands if SATURATES else turn // slabs
            top = depth * (turn // bands if SATURATES else turn % slabs)
            slab = panel + top * (pitch >> 2)
            totals = registers(zeros(), count)
            acc32 = starts[band] + acc16[band]
            if SATURATES:
                for step in range(starts[band], acc32, 2):
                    for_x = load(weights + step * LANES, LANES)
                    for_y = load(weights + (step + 1) * LANES, LANES)
                    for row in range(depth):
                        line = slab + row * (pitch >> 2)
                        x = broadcast(line[groups[step]], LANES)
                        y = broadcast(line[groups[step + 1]], LANES)
                        totals[row] = dot_acc16(totals[row], x, for_x, y, for_y)
            for step in range(acc32, starts[band + 1]):
                for row in range(depth):
                    x = broadcast((slab + row * (pitch >> 2))[groups[step]], LANES)
                    for part in range(_WIDTH):
                        weight = load(weights + (step * _WIDTH + part) * LANES, LANES)
                        at = row * _WIDTH + part
                        totals[at] = dot(totals[at], x, weight)
            for row in range(depth):
                target = sums + ((top + row) * SUMS_PITCH + band * _HEIGHT)
                for part in range(_WIDTH):
                    store(target + part * LANES, totals[row * _WIDTH + part])
        return 0

    return Stage(dense)


MULTIPLIES = {depth: _dense(depth) for depth in sorted({1, 2, 4, _DEEPEST})}
