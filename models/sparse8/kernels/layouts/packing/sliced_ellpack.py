"""Sliced ELLPACK with sorting (SELL-C-sigma, https://arxiv.org/abs/1307.6209), cut into chunks.

The layouts with a row in each lane share it. A slice, here a *run*, is one chunk's steps for a few
channels, its streams. In a strip, runs go chunk by chunk and then by length: channels that share a
run are padded alike, and the loop counts are easy to predict.

    run    chunk's first feature | first acc32 step | end step | channels ...

Its acc16 steps come first. Every channel has a run in the first chunk, which sets its sums;
later runs add to them.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from sparse8.errors import LimitError
from sparse8.kernels.compiler.jit import Kernel, inlined
from sparse8.kernels.compiler.pointers import (
    Ints,
    Longs,
    Shorts,
    Struct,
    aligned_zeros,
    retyped,
)
from sparse8.kernels.constants import LANES, STRIP
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts.base import Layout, with_reading
from sparse8.kernels.layouts.packing.int16_accumulation import (
    match_acc16_steps,
    sign_trick_corrections,
)
from sparse8.spec.values import Array

RUN_HEAD = 3
#: Where a run short of channels sends its spare sums.
SPARE_CHANNEL = STRIP
_BOUND_BY_LOADS = ISA.bound_by_loads


class EllpackRecord(Struct):
    height: int
    starts: Longs
    runs: Ints
    columns: Shorts
    weights: Ints


class Steps(NamedTuple):
    """Each band's steps, in rising order of chunk."""

    starts: Array  # [band + 1]
    places: Array  # [step, 1 or 4]
    weights: Array  # [step, height]
    #: The input features in one place.
    unit: int


class Pieces(NamedTuple):
    """The parts of bands that lie in one chunk each."""

    channels: Array  # the band's first
    origins: Array  # the chunk's first place
    firsts: Array  # in the steps
    lengths: Array


