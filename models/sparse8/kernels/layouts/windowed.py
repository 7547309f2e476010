"""For few rows and blocks four weights wide. A lane is a channel, so no input is transposed.

A step gives each channel of a band its next group, if that lies in the step's window (here, 8):

    channel 0  . a . . b . . . . c . .        step   window   picks      weights
    channel 1  . . d . . . . . . . e f         0       1      0 1 5 0    a d g 0
    channel 2  . . . . . . g . . . . .         1       4      0 6 0 7    b e 0 h
    channel 3  . . . . . . . . . . . h         2       9      0 2 0 0    c f 0 0

On some CPU paths each two steps have one window.

Where channels differ much in length, those of each strip are sorted by it, so that a band's
lanes run out together.
"""

from collections.abc import Iterator

import numpy as np

from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.compiler.pointers import (
    Bytes,
    Ints,
    Longs,
    Struct,
    local,
)
from sparse8.kernels.compiler.vector import convert, load, registers, store
from sparse8.kernels.constants import LANES, STREAMS, STRIP, SUMS_PITCH
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.simd_dispatch import dot, pick, zeros
from sparse8.kernels.layouts.base import KernelOption, Layout, with_reading
from sparse8.kernels.layouts.packing.channel_interleaving import UNROLL, WINDOW_STEPS, merge_bands
from sparse8.kernels.layouts.packing.weight_groups import Groups
from sparse8.kernels.stages import input_panels, row_output
from sparse8.spec.values import Array

#: For each sum that a sorted layout puts back in its place.
_UNSORTING_CYCLES = 1.0


class _WindowedRecord(Struct):
    starts: Longs
    windows: Ints
    picks: Bytes
    weights: Ints
    order: Bytes
    is_sorted: int


class Windowed(Layout):
    def __init__(self, groups: Groups, by_length: bool = False) -> None:
        order = None
        if by_length:
            order = np.lexsort((np.diff(groups.starts), np.arange(groups.channels) // STRIP))
        self._bands = merge_bands(groups, LANES, order, ISA.window, ISA.window_step, UNROLL)
        #: Each lane's channel within its strip, if they are sorted.
        self._order = np.empty(0, np.uint8) if order is None else (order % STRIP).astype(np.uint8)
        self.record = _WindowedRecord.new(
            **self._bands._asdict(), order=self._order, is_sorted=by_length
        )

    def kernel_options(self) -> Iterator[KernelOption]:
        weights = self._bands.weights
        for tile, multiply in MULTIPLIES.items():
            step = 2 * ISA.weight_cycles + tile * (ISA.pick_cycles + ISA.dot_cycles)
            cycles = with_reading(len(weights) * step, weights.nbytes)
            cycles += tile * _UNSORTING_CYCLES * self._order.size
            yield KernelOption(tile, input_panels.plain, multiply, row_output.finish, cycles)

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        channels, features, weights = self._bands.unpack(first, last)
        if self._order.size:
            channels = channels // STRIP * STRIP + self._order[channels]
        return channels, features, weights

    @property
    def nbytes(self) -> int:
        return self._bands.nbytes + self._order.nbytes


def _windowed(tile: int) -> Stage:
    # Independent chains of sums hide the latency of `dot`, while there are registers for them.
    chains = UNROLL if tile <= STREAMS else 1
    count = chains * tile

    def windowed(
        record: _WindowedRecord,
        panel: Ints,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, picks, windows = layout.weights, layout.picks, layout.windows
        starts, order = layout.starts + first // LANES, layout.order + first
        lanes = local(np.int32, LANES)
        # Picking each step's input a turn early takes the permutes off the critical path.
        x = registers(zeros(), count)
        step = starts[0]
        for at in range(count):
            indices = convert(load(picks + (step + at // tile) * LANES, LANES), np.int32)
            x[at] = pick(panel + at % tile * (pitch >> 2) + windows[step + at // tile], indices)
        for band in range(channels // LANES):
            totals = registers(zeros(), count)
            end = starts[band + 1]
            while step < end:
                for chain in range(chains):
                    weight = load(weights + (step + chain) * LANES, LANES)
                    indices = convert(
                        load(picks + (step + chain + chains) * LANES, LANES), np.int32
                    )
                    window = panel + windows[step + chains + (chain & -WINDOW_STEPS)]
                    for row in range(tile):
                        at = chain * tile + row
                        totals[at] = dot(totals[at], x[at], weight)
                        x[at] = pick(window + row * (pitch >> 2), indices)
                step += chains
            for row in range(tile):
                total = totals[row]
                for chain in range(1, chains):
                    total = total + totals[chain * tile + row]
                target = sums + row * SUMS_PITCH
                if layout.is_sorted:
                    store(lanes, total)
                    for lane in range(LANES):
                        target[order[band * LANES + lane]] = lanes[lane]
                else:
                    store(target + band * LANES, total)
        return 0

    return Stage(windowed)


MULTIPLIES = {tile: _windowed(tile) for tile in (1, 2, 4)}
