"""Layouts for a panel, which has a row in each lane. They pad little, so they suit many rows.

A run is one chunk's steps for a few channels. In a strip, runs go chunk by chunk and then by
length: channels that share a run are padded alike, and the loop counts are easy to predict.

    runs      chunk's first feature | end step | channels ...
    grouped   a step has, for each of a few channels,  one group's place  and its 4 weights
    gathered  a step has any four features  and, for each channel of one band, their 4 weights

Every channel has a run in the first chunk, which sets its sums; later runs add to them.
"""

from dataclasses import dataclass

import numpy as np

from sparse8.errors import LimitError
from sparse8.kernels import lane_layout
from sparse8.kernels.groups import Groups
from sparse8.kernels.isa import ISA
from sparse8.kernels.isa.memory import Bytes, Ints, Longs, Shorts, aligned_zeros, retyped
from sparse8.kernels.jit import Kernel, inlined
from sparse8.kernels.records import GROUPED_STREAMS, GROUPED_TILE, LANES, STRIP, WIDE
from sparse8.spec.values import Array

RUN_HEAD = 2
#: Where a run short of channels sends its spare sums.
SPARE_CHANNEL = STRIP
TALLEST = 8


@dataclass(frozen=True)
class PanelLayout:
    height: int
    starts: Array  # [strip + 1], in runs
    runs: Array  # [1 + run, RUN_HEAD + streams]; the first only ends at step 0
    columns: Array  # [step, streams, 1 or 4], from the chunk's start
    weights: Array  # [step, streams, height]

    def entries(self, first: int, last: int) -> tuple[Array, Array, Array]:
        """The channel, input feature and weight of each slot of whole strips, broadcastable."""
        strips = self.starts[first // STRIP : -(-last // STRIP) + 1]
        ends = self.runs[strips[0] - 1 : strips[-1], 1]
        steps = slice(ends[0], ends[-1])
        runs = self.runs[strips[0] : strips[-1]].astype(np.int64)
        tops = first + STRIP * np.repeat(np.arange(len(strips) - 1), np.diff(strips))
        channels = np.repeat(tops[:, None] + runs[:, RUN_HEAD:], np.diff(ends), axis=0)
        columns = self.columns[steps]
        if columns.shape[2] == 1:
            columns = columns // LANES + np.arange(4)
        return (
            channels[..., None, None] + np.arange(self.height)[:, None],
            np.repeat(runs[:, 0], np.diff(ends))[:, None, None, None] + columns[:, :, None],
            self.weights[steps, ..., None].view(np.int8),
        )


@inlined
def steps_of(run: Ints, streams: int) -> range:
    """A run starts where the one before it ends."""
    return range(np.int64(run[1 - (RUN_HEAD + streams)]), np.int64(run[1]))


@inlined
def column_at(columns: Shorts, index: int) -> int:
    """`columns[index]`, for a constant index. Each four share one load."""
    return int(retyped(columns, np.int64)[index >> 2] >> 16 * (index & 3) & 0xFFFF)


def chunk_features(in_features: int, tile: int) -> int:
    """Even chunks of whole groups, each small enough for the widest panel to stay in cache."""
    chunks = -(-in_features // (ISA.panel_bytes // tile))
    return -(-in_features // (4 * chunks)) * 4


def grouped(groups: Groups, in_features: int) -> PanelLayout:
    chunk = chunk_features(in_features, GROUPED_TILE) // 4
    # A group's place is its byte offset in a panel that is one register wide.
    places = groups.indices[:, None]
    return _arrange(
        groups.starts, places, groups.weights[:, None], GROUPED_STREAMS, chunk, 4, 4 * LANES
    )


def gathered(groups: Groups, in_features: int, height: int) -> PanelLayout:
    chunk = chunk_features(in_features, WIDE)
    bands = lane_layout.dense(groups, height)
    starts = np.empty_like(bands.starts)
    features = np.empty((len(bands.windows), 4), np.int32)
    weights = np.zeros_like(bands.weights)
    _squeeze.run(
        *(bands.starts, bands.windows, bands.weights, len(starts) - 1, height, chunk),
        *(starts, features, weights),
    )
    return _arrange(starts, features, weights, 1, chunk, 1, 1)


def _arrange(
    starts: Array, places: Array, weights: Array, streams: int, chunk: int, unit: int, stride: int
) -> PanelLayout:
    """Put each band's steps into runs. `places` and `chunk` count in `unit` input features."""
    bands, height, width = len(starts) - 1, weights.shape[1], places.shape[1]
    found = np.empty((0, 4), np.int64)
    found = np.empty((_cut.run(starts, places, width, bands, chunk, False, found), 4), np.int64)
    _cut.run(starts, places, width, bands, chunk, True, found)
    order = np.lexsort((-found[:, 3], found[:, 1], found[:, 0] * height // STRIP))
    band, origin, source, length = np.ascontiguousarray(found[order].T)
    strip, channel = np.divmod(band * height, STRIP)

    position = np.arange(len(band))
    opens_chunk = (np.diff(strip, prepend=-1) != 0) | (np.diff(origin, prepend=-1) != 0)
    stream = (position - np.maximum.accumulate(position * opens_chunk)) % streams
    leads = stream == 0
    run = np.cumsum(leads)
    ends = np.append(0, np.cumsum(length[leads]))
    if ends[-1] >= 2**31:
        raise LimitError(f"the layer packs to {ends[-1]} steps; the most allowed is {2**31 - 1}")

    runs = np.full((len(ends), RUN_HEAD + streams), SPARE_CHANNEL, np.int32)
    runs[1:, 0], runs[:, 1] = origin[leads] * unit, ends
    runs[run, RUN_HEAD + stream] = channel
    layout = PanelLayout(
        height,
        1 + np.searchsorted(strip[leads], np.arange(strip[-1] + 2)).astype(np.int64),
        runs,
        aligned_zeros((ends[-1], streams, width), np.uint16),
        aligned_zeros((ends[-1], streams, height), np.int32),
    )
    _scatter.run(
        *(places, weights, width, height, streams, stride),
        *(len(band), origin, source, length, ends[run - 1] * streams + stream),
        *(layout.columns, layout.weights),
    )
    return layout


@Kernel
def _squeeze(
    band_starts: Longs,
    windows: Ints,
    source: Bytes,
    bands: int,
    height: int,
    chunk: int,
    starts: Longs,
    features: Ints,
    weights: Bytes,
) -> None:
    """Drop the features that a whole band has no weight for, and close up the rest by fours."""
    slot = 0
    for band in range(bands):
        starts[band] = slot >> 2
        chunk_end = 0
        for step in range(band_starts[band], band_starts[band + 1]):
            for place in range(4):
                feature, column = 4 * windows[step] + place, source + (4 * step * height + place)
                used = 0
                for channel in range(height):
                    used |= column[4 * channel]
                if not used:
                    continue
                if feature >= chunk_end:
                    slot += -slot & 3
                    chunk_end = (feature // chunk + 1) * chunk
                for rest in range(slot, (slot | 3) + 1):
                    features[rest] = feature
                for channel in range(height):
                    weights[(slot & -4) * height + 4 * channel + (slot & 3)] = column[4 * channel]
                slot += 1
        slot += -slot & 3
    starts[bands] = slot >> 2


@Kernel
def _cut(
    starts: Longs, places: Ints, width: int, bands: int, chunk: int, write: bool, found: Longs
) -> int:
    """Cut each band's steps at the chunks, into (band, chunk's start, first step, steps)."""
    count = 0
    for band in range(bands):
        step, origin = starts[band], 0
        while True:
            first = step
            while step < starts[band + 1] and places[step * width] < origin + chunk:
                step += 1
            if write:
                piece = found + 4 * count
                piece[0], piece[1], piece[2], piece[3] = band, origin, first, step - first
            count += 1
            if step == starts[band + 1]:
                break
            origin = places[step * width] // chunk * chunk
    return count


@Kernel
def _scatter(
    places: Ints,
    source: Ints,
    width: int,
    height: int,
    streams: int,
    stride: int,
    pieces: int,
    origins: Longs,
    firsts: Longs,
    lengths: Longs,
    targets: Longs,
    columns: Shorts,
    weights: Ints,
) -> None:
    for piece in range(pieces):
        first, target, origin = firsts[piece], targets[piece], origins[piece]
        for at in range(width):
            for step in range(lengths[piece]):
                place = places[(first + step) * width + at]
                columns[(target + step * streams) * width + at] = (place - origin) * stride
        for at in range(height):
            for step in range(lengths[piece]):
                weights[(target + step * streams) * height + at] = source[
                    (first + step) * height + at
                ]
