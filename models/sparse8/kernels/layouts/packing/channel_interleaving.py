"""Interleaves a band of channels into steps, which give each channel at most one group."""

from typing import NamedTuple

import numpy as np

from sparse8.kernels.compiler.jit import Kernel
from sparse8.kernels.compiler.pointers import Bytes, Ints, Longs, aligned_zeros, local
from sparse8.kernels.constants import LANES, STREAMS
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts.packing.weight_groups import Groups
from sparse8.spec.values import Array

_TALLEST = STREAMS * LANES
#: A band of the windowed layout has a multiple of this many steps.
UNROLL = 2
#: The steps that share a window, and so its loads.
WINDOW_STEPS = UNROLL if ISA.bound_by_loads else 1
_PAST_THE_END = 2**31 - 1


class Bands(NamedTuple):
    starts: Array  # [band + 1], in steps
    windows: Array  # [step], the first group that it may pick
    picks: Array  # [step, height], or empty with a window of one group
    weights: Array  # [step, height]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        """The lane, input feature and weight of each slot of whole bands, broadcastable."""
        height = self.weights.shape[1]
        bands = self.starts[first // height : last // height + 1]
        steps = slice(bands[0], bands[-1])
        tops = first + height * np.repeat(np.arange(len(bands) - 1), np.diff(bands))
        groups = self.windows[steps, None] + (self.picks[steps] if self.picks.size else 0)
        return (
            (tops[:, None] + np.arange(height))[..., None],
            groups[..., None].astype(np.int64) * 4 + np.arange(4),
            self.weights[steps, :, None].view(np.int8),
        )


def merge_bands(
    groups: Groups,
    height: int,
    order: Array | None = None,
    window: int = 1,
    window_step: int = 1,
    unroll: int = 1,
) -> Bands:
    """Bands of `height` channels, taken in `order`. A step's groups all lie in one window."""
    if height == 1:  # each group is a step already
        steps = groups.weights[: groups.starts[-1], None]
        return Bands(groups.starts, groups.indices, np.empty((0, 1), np.uint8), steps)
    starts = np.empty(groups.channels // height + 1, np.int64)
    channels = slice(None) if order is None else order
    firsts, lasts = groups.starts[:-1][channels], groups.starts[1:][channels]
    source = firsts, lasts, groups.indices, groups.weights
    shape = groups.channels, height, window, window_step, unroll
    count = _merge.call(*source, *shape, False, starts, starts, starts, starts)
    windows = np.zeros(count + UNROLL, np.int32)
    picks = np.zeros((count + UNROLL if window > 1 else 0, height), np.uint8)
    weights = aligned_zeros((count, height), np.int32)
    _merge.call(*source, *shape, True, starts, windows, picks, weights)
    return Bands(starts, windows, picks, weights)


@Kernel
def _merge(
    firsts: Longs,
    lasts: Longs,
    indices: Ints,
    source: Ints,
    channels: int,
    height: int,
    window: int,
    window_step: int,
    unroll: int,
    write: bool,
    starts: Longs,
    windows: Ints,
    picks: Bytes,
    weights: Ints,
) -> int:
    """Count the steps, and with `write` fill them in. Free of branches on the data, for speed."""
    cursors = local(np.int64, _TALLEST)
    step = start = 0
    for band in range(channels // height):
        starts[band] = step
        ends = lasts + band * height
        lowest = _PAST_THE_END
        for lane in range(height):
            cursors[lane] = firsts[band * height + lane]
            if cursors[lane] < ends[lane]:
                lowest = min(lowest, indices[cursors[lane]])
        while lowest != _PAST_THE_END:
            if window == 1 or step % WINDOW_STEPS == 0:
                start = lowest & -window_step
            lowest = _PAST_THE_END
            for lane in range(height):
                cursor, end = cursors[lane], ends[lane]
                taken = (cursor < end) & (indices[cursor] < start + window)
                if write:
                    weights[step * height + lane] = source[cursor] * taken
                    if window > 1:
                        picks[step * height + lane] = (indices[cursor] - start) * taken
                cursor += taken
                cursors[lane] = cursor
                lowest = min(lowest, (indices[cursor] | -(cursor >= end)) & _PAST_THE_END)
            if write:
                windows[step] = start
            step += 1
        step += -step % unroll
    starts[channels // height] = step
    return step
