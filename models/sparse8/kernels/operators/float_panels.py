"""Float arithmetic on panels, `[row][lane]`, whose rows are two registers wide."""

import math
from collections.abc import Callable

import numpy as np

from sparse8.kernels.compiler.fma_and_reductions import multiply_add
from sparse8.kernels.compiler.jit import inlined
from sparse8.kernels.compiler.pointers import Floats
from sparse8.kernels.compiler.vector import broadcast, load, maximum, registers, reinterpret, store
from sparse8.kernels.constants import LANES
from sparse8.kernels.cpu.simd_dispatch import transpose, zeros

#: A panel's lanes. With six rows of two registers, the sums fill twelve of AVX2's sixteen.
TILE = 2 * LANES
_TALL, _SHORT = 6, 4
#: Rows that a product or a transposition may write past the end of a panel.
SPARE_ROWS = max(LANES, _TALL)

LOG2_E = math.log2(math.e)
#: Adding this rounds a float to an integer, and leaves it in the low bits as a float's exponent.
_TO_EXPONENT = 1.5 * 2**23 + 127
#: A fit of 2 ** f from -0.5 to 0.5, highest power first, good to 2e-7.
_EXP2 = (1.3264727e-3, 9.6715129e-3, 5.5507337e-2, 0.24022242, 0.69314698, 1.0)


def _rows_times_panel(height: int) -> Callable[..., None]:
    @inlined
    def multiply(
        matrix: Floats, strides: tuple[int, int], rows: int, steps: int, panel: Floats, out: Floats
    ) -> None:
        sums = registers(broadcast(np.float32(0), TILE), height)
        for step in range(steps):
            lanes, column = load(panel + step * TILE, TILE), matrix + step * strides[1]
            for row in range(height):
                factor = column[min(row, rows - 1) * strides[0]]
                sums[row] = multiply_add(lanes, factor, sums[row])
        for row in range(height):
            store(out + row * TILE, sums[row])

    return multiply


_multiply_tall, _multiply_short = _rows_times_panel(_TALL), _rows_times_panel(_SHORT)


@inlined
def multiply_panel(
    matrix: Floats, strides: tuple[int, int], rows: int, steps: int, panel: Floats, out: Floats
) -> None:
    """out[row][lane] = sum of matrix[row][step] * panel[step][lane]"""
    row = 0
    while row < rows:
        left, part = rows - row, matrix + row * strides[0]
        if left >= _TALL and left != 2 * _SHORT:
            _multiply_tall(part, strides, _TALL, steps, panel, out + row * TILE)
            row += _TALL
        else:
            _multiply_short(part, strides, left, steps, panel, out + row * TILE)
            row += _SHORT


def _into_panel(adds: bool) -> Callable[..., None]:
    @inlined
    def put(target: Floats, values: Floats) -> None:
        store(target, load(target, LANES) + values if adds else values)

    @inlined
    def transposed(source: Floats, pitch: int, rows: int, columns: int, panel: Floats) -> None:
        """panel[column][lane] gets source[lane][column]. Lanes past the last row repeat it."""
        if pitch == 0:
            for column in range(columns):
                for top in range(0, TILE, LANES):
                    put(panel + (column * TILE + top), broadcast(source[column], LANES))
            return
        square = registers(zeros(), LANES)
        whole = columns & -LANES
        for top in range(0, TILE, LANES):
            for at in range(0, whole, LANES):
                for row in range(LANES):
                    part = load(source + (min(top + row, rows - 1) * pitch + at), LANES)
                    square[row] = reinterpret(part, np.int32)
                transpose(square)
                for column in range(LANES):
                    part = reinterpret(square[column], np.float32)
                    put(panel + ((at + column) * TILE + top), part)
        for column in range(whole, columns):
            for lane in range(TILE):
                value, at = source[min(lane, rows - 1) * pitch + column], column * TILE + lane
                panel[at] = panel[at] + value if adds else value

    return transposed


to_panel, add_to_panel = _into_panel(adds=False), _into_panel(adds=True)


@inlined
def from_panel(panel: Floats, rows: int, columns: int, target: Floats, pitch: int) -> None:
    square = registers(zeros(), LANES)
    whole = columns & -LANES
    for top in range(0, rows, LANES):
        for at in range(0, whole, LANES):
            for column in range(LANES):
                part = load(panel + ((at + column) * TILE + top), LANES)
                square[column] = reinterpret(part, np.int32)
            transpose(square)
            for row in range(LANES):
                if top + row < rows:
                    store(target + ((top + row) * pitch + at), square[row])
    for column in range(whole, columns):
        for lane in range(rows):
            target[lane * pitch + column] = panel[column * TILE + lane]


@inlined
def exp(x: Floats) -> Floats:
    """Of numbers up to 0. It is 0 below about -88, and NaN for NaN."""
    power = maximum(broadcast(np.float32(-127), TILE), x * LOG2_E)
    rounded = power + _TO_EXPONENT
    fraction = power - (rounded - _TO_EXPONENT)
    series = multiply_add(fraction, _EXP2[0], _EXP2[1])
    for coefficient in _EXP2[2:]:
        series = multiply_add(series, fraction, coefficient)
    return series * reinterpret(reinterpret(rounded, np.int32) * 2**23, np.float32)