class SlicedEllpack(Layout):
    def __init__(self, steps: Steps, streams: int, chunk: int, stride: int) -> None:
        """`chunk` is in features. A column is `stride` times a place within its chunk."""
        self.height = height = steps.weights.shape[1]
        width = steps.places.shape[1]
        pieces = cut_at_chunks(steps, chunk // steps.unit)
        step_order = match_acc16_steps(
            steps.weights.view(np.int8), 2, pieces.firsts, pieces.lengths
        )
        spans = pieces.channels, pieces.firsts, pieces.lengths
        channels = height * (len(steps.starts) - 1)
        self._corrections = sign_trick_corrections(steps.weights, step_order, spans, channels)

        by_length = _order_of_runs(pieces, step_order.acc16)
        pieces, acc16 = Pieces(*(each[by_length] for each in pieces)), step_order.acc16[by_length]
        stream = _position_in_chunk(pieces) % streams
        leaders = np.flatnonzero(stream == 0)
        run = np.cumsum(stream == 0)
        run_acc16 = np.maximum.reduceat(acc16, leaders)
        run_acc32 = np.maximum.reduceat(pieces.lengths - acc16, leaders)
        ends = np.append(0, np.cumsum(run_acc16 + run_acc32))
        if ends[-1] >= 2**31:
            raise LimitError(
                f"the layer packs to {ends[-1]} steps; the most allowed is {2**31 - 1}"
            )
        self._acc16_steps = int(run_acc16.sum())

        # The first run is empty: it says where the next one starts.
        self._runs = np.full((len(ends), RUN_HEAD + streams), SPARE_CHANNEL, np.int32)
        self._runs[1:, 0] = pieces.origins[leaders] * steps.unit
        self._runs[1:, 1] = ends[1:] - run_acc32
        self._runs[:, 2] = ends
        self._runs[run, RUN_HEAD + stream] = pieces.channels % STRIP
        strips = pieces.channels[leaders] // STRIP
        self._starts = 1 + np.searchsorted(strips, np.arange(strips[-1] + 2)).astype(np.int64)
        self._columns = aligned_zeros((ends[-1], streams, width), np.uint16)
        self._weights = aligned_zeros((ends[-1], streams, height), np.int32)
        for first_steps, firsts, lengths in (
            (ends[run - 1], pieces.firsts, acc16),
            (self._runs[run, 1], pieces.firsts + acc16, pieces.lengths - acc16),
        ):
            targets = first_steps.astype(np.int64) * streams + stream
            _scatter.call(
                *(steps.places, steps.weights, step_order.order, width, height, streams, stride),
                *(len(run), pieces.origins, firsts, lengths, targets),
                *(self._columns, self._weights),
            )
        self.record = EllpackRecord.new(
            height=height,
            starts=self._starts,
            runs=self._runs,
            columns=self._columns,
            weights=self._weights,
        )

    @abstractmethod
    def _features(self, columns: Array) -> Array:
        """The four features of each step and stream, from the chunk's start."""

    def _cycles(self, tile: int, acc32_step: float, acc16_step: float) -> float:
        """The steps, plus each run's sums moving in and out of registers."""
        steps, streams, height = self._weights.shape
        acc16 = self._acc16_steps
        cycles = (steps - acc16) * acc32_step + acc16 * acc16_step
        moving = (12 if acc16 else 4) + 2 * streams * height * tile / LANES
        return with_reading(cycles + len(self._runs) * moving, self._weights.nbytes)

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        strips = self._starts[first // STRIP : -(-last // STRIP) + 1]
        ends = self._runs[strips[0] - 1 : strips[-1], 2]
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
        arrays = self._starts, self._runs, self._columns, self._weights, self._corrections
        return sum(array.nbytes for array in arrays if array is not None)


@inlined
def steps_of(run: Ints, streams: int) -> tuple[int, int, int]:
    """A run's first step, its first acc32 step and its end. It starts where the last ends."""
    return (
        int(np.int64(run[2 - (RUN_HEAD + streams)])),
        int(np.int64(run[1])),
        int(np.int64(run[2])),
    )


@inlined
def column_at(columns: Shorts, index: int) -> int:
    """`columns[index]`, for a constant index. Where loads are scarce, each four share one."""
    if _BOUND_BY_LOADS:
        return int(retyped(columns, np.int64)[index >> 2] >> 16 * (index & 3) & 0xFFFF)
    return int(np.int64(columns[index]))


def chunk_features(in_features: int, tile: int) -> int:
    """Even chunks of whole groups, each small enough for the widest panel to stay in cache."""
    chunks = -(-in_features // (ISA.panel_bytes // tile))
    return -(-in_features // (4 * chunks)) * 4


def cut_at_chunks(steps: Steps, chunk: int) -> Pieces:
    source = steps.starts, steps.places, steps.places.shape[1], len(steps.starts) - 1, chunk
    count = _cut.call(*source, False, steps.starts)
    found = np.empty((count, 4), np.int64)
    _cut.call(*source, True, found)
    bands, origins, firsts, lengths = np.ascontiguousarray(found.T)
    return Pieces(bands * steps.weights.shape[1], origins, firsts, lengths)


def _order_of_runs(pieces: Pieces, acc16: Array) -> Array:
    """By strip, chunk and acc32 steps; then by acc16 steps, up and down in turn, so none jumps."""
    acc32 = pieces.lengths - acc16
    winding = np.where(acc32 % 2, acc16, -acc16)
    return np.lexsort((winding, -acc32, pieces.origins, pieces.channels // STRIP))


def _position_in_chunk(pieces: Pieces) -> Array:
    """How many pieces of the same strip and chunk come before each."""
    position = np.arange(len(pieces.channels))
    opens_strip = np.diff(pieces.channels // STRIP, prepend=-1) != 0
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
    order: Ints,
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
        for step in range(lengths[piece]):
            taken, target = np.int64(order[firsts[piece] + step]), targets[piece] + step * streams
            for at in range(width):
                columns[target * width + at] = (
                    places[taken * width + at] - origins[piece]
                ) * stride
            for at in range(height):
                weights[target * height + at] = source[taken * height + at]
