"""A channel in each lane, and all lanes share their input: for layers that are hardly sparse.

It stores every group but those that are zero throughout a band.
"""

from collections.abc import Iterator

from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.compiler.memory import (
    Ints,
    Longs,
    Struct,
)
from sparse8.kernels.compiler.vector import broadcast, load, registers, store
from sparse8.kernels.cpu import ISA
from sparse8.kernels.cpu.lanes import dot, zeros
from sparse8.kernels.layouts.bands import merge_bands
from sparse8.kernels.layouts.groups import Groups
from sparse8.kernels.layouts.layout import Layout, Offer, with_reading
from sparse8.kernels.records import (
    LANES,
    MAX_TILE,
    STREAMS,
    SUMS_PITCH,
)
from sparse8.kernels.stages import panels, row_output
from sparse8.spec.values import Array

_HEIGHT = STREAMS * LANES


class _DenseRecord(Struct):
    starts: Longs
    windows: Ints
    weights: Ints


class Dense(Layout):
    def __init__(self, groups: Groups) -> None:
        bands = self._bands = merge_bands(groups, _HEIGHT)
        self.record = _DenseRecord.new(
            starts=bands.starts, windows=bands.windows, weights=bands.weights
        )

    def offers(self) -> Iterator[Offer]:
        weights = self._bands.weights
        for tile in (1, 4, 8, 16, MAX_TILE):
            depth = min(tile, 4)
            hidden = ISA.bound_by_loads and depth > 1  # behind the dot products that share a load
            step = STREAMS * tile * (ISA.dot_cycles + (0 if hidden else ISA.weight_cycles / depth))
            # Wider tiles read the weights less often.
            step *= 1 + 0.2 / tile
            cycles = with_reading(len(weights) * step, weights)
            yield Offer(tile, panels.plain, MULTIPLIES[depth], row_output.finish, cycles)

    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        return self._bands.unpack(first, last)

    @property
    def nbytes(self) -> int:
        return self._bands.nbytes


def _dense(depth: int) -> Stage:
    count = depth * STREAMS

    def dense(
        record: _DenseRecord,
        panel: Ints,
        pitch: int,
        rows: int,
        first: int,
        channels: int,
        sums: Ints,
    ) -> int:
        layout = record[0]
        weights, windows = layout.weights, layout.windows
        starts = layout.starts + first // _HEIGHT
        for band in range(channels // _HEIGHT):
            for top in range(0, rows, depth):
                totals = registers(zeros(), count)
                for step in range(starts[band], starts[band + 1]):
                    for row in range(depth):
                        x = broadcast((panel + (top + row) * (pitch >> 2))[windows[step]], LANES)
                        for part in range(STREAMS):
                            weight = load(weights + (step * STREAMS + part) * LANES, LANES)
                            at = row * STREAMS + part
                            totals[at] = dot(totals[at], x, weight)
                for row in range(depth):
                    target = sums + ((top + row) * SUMS_PITCH + band * _HEIGHT)
                    for part in range(STREAMS):
                        store(target + part * LANES, totals[row * STREAMS + part])
        return 0

    return Stage(dense)


MULTIPLIES = {depth: _dense(depth) for depth in (1, 4)}
