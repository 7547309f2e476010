"""What the layouts with a row in each lane share: their steps are arranged in runs.

A run is one chunk's steps for a few channels, its streams. In a strip, runs go chunk by chunk and
then by length: channels that share a run are padded alike, and the loop counts are easy to predict.

    run    chunk's first feature | end step | channels ...

Every channel has a run in the first chunk, which sets its sums; later runs add to them.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from sparse8.errors import LimitError
from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.memory import (
    Ints,
    Longs,
    Shorts,
    Struct,
    aligned_zeros,
    retyped,
)
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts.layout import Layout, with_reading
from sparse8.kernels.records import LANES, STRIP
from sparse8.spec.values import Array

RUN_HEAD = 2
#: Where a run short of channels sends its spare sums.
SPARE_CHANNEL = STRIP


class RunsRecord(Struct):
    height: int
    starts: Longs
    runs: Ints
    columns: Shorts
    weights: Ints


class Steps(NamedTuple):
    """Each band's steps, in rising order of place."""

    starts: Array  # [band + 1]
    places: Array  # [step, 1 or 4]
    weights: Array  # [step, height]
    #: The input features in one place.
    unit: int


class _Pieces(NamedTuple):
    """The parts of bands that lie in one chunk each, in the order of their runs."""

    strips: Array
    channels: Array  # the first, within the strip
    origins: Array  # the chunk's first place
    firsts: Array  # in the steps
    lengths: Array


class RunLayout(Layout):
    def __init__(self, steps: Steps, streams: int, chunk: int, stride: int) -> None:
        """`chunk` is in features. A column is `stride` times a place within its chunk."""
        self.height = height = steps.weights.shape[1]
        width = steps.places.shape[1]
        pieces = _cut_at_chunks(steps, chunk // steps.unit)
        stream = _position_in_chunk(pieces) % streams
        leads_a_run = stream == 0
        run = np.cumsum(leads_a_run)
        ends = np.append(0, np.cumsum(pieces.lengths[leads_a_run]))
        if ends[-1] >= 2**31:
            raise LimitError(
                f"the layer packs to {ends[-1]} steps; the most allowed is {2**31 - 1}"
            )

        # The first run is empty: it says where the next one starts.
        self._runs = np.full((len(ends), RUN_HEAD + streams), SPARE_CHANNEL, np.int32)
        self._runs[1:, 0] = pieces.origins[leads_a_run] * steps.unit
        self._runs[:, 1] = ends
        self._runs[run, RUN_HEAD + stream] = pieces.channels
        strips = np.arange(pieces.strips[-1] + 2)
        self._starts = 1 + np.searchsorted(pieces.strips[leads_a_run], strips).astype(np.int64)
        self._columns = aligned_zeros((ends[-1], streams, width), np.uint16)
        self._weights = aligned_zeros((ends[-1], streams, height), np.int32)
        targets = ends[run - 1] * streams + stream
        _scatter.call(
            *(steps.places, steps.weights, width, height, streams, stride),
            *(len(run), pieces.origins, pieces.firsts, pieces.lengths, targets),
            *(self._columns, self._weights),
        )
        self.record = RunsRecord.new(
            height=height,
            starts=self._starts,
            runs=self._runs,
            columns=self._columns,
            weights=self._weights,
        )

    @abstractmethod
    def _features(self, columns: Array) -> Array:
        """The four features of each step and stream, from the chunk's start."""

    def _cycles(self, tile: int, step: float) -> float:
        """The steps, plus each run's sums moving in and out of registers."""
        steps, streams, height = self._weights.shape
        moving = 4 + 2 * streams * height * tile / LANES
        return with_reading(steps * step + len(self._runs) * moving, self._weights)

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        strips = self._starts[first // STRIP : -(-last // STRIP) + 1]
        ends = self._runs[strips[0] - 1 : strips[-1], 1]
        steps, lengths = slice(ends[0], ends[-1]), np.diff(ends)
        runs = self._runs[strips[0] : strips[-1]].astype(np.int64)
        tops = first + STRIP * np.repeat(np.arange(len(strips) - 1), np.diff(strips))
        channels = np.repeat(tops[:, None] + runs[:, RUN_HEAD:], lengths, axis=0)
        origins = np.repeat(runs[:, 0], lengths)
        return (
            channels[..., None, None] + np.arange(self.height)[:, None],
            origins[:, None, None, None] + self._features(self._columns[steps])[:, :, None],
            self._weights[steps, ..., None].view(np.int8),
        )

    @property
    def nbytes(self) -> int:
        arrays = self._starts, self._runs, self._columns, self._weights
        return sum(array.nbytes for array in arrays)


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


def _cut_at_chunks(steps: Steps, chunk: int) -> _Pieces:
    source = steps.starts, steps.places, steps.places.shape[1], len(steps.starts) - 1, chunk
    count = _cut.call(*source, False, steps.starts)
    found = np.empty((count, 4), np.int64)
    _cut.call(*source, True, found)
    bands, origins, firsts, lengths = found.T
    strips, channels = np.divmod(bands * steps.weights.shape[1], STRIP)
    order = np.lexsort((-lengths, origins, strips))
    return _Pieces(*(each[order] for each in (strips, channels, origins, firsts, lengths)))


def _position_in_chunk(pieces: _Pieces) -> Array:
    """How many pieces of the same strip and chunk come before each."""
    position = np.arange(len(pieces.strips))
    opens_strip = np.diff(pieces.strips, prepend=-1) != 0
    opens_chunk = opens_strip | (np.diff(pieces.origins, prepend=-1) != 0)
    return position - np.maximum.accumulate(position * opens_chunk)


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
