"""Layouts with a channel in each lane. They need no transposed input, so they suit few rows.

A step gives each channel of a band its next group, if that lies in the step's window:

    channel 0  . a . . b . . . . c . .        step   window   picks      weights
    channel 1  . . d . . . . . . . e f         0       1      0 1 5 0    a d g 0
    channel 2  . . . . . . g . . . . .         1       4      0 6 0 4    b e 0 h
    channel 3  . . . . . . . . . . . h   (a window of 8 groups)   ...

With a window of one group all lanes share their input and there are no picks: a dense layout,
less the groups that are zero throughout the band.
"""

from dataclasses import dataclass

import numpy as np

from sparse8.kernels.groups import Groups
from sparse8.kernels.isa import ISA
from sparse8.kernels.isa.memory import Bytes, Ints, Longs, aligned_zeros, local
from sparse8.kernels.jit import Kernel
from sparse8.kernels.records import LANES, STREAMS
from sparse8.values import Array

DENSE_HEIGHT = STREAMS * LANES
#: A band of the windowed layout has a multiple of this many steps.
UNROLL = 2
_PAST_THE_END = 2**31 - 1


@dataclass(frozen=True)
class LaneLayout:
    height: int
    starts: Array  # [band + 1], in steps
    windows: Array  # [step]
    picks: Array  # [step, height], or empty
    weights: Array  # [step, height]

    def entries(self, first: int, last: int) -> tuple[Array, Array, Array]:
        """The channel, input feature and weight of each slot of whole bands, broadcastable."""
        bands = self.starts[first // self.height : last // self.height + 1]
        steps = slice(bands[0], bands[-1])
        tops = first + self.height * np.repeat(np.arange(len(bands) - 1), np.diff(bands))
        groups = self.windows[steps, None] + (self.picks[steps] if self.picks.size else 0)
        return (
            (tops[:, None] + np.arange(self.height))[..., None],
            groups[..., None].astype(np.int64) * 4 + np.arange(4),
            self.weights[steps, :, None].view(np.int8),
        )


def windowed(groups: Groups) -> LaneLayout:
    return _pack(groups, LANES, ISA.window, ISA.window_step, UNROLL)


def dense(groups: Groups, height: int = DENSE_HEIGHT) -> LaneLayout:
    return _pack(groups, height, 1, 1, 1)


def _pack(groups: Groups, height: int, window: int, window_step: int, unroll: int) -> LaneLayout:
    starts = np.empty(groups.channels // height + 1, np.int64)
    shape = groups.channels, height, window, window_step, unroll
    steps = _merge.run(*groups, *shape, False, starts, starts, starts, starts)
    windows = np.zeros(steps + UNROLL, np.int32)
    picks = np.zeros((steps + UNROLL if window > 1 else 0, height), np.uint8)
    weights = aligned_zeros((steps, height), np.int32)
    _merge.run(*groups, *shape, True, starts, windows, picks, weights)
    return LaneLayout(height, starts, windows, picks, weights)


@Kernel
def _merge(
    channel_starts: Longs,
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
    cursors = local(np.int64, DENSE_HEIGHT)
    step = 0
    for band in range(channels // height):
        starts[band] = step
        edges = channel_starts + band * height
        lowest = _PAST_THE_END
        for lane in range(height):
            cursors[lane] = edges[lane]
            if edges[lane] < edges[lane + 1]:
                lowest = min(lowest, indices[edges[lane]])
        while lowest != _PAST_THE_END:
            start = lowest & -window_step
            lowest = _PAST_THE_END
            for lane in range(height):
                cursor, end = cursors[lane], edges[lane + 1]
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
