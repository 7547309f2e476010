"""For many rows, and blocks narrower than four weights. A step names any four features.

    features 3 9 10 31 | channel a: w w w w | channel a + 1: w w w w | ...

Their bytes are interleaved into groups once, and shared by the channels of a band. Any features
may share a step, so they are matched such that no 16-bit lane can saturate.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, Stage, inlined
from sparse8.kernels.compiler.pointers import Bytes, Ints, Longs, Shorts, local
from sparse8.kernels.compiler.vector import broadcast, load, registers, store
from sparse8.kernels.constants import LANES, SATURATES, STREAMS, STRIP, WIDE
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.simd_dispatch import dot_acc16, dot_small, interleave, zeros
from sparse8.kernels.layouts.base import KernelOption
from sparse8.kernels.layouts.packing.channel_interleaving import merge_bands
from sparse8.kernels.layouts.packing.int16_accumulation import match_acc16_steps, zero_corrections
from sparse8.kernels.layouts.packing.sliced_ellpack import (
    RUN_HEAD,
    EllpackRecord,
    SlicedEllpack,
    Steps,
    chunk_features,
    cut_at_chunks,
    steps_of,
)
from sparse8.kernels.layouts.packing.weight_groups import Groups
from sparse8.kernels.stages import input_panels, panel_output, row_output
from sparse8.spec.values import Array

HEIGHTS = 1, 2, 4, 8
_TALL_REGISTERS = -(-HEIGHTS[-1] // LANES)
_TALL_LANES = _TALL_REGISTERS * LANES
#: The registers that hold sums, and the most channels that share one interleaving.
_TOTALS, _DEEPEST = 4 * STREAMS, 4
#: A column is the feature's offset in the narrowest panel, so that a load can scale it to any.
_STRIDE = 16
#: A tile's rows, and the bytes that each feature has in its panel.
_TILES = {_STRIDE: _STRIDE, WIDE // 2: WIDE, WIDE: WIDE}


class Gathered(SlicedEllpack):
    def __init__(self, groups: Groups, height: int) -> None:
        chunk = chunk_features(groups.in_features, WIDE)
        super().__init__(_in_fours(_columns(groups, height), chunk), 1, chunk, stride=_STRIDE)
        self._corrections = zero_corrections(groups.channels)

    def kernel_options(self) -> Iterator[KernelOption]:
        height, depth = self.height, min(self.height, _DEEPEST)
        if height > 1:
            step = 3.5 + _TALL_REGISTERS * ISA.small_dot_cycles
            cycles = self._cycles(1, step, step)
            stages = input_panels.by_feature[_STRIDE], _one_row, row_output.finish
            yield KernelOption(1, *stages, cycles, self._corrections, panel_rows=_STRIDE)
        for tile in _tiles(depth):
            interleaving = (3.5 if tile == _TILES[tile] else 2.5) * height / depth
            dots = height * (ISA.weight_cycles / 2 + tile / LANES * ISA.small_dot_cycles)
            cycles = self._cycles(tile, interleaving + dots, interleaving + 0.8 * dots)
            stages = (
                input_panels.by_feature[_TILES[tile]],
                _gathered(tile, depth),
                panel_output.finish,
            )
            yield KernelOption(tile, *stages, cycles, self._corrections, panel_rows=_TILES[tile])

    def _features(self, columns: Array) -> Array:
        return columns // _STRIDE


def _columns(groups: Groups, height: int) -> Steps:
    """Each band's features that it has a weight for, each with a byte for every channel."""
    bands = merge_bands(groups, height)
    most = 4 * len(bands.weights) + 1
    starts = np.empty_like(bands.starts)
    features, weights = np.empty((most, 1), np.int32), np.empty((most, height), np.int8)
    source = bands.starts, bands.windows, bands.weights, len(starts) - 1, height
    count = _list_columns.call(*source, starts, features, weights)
    return Steps(starts, features[:count], weights[:count], unit=1)


