"""A row in each lane, for blocks narrower than a group. A step names any four features.

    features 3 9 10 31 | channel a: w w w w | channel a + 1: w w w w | ...

Their bytes are interleaved into groups once, and shared by the channels of a band.
"""

from collections.abc import Iterator

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, Stage
from sparse8.kernels.compiler.memory import (
    Bytes,
    Ints,
    Longs,
    local,
)
from sparse8.kernels.compiler.vector import broadcast, load, registers, store
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.lanes import dot, interleave, spread, zeros
from sparse8.kernels.layouts.bands import merge_bands
from sparse8.kernels.layouts.groups import Groups
from sparse8.kernels.layouts.layout import Offer
from sparse8.kernels.layouts.runs import (
    RUN_HEAD,
    RunLayout,
    RunsRecord,
    Steps,
    chunk_features,
    column_at,
    steps_of,
)
from sparse8.kernels.records import (
    LANES,
    STREAMS,
    STRIP,
    WIDE,
)
from sparse8.kernels.stages import panel_output, panels, row_output
from sparse8.spec.values import Array

_TALLEST = 8
_TALL_REGISTERS = -(-_TALLEST // LANES)
_TALL_LANES = _TALL_REGISTERS * LANES


class Gathered(RunLayout):
    def __init__(self, groups: Groups, height: int) -> None:
        chunk = chunk_features(groups.in_features, WIDE)
        bands = merge_bands(groups, height)
        starts = np.empty_like(bands.starts)
        features = np.empty((len(bands.windows), 4), np.int32)
        weights = np.zeros_like(bands.weights)
        _squeeze.call(
            *(bands.starts, bands.windows, bands.weights, len(starts) - 1, height, chunk),
            *(starts, features, weights),
        )
        super().__init__(Steps(starts, features, weights, unit=1), 1, chunk, stride=1)

    def offers(self) -> Iterator[Offer]:
        height = self.height
        if height > 1:
            step = 4.5 + _TALL_REGISTERS * ISA.dot_cycles
            yield Offer(1, panels.plain, _one_row, row_output.finish, self._cycles(1, step))
        for tile, multiply in (_TALL if height > 1 else _SINGLE).items():
            interleaving = 3.5 * height / min(height, _shared_depth(tile))
            step = interleaving + height * (ISA.weight_cycles + tile / LANES * ISA.dot_cycles)
            cycles = self._cycles(tile, step)
            yield Offer(tile, panels.by_feature[tile], multiply, panel_output.finish, cycles)

    def _features(self, columns: Array) -> Array:
        return columns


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


@Stage
def _one_row(
    record: RunsRecord, panel: Bytes, pitch: int, rows: int, first: int, channels: int, sums: Ints
) -> int:
    """One row against a gathered layout with bands of 4 or 8. Lanes past the band are masked."""
    layout = record[0]
    weights, columns, height = layout.weights, layout.columns, layout.height
    in_band = local(np.int32, _TALL_LANES)
    for lane in range(_TALL_LANES):
        in_band[lane] = -(lane < height)
    for at in range(0, channels, LANES):
        store(sums + at, zeros())
    for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
        run = layout.runs + index * (RUN_HEAD + 1)
        x = panel + run[0]
        totals = registers(zeros(), _TALL_REGISTERS)
        for step in steps_of(run, 1):
            at = columns + 4 * step
            group = np.int32(x[at[0]] | x[at[1]] << 8 | x[at[2]] << 16 | x[at[3]] << 24)
            for part in range(_TALL_REGISTERS):
                weight = load(weights + (step * height + part * LANES), LANES)
                totals[part] = dot(totals[part], broadcast(group, LANES), weight)
        for part in range(_TALL_REGISTERS):
            target = sums + (run[RUN_HEAD] + part * LANES)
            store(
                target, load(target, LANES) + (totals[part] & load(in_band + part * LANES, LANES))
            )
    return 0


def _gathered(tile: int, depth: int) -> Stage:
    """`depth` channels of a band at a time share the work of interleaving four features."""
    width = tile // LANES
    count = depth * width

    def gathered(
        record: RunsRecord,
        panel: Bytes,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, columns, height = layout.weights, layout.columns, layout.height
        x, weight = registers(zeros(), width), registers(zeros(), depth)
        for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
            run = layout.runs + index * (RUN_HEAD + 1)
            chunk = panel + run[0] * tile
            for top in range(0, height, depth):
                target = sums + (run[RUN_HEAD] + top) * tile
                totals = registers(zeros(), count)
                if run[0]:
                    for at in range(count):
                        totals[at] = load(target + at * LANES, LANES)
                for step in steps_of(run, 1):
                    features = columns + 4 * step
                    interleave(
                        x,
                        load(chunk + column_at(features, 0) * tile, tile),
                        load(chunk + column_at(features, 1) * tile, tile),
                        load(chunk + column_at(features, 2) * tile, tile),
                        load(chunk + column_at(features, 3) * tile, tile),
                    )
                    spread(weight, weights + (step * height + top), depth)
                    for channel in range(depth):
                        for part in range(width):
                            at = channel * width + part
                            totals[at] = dot(totals[at], x[part], weight[channel])
                for at in range(count):
                    store(target + at * LANES, totals[at])
        return 0

    return Stage(gathered)


def _shared_depth(tile: int) -> int:
    """How many channels of a tall band the registers hold at once."""
    return min(4, 4 * STREAMS * LANES // tile)


_SINGLE = {tile: _gathered(tile, 1) for tile in panels.FEATURE_TILES}
_TALL = {tile: _gathered(tile, _shared_depth(tile)) for tile in panels.FEATURE_TILES}
