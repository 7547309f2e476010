"""Chooses a layer's layouts, and the passes for each row count, from estimated cycles.

Every choice gives the same result; only the speed differs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from sparse8.kernels import lane_layout, lane_multiply, panel_layout, panel_multiply, prepare
from sparse8.kernels.groups import Groups
from sparse8.kernels.isa import ISA
from sparse8.kernels.jit import Stage
from sparse8.kernels.lane_layout import LaneLayout
from sparse8.kernels.panel_layout import PanelLayout
from sparse8.kernels.records import GROUPED_STREAMS, LANES, MAX_TILE, STREAMS

Layout = LaneLayout | PanelLayout
Packer = Callable[[Groups], Layout]

#: How fast weights arrive from the outer caches.
_BYTES_A_CYCLE = 20
#: For each sum that a sorted layout puts back in its place.
_UNSORTING_CYCLES = 1.0
_SAMPLES, _SAMPLE_CHANNELS = 4, 64


class Option(NamedTuple):
    """A pass that a layout offers."""

    rows: int
    prepare: Stage
    multiply: Stage
    cycles: float


def options(layout: Layout) -> list[Option]:
    if isinstance(layout, LaneLayout):
        found = _windowed(layout) if layout.picks.size else _dense(layout)
    else:
        found = _grouped(layout) if layout.columns.shape[2] == 1 else _gathered(layout)
    reading = layout.weights.nbytes / _BYTES_A_CYCLE
    unsorting = _UNSORTING_CYCLES * layout.order.size if isinstance(layout, LaneLayout) else 0
    # Reading hides most of the arithmetic, but not all: the narrower pass must still win.
    return [
        o._replace(cycles=max(o.cycles, reading + o.cycles / 10) + o.rows * unsorting)
        for o in found
    ]


def _windowed(layout: LaneLayout) -> Iterator[Option]:
    for tile, multiply in lane_multiply.windowed.items():
        step = 2 * ISA.weight_cycles + tile * (ISA.pick_cycles + ISA.dot_cycles)
        yield Option(tile, prepare.plain, multiply, len(layout.weights) * step)


def _dense(layout: LaneLayout) -> Iterator[Option]:
    for tile in (1, 4, 8, 16, MAX_TILE):
        depth = min(tile, 4)
        hidden = ISA.bound_by_loads and depth > 1  # behind the dot products that share a load
        step = STREAMS * tile * (ISA.dot_cycles + (0 if hidden else ISA.weight_cycles / depth))
        # Wider tiles read the weights less often.
        step *= 1 + 0.2 / tile
        yield Option(tile, prepare.plain, lane_multiply.dense[depth], len(layout.weights) * step)


def _panel_cycles(layout: PanelLayout, tile: int, step: float) -> float:
    """The steps, plus each run's sums moving in and out of registers."""
    channels: int = layout.weights.shape[1] * layout.height
    return len(layout.weights) * step + len(layout.runs) * (4 + 2 * channels * tile / LANES)


def _grouped(layout: PanelLayout) -> Iterator[Option]:
    for tile, multiply in panel_multiply.grouped.items():
        step = GROUPED_STREAMS * (ISA.weight_cycles + tile / LANES * ISA.dot_cycles)
        yield Option(tile, prepare.by_group, multiply, _panel_cycles(layout, tile, step))


def _gathered(layout: PanelLayout) -> Iterator[Option]:
    height = layout.height
    if height > 1:
        step = 4.5 + -(-panel_layout.TALLEST // LANES) * ISA.dot_cycles
        yield Option(1, prepare.plain, lane_multiply.gathered, _panel_cycles(layout, 1, step))
    for tile, multiply in (panel_multiply.tall if height > 1 else panel_multiply.scattered).items():
        interleaving = 3.5 * height / min(height, panel_multiply.shared_depth(tile))
        step = interleaving + height * (ISA.weight_cycles + tile / LANES * ISA.dot_cycles)
        yield Option(tile, prepare.by_feature[tile], multiply, _panel_cycles(layout, tile, step))


def packers(in_features: int) -> dict[str, Packer]:
    gathered = partial(panel_layout.gathered, in_features=in_features)
    return {
        "dense": lane_layout.dense,
        "windowed": lane_layout.windowed,
        "sorted": partial(lane_layout.windowed, by_length=True),
        "grouped": partial(panel_layout.grouped, in_features=in_features),
        **{f"gathered{height}": partial(gathered, height=height) for height in (1, 4, 8)},
    }


def choose_layouts(groups: Groups, in_features: int) -> list[str]:
    """The best layout for many rows and, if it pays, another for one. Tried on a sample."""
    sample = groups.sample(_SAMPLES, _SAMPLE_CHANNELS)
    candidates = packers(in_features)
    if sample.fill() > 0.7:
        # Gathering features pays only where groups are mostly zeros.
        candidates = {name: each for name, each in candidates.items() if "gathered" not in name}
    offers = {name: options(pack(sample)) for name, pack in candidates.items()}
    per_row = {name: min(o.cycles / o.rows for o in offer) for name, offer in offers.items()}
    one_row = {name: min(o.cycles for o in offer) for name, offer in offers.items()}
    many, few = min(per_row, key=per_row.__getitem__), min(one_row, key=one_row.__getitem__)
    # A second layout costs memory, so it must gain much on a first that has a one-row pass too.
    gain = 1.75 if any(option.rows == 1 for option in offers[many]) else 1.15
    return [many, few] if one_row[few] * gain < one_row[many] else [many]


def schedule(offered: list[Option], overhead: float) -> tuple[list[int], list[float]]:
    """For 0 to MAX_TILE + 1 rows left: the pass to run next, and the cycles of all that are left.

    `overhead` is what each pass costs besides its multiply.
    """
    chosen, cycles = [0], [0.0]
    for rows in range(1, MAX_TILE + 1):
        totals = [o.cycles + overhead + cycles[max(0, rows - o.rows)] for o in offered]
        # Of equal plans, prefer the one that starts with the widest pass.
        best = min(range(len(offered)), key=lambda at: (round(totals[at]), -offered[at].rows))
        chosen.append(best)
        cycles.append(totals[best])
    per_row = [(o.cycles + overhead) / o.rows for o in offered]
    return [*chosen, per_row.index(min(per_row))], cycles
