"""For few rows and unstructured sparsity. A lane is a channel, and picks four of 16 bytes.

    channel 0  a . . b . . . . . c . . . . . . | . . d      picks 0 3 9 0    weights a b c 0
    channel 1  . e . . . f g . . . . . h . i . | . . .      picks 1 5 6 12   weights e f g h

The next step's window starts at the first weight that is left: here, i. A pick takes four bits, so
two steps share a register of them. No 16-bit lane of a step can saturate.
"""

from collections.abc import Iterator

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import (
    Bytes,
    Ints,
    Longs,
    Shorts,
    SignedBytes,
    Struct,
    aligned_zeros,
    local,
)
from sparse8.kernels.compiler.vector import load, registers, store
from sparse8.kernels.constants import LANES, MAX_TILE, SATURATES, SUMS_PITCH, WIDE
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.simd_dispatch import dot_small, nibbles, pick_bytes, zeros
from sparse8.kernels.layouts.base import KernelOption, Layout, with_reading
from sparse8.kernels.layouts.packing.int16_accumulation import MAX_LANE_SUM, zero_corrections
from sparse8.kernels.layouts.packing.weight_groups import Groups, nonzero_weights
from sparse8.kernels.stages import input_panels, row_output
from sparse8.spec.values import Array

#: A window's start is stored in 16 bits.
MOST_FEATURES = 2**16
_WINDOW, _DEEPEST = 16, 8
_PAST_THE_END = 2**31 - 1


class _ShuffledRecord(Struct):
    starts: Longs
    windows: Shorts
    picks: Ints
    weights: Ints


class Shuffled(Layout):
    def __init__(self, groups: Groups) -> None:
        source = *nonzero_weights(groups), groups.channels
        starts = self._starts = np.empty(groups.channels // LANES + 1, np.int64)
        steps = _fill.call(*source, False, starts, starts, starts, starts)
        self._windows = np.zeros(steps, np.uint16)
        self._picks = aligned_zeros((steps // 2, LANES, 4), np.uint8)
        self._weights = aligned_zeros((steps, LANES, 4), np.int8)
        _fill.call(*source, True, starts, self._windows, self._picks, self._weights)
        self._corrections = zero_corrections(groups.channels)
        self.record = _ShuffledRecord.new(
            starts=starts, windows=self._windows, picks=self._picks, weights=self._weights
        )

    def kernel_options(self) -> Iterator[KernelOption]:
        for tile in (1, 2, 4, 8, 16, MAX_TILE):
            depth = min(tile, _DEEPEST)
            row = ISA.byte_pick_cycles + ISA.small_dot_cycles + 0.8 / depth
            cycles = len(self._weights) * tile * row * (1 + 0.1 / tile)
            cycles = with_reading(cycles, self.nbytes)
            multiply = _MULTIPLIES[depth]
            yield KernelOption(
                tile, input_panels.plain, multiply, row_output.finish, cycles, self._corrections
            )

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        bands = self._starts[first // LANES : last // LANES + 1]
        tops = first + LANES * np.repeat(np.arange(len(bands) - 1), np.diff(bands))
        shared = self._picks[bands[0] // 2 : bands[-1] // 2]
        picks = np.stack([shared & 15, shared >> 4], axis=1).reshape(-1, LANES, 4)
        steps = slice(bands[0], bands[-1])
        return (
            (tops[:, None] + np.arange(LANES))[..., None],
            self._windows[steps, None, None].astype(np.int64) + picks,
            self._weights[steps],
        )

    @property
    def nbytes(self) -> int:
        arrays = self._starts, self._windows, self._picks, self._weights, self._corrections
        return sum(array.nbytes for array in arrays if array is not None)


@inlined
def _is_small(first: int, second: int) -> bool:
    return not SATURATES or abs(first + second) <= MAX_LANE_SUM


@inlined
def _fit_lane(values: SignedBytes, available: int) -> tuple[int, int]:
    """How many of the next weights a lane takes, and which shares 16 bits with the first."""
    for count in range(available, 2, -1):
        fourth = values[3] if count == 4 else 0
        if _is_small(values[0], values[1]) and _is_small(values[2], fourth):
            return count, 1
        if _is_small(values[0], values[2]) and _is_small(values[1], fourth):
            return count, 2
        if _is_small(values[0], fourth) and _is_small(values[1], values[2]):
            return count, 3
    return min(available, 2), 3


@Kernel
def _fill(
    firsts: Longs,
    features: Ints,
    values: SignedBytes,
    channels: int,
    write: bool,
    starts: Longs,
    windows: Shorts,
    picks: Bytes,
    weights: SignedBytes,
) -> int:
    """Count the steps, and with `write` fill them in."""
    cursors = local(np.int64, LANES)
    step = 0
    for band in range(channels // LANES):
        starts[band] = step
        ends = firsts + (band * LANES + 1)
        for lane in range(LANES):
            cursors[lane] = ends[lane - 1]
        while True:
            window = _PAST_THE_END
            for lane in range(LANES):
                if cursors[lane] < ends[lane]:
                    window = min(window, features[cursors[lane]])
            if window == _PAST_THE_END:
                break
            for lane in range(LANES):
                cursor, available = cursors[lane], 0
                for at in range(cursor, cursor + 4):
                    available += (at < ends[lane]) & (features[at] < window + _WINDOW)
                count, partner = _fit_lane(values + cursor, available)
                cursors[lane] = cursor + count
                for taken in range(count if write else 0):
                    place = 4 * lane + (1 if taken == partner else partner if taken == 1 else taken)
                    weights[step * WIDE + place] = values[cursor + taken]
                    pick = features[cursor + taken] - window
                    picks[(step >> 1) * WIDE + place] |= pick << 4 * (step & 1)
            if write:
                windows[step] = window
            step += 1
        step += step & 1
    starts[channels // LANES] = step
    return step


def _shuffled(depth: int) -> Stage:
    def shuffled(
        record: _ShuffledRecord,
        panel: Bytes,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, windows, starts = layout.weights, layout.windows, layout.starts + first // LANES
        for top in range(0, rows, depth):
            slab = panel + top * pitch
            for band in range(channels // LANES):
                totals = registers(zeros(), depth)
                for step in range(starts[band], starts[band + 1], 2):
                    shared = load(layout.picks + (step >> 1) * LANES, LANES)
                    for half in range(2):
                        picks = nibbles(shared, half)
                        weight = load(weights + (step + half) * LANES, LANES)
                        for row in range(depth):
                            x = pick_bytes((slab + row * pitch) + windows[step + half], picks)
                            totals[row] = dot_small(totals[row], x, weight)
                for row in range(depth):
                    store(sums + ((top + row) * SUMS_PITCH + band * LANES), totals[row])
        return 0

    return Stage(shuffled)


_MULTIPLIES = {depth: _shuffled(depth) for depth in (1, 2, 4, _DEEPEST)}
