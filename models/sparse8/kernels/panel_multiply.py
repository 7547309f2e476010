"""Multiplies with a row in each lane, into `sums[channel][row]`."""

import numpy as np

from sparse8.kernels.isa.lanes import dot, interleave, spread, zeros
from sparse8.kernels.isa.memory import Bytes, Ints, retyped, settled
from sparse8.kernels.isa.vector import load, registers, store
from sparse8.kernels.jit import Stage
from sparse8.kernels.panel_layout import RUN_HEAD, column_at, steps_of
from sparse8.kernels.prepare import FEATURE_TILES, GROUP_TILES
from sparse8.kernels.records import GROUPED_STREAMS, LANES, STREAMS, STRIP, Pass


def _grouped(tile: int) -> Stage:
    width = tile // LANES
    count = GROUPED_STREAMS * width

    def grouped(
        plan: Pass, panel: Bytes, pitch: int, rows: int, first: int, channels: int, sums: Ints
    ) -> int:
        layout = plan[0]
        weights, columns = layout.weights, layout.columns
        weight = registers(zeros(), GROUPED_STREAMS)
        for index in range(layout.starts[first // STRIP], layout.starts[first // STRIP + 1]):
            run = layout.runs + index * (RUN_HEAD + GROUPED_STREAMS)
            chunk = panel + run[0] * tile
            totals = registers(zeros(), count)
            if run[0]:
                for at in range(count):
                    source = sums + run[RUN_HEAD + at // width] * tile
                    totals[at] = load(source + at % width * LANES, LANES)
            for step in steps_of(run, GROUPED_STREAMS):
                spread(weight, weights + step * GROUPED_STREAMS, GROUPED_STREAMS)
                places = columns + step * GROUPED_STREAMS
                for stream in range(GROUPED_STREAMS):
                    x = retyped(chunk + column_at(places, stream) * width, np.int32)
                    if width > 2:
                        x = settled(x)
                    for part in range(width):
                        at = stream * width + part
                        totals[at] = dot(totals[at], load(x + part * LANES, LANES), weight[stream])
            for stream in range(GROUPED_STREAMS):
                target = sums + run[RUN_HEAD + stream] * tile
                for part in range(width):
                    store(target + part * LANES, totals[stream * width + part])
        return 0

    return Stage(grouped)


def _gathered(tile: int, depth: int) -> Stage:
    """`depth` channels of a band at a time share the work of interleaving four features."""
    width = tile // LANES
    count = depth * width

    def gathered(
        plan: Pass, panel: Bytes, pitch: int, rows: int, first: int, channels: int, sums: Ints
    ) -> int:
        layout = plan[0]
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


def shared_depth(tile: int) -> int:
    """How many channels of a tall band the registers hold at once."""
    return min(4, 4 * STREAMS * LANES // tile)


grouped = {tile: _grouped(tile) for tile in GROUP_TILES}
scattered = {tile: _gathered(tile, 1) for tile in FEATURE_TILES}
tall = {tile: _gathered(tile, shared_depth(tile)) for tile in FEATURE_TILES}
