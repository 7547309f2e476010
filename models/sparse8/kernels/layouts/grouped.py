"""For many rows and blocks four weights wide. A lane is a row. A step has a group for each band.

    band a: the group's place, w w w w | band b: the group's place, w w w w

A band is one channel, or two or four that share their places and so their loads of the panel. A
place is the group's byte offset in a panel that is one register wide.
"""

from collections.abc import Iterator

import numpy as np

from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.compiler.pointers import Bytes, Ints, local, retyped, settled
from sparse8.kernels.compiler.vector import broadcast, load, registers, store
from sparse8.kernels.constants import (
    GROUPED_STREAMS,
    GROUPED_TILE,
    LANES,
    MAX_TILE,
    SATURATES,
    STRIP,
)
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.simd_dispatch import dot, dot_acc16, first_lanes, gather, spread, zeros
from sparse8.kernels.layouts.base import KernelOption
from sparse8.kernels.layouts.packing.channel_interleaving import merge_bands
from sparse8.kernels.layouts.packing.sliced_ellpack import (
    RUN_HEAD,
    EllpackRecord,
    SlicedEllpack,
    Steps,
    chunk_features,
    column_at,
    steps_of,
)
from sparse8.kernels.layouts.packing.weight_groups import Groups
from sparse8.kernels.stages import input_panels, panel_output, row_output
from sparse8.spec.values import Array

HEIGHTS = 1, 2, 4
#: The registers that hold sums. Where there is room, a last tile may be one register wider.
_TOTALS = GROUPED_STREAMS * (GROUPED_TILE // LANES + (not ISA.bound_by_loads))
#: What it costs that tile that a chunk of its panel overfills the cache.
_OVERFILLED = 1.08
_GATHER_CYCLES = 0.6


class Grouped(SlicedEllpack):
    def __init__(self, groups: Groups, height: int = 1) -> None:
        bands = merge_bands(groups, height)
        steps = Steps(bands.starts, bands.windows[:, None], bands.weights, unit=4)
        chunk = chunk_features(groups.in_features, GROUPED_TILE)
        super().__init__(steps, _streams(height), chunk, stride=4 * LANES)

    def kernel_options(self) -> Iterator[KernelOption]:
        streams = _streams(self.height)
        for tile, multiply in MULTIPLIES[self.height].items():
            dots = ISA.weight_cycles + tile / LANES * ISA.dot_cycles
            acc16_dots = ISA.weight_cycles / 2 + tile / LANES * ISA.small_dot_cycles
            shared_loads = ISA.shared_load_cycles * (1 - 1 / self.height) * tile / LANES
            step = streams * self.height * (dots - shared_loads)
            acc16 = streams * self.height * (acc16_dots - shared_loads)
            cycles = self._cycles(tile, step, acc16) * (_OVERFILLED if tile > GROUPED_TILE else 1)
            yield KernelOption(
                tile,
                input_panels.by_group,
                multiply,
                panel_output.finish,
                cycles,
                self._corrections,
            )
        lines = streams * self.height
        step = streams * _GATHER_CYCLES + lines / LANES * (ISA.weight_cycles + ISA.dot_cycles)
        cycles = self._cycles(4 * LANES // self.height, step, step)
        one_row = _ONE_ROW[self.height]
        yield KernelOption(
            1, input_panels.repeated, one_row, row_output.finish, cycles, panel_rows=LANES
        )

    def _features(self, columns: Array) -> Array:
        return np.asarray(columns // LANES + np.arange(4))


def _streams(height: int) -> int:
    return max(1, GROUPED_STREAMS // height)


def _grouped(tile: int, height: int) -> Stage:
    width, streams = tile // LANES, _streams(height)
    lines = streams * height
    count = lines * width

    def grouped(
        record: EllpackRecord,
        panel: Bytes,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, columns = layout.weights, layout.columns
        weight = registers(zeros(), lines)
        for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
            run = layout.runs + index * (RUN_HEAD + streams)
            chunk = panel + run[0] * tile
            start, acc32, end = steps_of(run, streams)
            totals = registers(zeros(), count)
            if run[0]:
                for line in range(lines):
                    source = sums + (run[RUN_HEAD + line // height] + line % height) * tile
                    for part in range(width):
                        totals[line * width + part] = load(source + part * LANES, LANES)
            places, values = columns + start * streams, weights + start * lines
            for _ in range((acc32 - start) >> 1 if SATURATES else 0):
                for stream in range(streams):
                    x = retyped(chunk + places[stream] * width, np.int32)
                    y = retyped(chunk + places[streams + stream] * width, np.int32)
                    # A band's channels use each load in turn, which keeps the sums from spilling.
                    for part in range(width):
                        from_x = load(x + part * LANES, LANES)
                        from_y = load(y + part * LANES, LANES)
                        for line in range(stream * height, (stream + 1) * height):
                            at = line * width + part
                            for_x = broadcast(values[line], LANES)
                            for_y = broadcast(values[lines + line], LANES)
                            totals[at] = dot_acc16(totals[at], from_x, for_x, from_y, for_y)
                places, values = places + 2 * streams, values + 2 * lines
            for _ in range(end - acc32):
                spread(weight, values, lines)
                for line in range(lines):
                    x = retyped(chunk + column_at(places, line // height) * width, np.int32)
                    if width > 2:
                        x = settled(x)
                    for part in range(width):
                        at = line * width + part
                        totals[at] = dot(totals[at], load(x + part * LANES, LANES), weight[line])
                places, values = places + streams, values + lines
            for line in range(lines):
                target = sums + (run[RUN_HEAD + line // height] + line % height) * tile
                for part in range(width):
                    store(target + part * LANES, totals[line * width + part])
        return 0

    return Stage(grouped)


def _one_row(height: int) -> Stage:
    """For a layer with no room for a second layout. The lanes take a run's groups in turn."""
    streams = _streams(height)
    lines = streams * height

    def one_row(
        record: EllpackRecord,
        panel: Bytes,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        lanes = local(np.int32, LANES)
        for at in range(0, channels, LANES):
            store(sums + at, zeros())
        for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
            run = layout.runs + index * (RUN_HEAD + streams)
            chunk = panel + run[0] * LANES
            start, _, end = steps_of(run, streams)
            places, values = layout.columns + start * streams, layout.weights + start * lines
            left, total = (end - start) * lines, zeros()
            while left > LANES:
                total = dot(total, gather(chunk, places, height), load(values, LANES))
                places, values, left = places + LANES // height, values + LANES, left - LANES
            weights = first_lanes(load(values, LANES), left)
            store(lanes, dot(total, gather(chunk, places, height), weights))
            for line in range(lines):
                channel_sum = 0
                for lane in range(line, LANES, lines):
                    channel_sum += lanes[lane]
                sums[run[RUN_HEAD + line // height] + line % height] += channel_sum
        return 0

    return Stage(one_row)


_ONE_ROW = {height: _one_row(height) for height in HEIGHTS}
MULTIPLIES = {
    height: {
        tile: _grouped(tile, height)
        for tile in range(LANES, MAX_TILE + 1, LANES)
        if _streams(height) * height * tile // LANES <= _TOTALS
    }
    for height in HEIGHTS
}