def _in_fours(columns: Steps, chunk: int) -> Steps:
    pieces = cut_at_chunks(columns, chunk)
    order, acc16 = match_acc16_steps(columns.weights, 1, pieces.firsts, pieces.lengths)
    # A column with no partner shares its 16-bit lane with zeros.
    slots = 2 * pieces.lengths - acc16 if SATURATES else pieces.lengths
    targets = np.append(0, np.cumsum(-(-slots // 4)))
    height = columns.weights.shape[1]
    features = np.empty((targets[-1], 4), np.int32)
    weights = np.zeros((targets[-1], height), np.int32)
    _place_columns.call(
        *(columns.places, columns.weights, height, len(slots), pieces.firsts, pieces.lengths),
        *(order, acc16, targets, features, weights),
    )
    first_pieces = np.searchsorted(pieces.channels, height * np.arange(len(columns.starts)))
    return Steps(targets[first_pieces], features, weights, unit=1)


@Kernel
def _list_columns(
    band_starts: Longs,
    windows: Ints,
    source: Bytes,
    bands: int,
    height: int,
    starts: Longs,
    features: Ints,
    weights: Bytes,
) -> int:
    count = 0
    for band in range(bands):
        starts[band] = count
        for step in range(band_starts[band], band_starts[band + 1]):
            for place in range(4):
                used = 0
                for channel in range(height):
                    weight = source[4 * (step * height + channel) + place]
                    weights[count * height + channel] = weight
                    used |= weight
                features[count] = 4 * windows[step] + place
                count += used != 0
    starts[bands] = count
    return count


@Kernel
def _place_columns(
    source_features: Ints,
    source: Bytes,
    height: int,
    pieces: int,
    firsts: Longs,
    lengths: Longs,
    order: Ints,
    acc16: Longs,
    targets: Longs,
    features: Ints,
    weights: Bytes,
) -> None:
    for piece in range(pieces):
        slot = 4 * targets[piece]
        for spare in range(slot, 4 * targets[piece + 1]):
            features[spare] = source_features[firsts[piece]]
        for at in range(lengths[piece]):
            column = np.int64(order[firsts[piece] + at])
            features[slot] = source_features[column]
            target = weights + ((slot & -4) * height + (slot & 3))
            for channel in range(height):
                target[4 * channel] = source[column * height + channel]
            slot += 2 if SATURATES and at >= acc16[piece] else 1


@Stage
def _one_row(
    record: EllpackRecord,
    panel: Bytes,
    pitch: int,
    rows: int,
    first: int,
    channels: int,
    sums: Ints,
) -> int:
    """A channel in each lane. Lanes past the band are masked."""
    layout = record[0]
    weights, columns, height = layout.weights, layout.columns, layout.height
    in_band = local(np.int32, _TALL_LANES)
    for lane in range(_TALL_LANES):
        in_band[lane] = -(lane < height)
    for at in range(0, channels, LANES):
        store(sums + at, zeros())
    for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
        run = layout.runs + index * (RUN_HEAD + 1)
        x = panel + run[0] * _STRIDE
        totals = registers(zeros(), _TALL_REGISTERS)
        start, _, end = steps_of(run, 1)
        for step in range(start, end):
            at = columns + 4 * step
            group = np.int32(x[at[0]] | x[at[1]] << 8 | x[at[2]] << 16 | x[at[3]] << 24)
            for part in range(_TALL_REGISTERS):
                weight = load(weights + (step * height + part * LANES), LANES)
                totals[part] = dot_small(totals[part], broadcast(group, LANES), weight)
        for part in range(_TALL_REGISTERS):
            target = sums + (run[RUN_HEAD] + part * LANES)
            kept = totals[part] & load(in_band + part * LANES, LANES)
            store(target, load(target, LANES) + kept)
    return 0


@inlined
def _line(chunk: Bytes, features: Shorts, index: int, span: int) -> Bytes:
    return chunk + int(np.int64(features[index])) * (span // _STRIDE)


def _tiles(depth: int) -> list[int]:
    return [tile for tile in _TILES if depth * tile // LANES <= _TOTALS]


@cache
def _gathered(tile: int, depth: int) -> Stage:
    """`depth` channels of a band at a time share the work of interleaving four features."""
    width, span = tile // LANES, _TILES[tile]
    count, interleaved = depth * width, span // LANES

    def gathered(
        record: EllpackRecord,
        panel: Bytes,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, columns, height = layout.weights, layout.columns, layout.height
        x, y = registers(zeros(), interleaved), registers(zeros(), interleaved)
        for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
            run = layout.runs + index * (RUN_HEAD + 1)
            chunk = panel + run[0] * span
            start, acc32, end = steps_of(run, 1)
            for top in range(0, height, depth):
                target = sums + (run[RUN_HEAD] + top) * tile
                totals = registers(zeros(), count)
                if run[0]:
                    for at in range(count):
                        totals[at] = load(target + at * LANES, LANES)
                features, values = columns + 4 * start, weights + (start * height + top)
                for _ in range((acc32 - start) >> 1 if SATURATES else 0):
                    interleave(
                        x,
                        load(_line(chunk, features, 0, span), span),
                        load(_line(chunk, features, 1, span), span),
                        load(_line(chunk, features, 2, span), span),
                        load(_line(chunk, features, 3, span), span),
                    )
                    interleave(
                        y,
                        load(_line(chunk, features, 4, span), span),
                        load(_line(chunk, features, 5, span), span),
                        load(_line(chunk, features, 6, span), span),
                        load(_line(chunk, features, 7, span), span),
                    )
                    for channel in range(depth):
                        for_x = broadcast(values[channel], LANES)
                        for_y = broadcast(values[height + channel], LANES)
                        for part in range(width):
                            at = channel * width + part
                            totals[at] = dot_acc16(totals[at], x[part], for_x, y[part], for_y)
                    features, values = features + 8, values + 2 * height
                for _ in range(end - acc32):
                    interleave(
                        x,
                        load(_line(chunk, features, 0, span), span),
                        load(_line(chunk, features, 1, span), span),
                        load(_line(chunk, features, 2, span), span),
                        load(_line(chunk, features, 3, span), span),
                    )
                    for channel in range(depth):
                        weight = broadcast(values[channel], LANES)
                        for part in range(width):
                            at = channel * width + part
                            totals[at] = dot_small(totals[at], x[part], weight)
                    features, values = features + 4, values + height
                for at in range(count):
                    store(target + at * LANES, totals[at])
        return 0

    return Stage(gathered)


#: Made at import, so that warming up compiles them.
_MULTIPLIES = [_gathered(tile, depth) for depth in (1, 2, _DEEPEST) for tile in _tiles(depth)]
