"""Layouts with a channel in each lane. They need no transposed input, so they suit few rows.

A step gives each channel of a band its next group, if that lies in the step's window (here, 8):

    channel 0  . a . . b . . . . c . .        step   window   picks      weights
    channel 1  . . d . . . . . . . e f         0       1      0 1 5 0    a d g 0
    channel 2  . . . . . . g . . . . .         1       4      0 6 0 7    b e 0 h
    channel 3  . . . . . . . . . . . h         2       9      0 2 0 0    c f 0 0

On some CPU paths each two steps have one window.

Where channels differ much in length, those of each strip are sorted by it, so that a band's
lanes run out together.

With a window of one group all lanes share their input and there are no picks: a dense layout,
less the groups that are zero throughout the band.
"""

from dataclasses import dataclass

import numpy as np

from sparse8.kernels.groups import Groups
from sparse8.kernels.isa import ISA
from sparse8.kernels.isa.memory import Bytes, Ints, Longs, aligned_zeros, local
from sparse8.kernels.jit import Kernel
from sparse8.kernels.records import LANES, STREAMS, STRIP
from sparse8.spec.values import Array

DENSE_HEIGHT = STREAMS * LANES
#: A band of the windowed layout has a multiple of this many steps.
UNROLL = 2
#: The steps that share a window, and so its loads.
WINDOW_STEPS = UNROLL if ISA.bound_by_loads else 1
_PAST_THE_END = 2**31 - 1
_UNSORTED, _NO_PICKS = np.empty(0, np.int64), np.empty((0, 1), np.uint8)


@dataclass(frozen=True)
class LaneLayout:
    height: int
    starts: Array  # [band + 1], in steps
    windows: Array  # [step]
    picks: Array  # [step, height], or empty
    weights: Array  # [step, height]
    order: Array  # each lane's channel within its strip, or empty
    is_sorted: bool

    def entries(self, first: int, last: int) -> tuple[Array, Array, Array]:
        """The channel, input feature and weight of each slot of whole bands, broadcastable."""
        bands = self.starts[first // self.height : last // self.height + 1]
        steps = slice(bands[0], bands[-1])
        tops = first + self.height * np.repeat(np.arange(len(bands) - 1), np.diff(bands))
        groups = self.windows[steps, None] + (self.picks[steps] if self.picks.size else 0)
        channels = tops[:, None] + np.arange(self.height)
        if self.is_sorted:
            channels = channels // STRIP * STRIP + self.order[channels]
        return (
            channels[..., None],
            groups[..., None].astype(np.int64) * 4 + np.arange(4),
            self.weights[steps, :, None].view(np.int8),
        )


def windowed(groups: Groups, by_length: bool = False) -> LaneLayout:
    order = _UNSORTED
    if by_length:
        order = np.lexsort((np.diff(groups.starts), np.arange(groups.channels) // STRIP))
    return _pack(groups, order, LANES, ISA.window, ISA.window_step, UNROLL)


def dense(groups: Groups, height: int = DENSE_HEIGHT) -> LaneLayout:
    if height == 1:  # each group is a step already
        steps = groups.weights[: groups.starts[-1], None]
        return LaneLayout(1, groups.starts, groups.indices, _NO_PICKS, steps, _UNSORTED, False)
    return _pack(groups, _UNSORTED, height, 1, 1, 1)


def _pack(
    groups: Groups, order: Array, height: int, window: int, window_step: int, unroll: int
) -> LaneLayout:
    starts = np.empty(groups.channels // height + 1, np.int64)
    channels = order if order.size else slice(None)
    source = (
        groups.starts[:-1][channels],
        groups.starts[1:][channels],
        groups.indices,
        groups.weights,
    )
    shape = groups.channels, height, window, window_step, unroll
    steps = _merge.run(*source, *shape, False, starts, starts, starts, starts)
    windows = np.zeros(steps + UNROLL, np.int32)
    picks = np.zeros((steps + UNROLL if window > 1 else 0, height), np.uint8)
    weights = aligned_zeros((steps, height), np.int32)
    _merge.run(*source, *shape, True, starts, windows, picks, weights)
    return LaneLayout(
        height, starts, windows, picks, weights, (order % STRIP).astype(np.uint8), order.size > 0
    )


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
    cursors = local(np.int64, DENSE_HEIGHT)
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
