"""The prepare stage: a tile of input rows becomes a panel.

    plain        [row][feature]                  for the layouts with a channel in each lane
    by group     [group][row][4 features]        for the grouped layout
    by feature   [feature][row]                  for the gathered layout

`flip` moves the bytes to the signedness that the CPU path multiplies. Whatever lies past the last
row or feature is arbitrary: it meets zero weights, or makes sums that nothing reads.
"""

import numpy as np

from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import CACHE_LINE, Bytes, Ints, local, retyped
from sparse8.kernels.compiler.vector import (
    broadcast,
    load,
    load_first,
    registers,
    reinterpret,
    store,
)
from sparse8.kernels.constants import LANES, WIDE
from sparse8.kernels.cpu.simd_dispatch import deinterleave, transpose, zeros


@inlined
def row_pitch(features: int) -> int:
    """Bytes that a panel needs for each row: an odd number of lines, with room for any window."""
    return ((features // CACHE_LINE + 3) | 1) * CACHE_LINE


@Stage
def plain(x: Bytes, features: int, rows: int, tile: int, flip: int, panel: Bytes) -> int:
    for row in range(rows):
        source, target = x + row * features, panel + row * row_pitch(features)
        for at in range(0, features, WIDE):
            store(target + at, load_first(source + at, WIDE, features - at) ^ flip)
    return 0


@inlined
def _transpose_groups(
    x: Bytes, features: int, rows: int, tile: int, flip: int, panel: Ints
) -> None:
    square = registers(zeros(), LANES)
    edge = registers(zeros(), LANES)
    for top in range(0, rows, LANES):
        for at in range(0, features, WIDE):
            source, pitch = x + (top * features + at), features
            if top + LANES > rows or at + WIDE > features:
                for row in range(min(LANES, rows - top)):
                    part = load_first(source + row * features, WIDE, features - at)
                    edge[row] = reinterpret(part, np.int32)
                source, pitch = retyped(edge, np.uint8), WIDE
            for row in range(LANES):
                square[row] = reinterpret(load(source + row * pitch, WIDE) ^ flip, np.int32)
            transpose(square)
            for group in range(LANES):
                store(panel + (((at >> 2) + group) * tile + top), square[group])


@Stage
def by_group(x: Bytes, features: int, rows: int, tile: int, flip: int, panel: Ints) -> int:
    _transpose_groups(x, features, rows, tile, flip, panel)
    return 0


@Stage
def repeated(x: Bytes, features: int, rows: int, tile: int, flip: int, panel: Ints) -> int:
    """A panel by group, one register wide, with the same row in every lane."""
    groups = local(np.int32, LANES)
    for at in range(0, features, WIDE):
        store(groups, reinterpret(load_first(x + at, WIDE, features - at) ^ flip, np.int32))
        for group in range(LANES):
            store(panel + ((at >> 2) + group) * LANES, broadcast(groups[group], LANES))
    return 0


def _by_feature(width: int) -> Stage:
    def by_feature(x: Bytes, features: int, rows: int, tile: int, flip: int, panel: Ints) -> int:
        _transpose_groups(x, features, rows, width, flip, panel)
        for group in range((features + 3) >> 2):
            store(panel + group * width, deinterleave(load(panel + group * width, width)))
        return 0

    return Stage(by_feature)


by_feature = {width: _by_feature(width) for width in sorted({16, WIDE})}
