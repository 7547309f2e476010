"""Multiplies with a channel in each lane, from a plain panel into `sums[row][channel]`."""

import numpy as np

from sparse8.kernels.isa.lanes import dot, pick, zeros
from sparse8.kernels.isa.memory import Bytes, Ints, local
from sparse8.kernels.isa.vector import broadcast, convert, load, registers, store
from sparse8.kernels.jit import Stage
from sparse8.kernels.lane_layout import DENSE_HEIGHT, UNROLL, WINDOW_STEPS
from sparse8.kernels.panel_layout import RUN_HEAD, TALLEST, steps_of
from sparse8.kernels.records import LANES, STREAMS, STRIP, SUMS_PITCH, Pass

_TALL_REGISTERS = -(-TALLEST // LANES)
_TALL_LANES = _TALL_REGISTERS * LANES


def _windowed(tile: int) -> Stage:
    # Independent chains of sums hide the latency of `dot`, while there are registers for them.
    chains = UNROLL if tile <= STREAMS else 1
    count = chains * tile

    def windowed(
        plan: Pass, panel: Ints, pitch: int, rows: int, first: int, channels: int, sums: Ints
    ) -> int:
        layout = plan[0]
        weights, picks, windows = layout.weights, layout.picks, layout.windows
        starts, order = layout.starts + first // LANES, layout.order + first
        lanes = local(np.int32, LANES)
        # Picking each step's input a turn early takes the permutes off the critical path.
        x = registers(zeros(), count)
        step = starts[0]
        for at in range(count):
            indices = convert(load(picks + (step + at // tile) * LANES, LANES), np.int32)
            x[at] = pick(panel + at % tile * (pitch >> 2) + windows[step + at // tile], indices)
        for band in range(channels // LANES):
            totals = registers(zeros(), count)
            end = starts[band + 1]
            while step < end:
                for chain in range(chains):
                    weight = load(weights + (step + chain) * LANES, LANES)
                    indices = convert(
                        load(picks + (step + chain + chains) * LANES, LANES), np.int32
                    )
                    window = panel + windows[step + chains + (chain & -WINDOW_STEPS)]
                    for row in range(tile):
                        at = chain * tile + row
                        totals[at] = dot(totals[at], x[at], weight)
                        x[at] = pick(window + row * (pitch >> 2), indices)
                step += chains
            for row in range(tile):
                total = totals[row]
                for chain in range(1, chains):
                    total = total + totals[chain * tile + row]
                target = sums + row * SUMS_PITCH
                if layout.is_sorted:
                    store(lanes, total)
                    for lane in range(LANES):
                        target[order[band * LANES + lane]] = lanes[lane]
                else:
                    store(target + band * LANES, total)
        return 0

    return Stage(windowed)


def _dense(depth: int) -> Stage:
    count = depth * STREAMS

    def dense(
        plan: Pass, panel: Ints, pitch: int, rows: int, first: int, channels: int, sums: Ints
    ) -> int:
        layout = plan[0]
        weights, windows = layout.weights, layout.windows
        starts = layout.starts + first // DENSE_HEIGHT
        for band in range(channels // DENSE_HEIGHT):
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
                    target = sums + ((top + row) * SUMS_PITCH + band * DENSE_HEIGHT)
                    for part in range(STREAMS):
                        store(target + part * LANES, totals[row * STREAMS + part])
        return 0

    return Stage(dense)


windowed = {tile: _windowed(tile) for tile in (1, 2, 4)}
dense = {depth: _dense(depth) for depth in (1, 4)}


@Stage
def gathered(
    plan: Pass, panel: Bytes, pitch: int, rows: int, first: int, channels: int, sums: Ints
) -> int:
    """One row against a gathered layout with bands of 4 or 8. Lanes past the band are masked."""
    layout = plan[0]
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
