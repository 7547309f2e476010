"""A row in each lane, for many rows. A step has, for each of a few channels, one group.

    channel a: the group's place, w w w w | channel b: the group's place, w w w w

A place is the group's byte offset in a panel that is one register wide.
"""

from collections.abc import Iterator

import numpy as np

from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.compiler.memory import (
    Bytes,
    Ints,
    retyped,
    settled,
)
from sparse8.kernels.compiler.vector import load, registers, store
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.lanes import dot, spread, zeros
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
    GROUPED_STREAMS,
    GROUPED_TILE,
    LANES,
    STRIP,
)
from sparse8.kernels.stages import panel_output, panels
from sparse8.spec.values import Array


class Grouped(RunLayout):
    def __init__(self, groups: Groups) -> None:
        steps = Steps(groups.starts, groups.indices[:, None], groups.weights[:, None], unit=4)
        chunk = chunk_features(groups.in_features, GROUPED_TILE)
        super().__init__(steps, GROUPED_STREAMS, chunk, stride=4 * LANES)

    def offers(self) -> Iterator[Offer]:
        for tile, multiply in MULTIPLIES.items():
            step = GROUPED_STREAMS * (ISA.weight_cycles + tile / LANES * ISA.dot_cycles)
            cycles = self._cycles(tile, step)
            yield Offer(tile, panels.by_group, multiply, panel_output.finish, cycles)

    def _features(self, columns: Array) -> Array:
        return np.asarray(columns // LANES + np.arange(4))


def _grouped(tile: int) -> Stage:
    width = tile // LANES
    count = GROUPED_STREAMS * width

    def grouped(
        record: RunsRecord,
        panel: Bytes,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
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


MULTIPLIES = {tile: _grouped(tile) for tile in panels.GROUP_TILES}
