"""The light instructions on rows: embedding lookups, arithmetic, activations and reductions.

What they would get wrong, an id outside its table or a value that is not finite, is a fault.
"""

from typing import Any

import numpy as np

from sparse8.kernels.compiler.fma_and_reductions import total
from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import Floats, retyped
from sparse8.kernels.compiler.vector import (
    any_nan,
    broadcast,
    load,
    load_first,
    maximum,
    minimum,
    square_root,
    store_first,
)
from sparse8.kernels.constants import BAD_INDEX, INPUT_NOT_FINITE, OK
from sparse8.kernels.operators.float_panels import TILE, exp
from sparse8.kernels.program.instructions import Operation, Task, bytes_of, floats_of, width_of
from sparse8.kernels.stages import activations
from sparse8.spec.values import Array

#: By their names in ONNX. `Exp` takes no number above 0.
_FUNCTIONS = "Add", "Sub", "Mul", "Div", "Max", "Min", "Sqrt", "Exp", "Sigmoid", "Tanh"
_ADD, _SUB, _MUL, _DIV, _MAX, _MIN, _SQRT, _EXP, _SIGMOID, _TANH = range(len(_FUNCTIONS))
#: The layers' activations follow.
_ACTIVATION = len(_FUNCTIONS)
_CODES = {name: code for code, name in enumerate((*_FUNCTIONS, *activations.CODES))}


def elementwise(function: str) -> Operation:
    """One or two operands -> the result. Each is as wide as that, or has one value in a row."""
    return Operation("elementwise", _elementwise, code=_CODES[function])


@inlined
def _values(row: Floats, width: int, at: int) -> Any:
    return broadcast(row[0], TILE) if width == 1 else load_first(row + at, TILE, width - at)


@inlined
def _apply(code: int, x: Any, y: Any) -> Any:
    if code <= _MUL:
        return x + y if code == _ADD else x - y if code == _SUB else x * y
    if code <= _MIN:
        return x / y if code == _DIV else maximum(x, y) if code == _MAX else minimum(x, y)
    if code <= _EXP:
        return square_root(x) if code == _SQRT else exp(x)
    if code <= _TANH:
        x = x + x if code == _TANH else x
        rising, falling = exp(minimum(x, 0.0)), exp(minimum(0.0 - x, 0.0))
        return (rising - falling if code == _TANH else rising) / (rising + falling)
    return activations.activate(x, code - _ACTIVATION)


@Stage
def _elementwise(tasks: Task) -> int:
    instruction = tasks[0].instruction[0]
    code, last = instruction.code, instruction.operand_count - 1
    left, right = instruction.operands[0], instruction.operands[last - 1]
    x, y, out = floats_of(tasks, 0), floats_of(tasks, last - 1), floats_of(tasks, last)
    width, poison = width_of(tasks, last), broadcast(np.float32(0), TILE)
    for _ in range(tasks[0].rows):
        for at in range(0, width, TILE):
            first, second = _values(x, left.width, at), _values(y, right.width, at)
            poison = poison + (first * 0.0 + second * 0.0)
            store_first(out + at, _apply(code, first, second), width - at)
        x, y, out = x + (left.pitch >> 2), y + (right.pitch >> 2), out + width
    return INPUT_NOT_FINITE if any_nan(poison) else OK


def reduction(function: str) -> Operation:
    """x -> the sum (`Add`) or the greatest (`Max`) of each row"""
    return Operation("reduction", _reduce, code=_CODES[function])


@Stage
def _reduce(tasks: Task) -> int:
    width, adds, out = width_of(tasks, 0), tasks[0].instruction[0].code == _ADD, floats_of(tasks, 1)
    for row in range(tasks[0].rows):
        x, sums = floats_of(tasks, 0) + row * width, broadcast(np.float32(0), TILE)
        for at in range(0, width, TILE):
            sums = sums + load_first(x + at, TILE, width - at)
        if any_nan(sums):
            return INPUT_NOT_FINITE
        result = total(sums) if adds else x[0]
        for at in range(0 if adds else width):
            result = max(result, x[at])
        out[row] = result
    return OK


def lookup(table: Array) -> Operation:
    """int64 ids -> their rows of a contiguous float32 or int8 matrix, as floats"""
    is_int8 = table.dtype == np.int8
    return Operation("embedding", _lookup, (len(table),), is_int8, constants=(table,))


@Stage
def _lookup(tasks: Task) -> int:
    instruction, width = tasks[0].instruction[0], width_of(tasks, 2)
    table, ids = bytes_of(tasks, 0), retyped(bytes_of(tasks, 1), np.int64)
    count = instruction.helpers[0]
    for row in range(tasks[0].rows):
        index = ids[row] + (count if ids[row] < 0 else 0)
        if not 0 <= index < count:
            return BAD_INDEX
        out = floats_of(tasks, 2) + row * width
        if instruction.code:
            steps = retyped(table, np.int8) + index * width
            for at in range(width):
                out[at] = steps[at]
        else:
            _copy(retyped(table, np.float32) + index * width, width, out)
    return OK


@inlined
def _copy(x: Floats, count: int, out: Floats) -> None:
    whole = count & -TILE
    for at in range(0, whole, TILE):
        store_first(out + at, load(x + at, TILE), TILE)
    for at in range(whole, count):
        out[at] = x[at]


def select(columns: Array) -> Operation:
    """x -> these of its columns"""
    return Operation("select", _select, constants=(np.array(columns, np.int32).ravel(),))


@Stage
def _select(tasks: Task) -> int:
    columns, width = retyped(bytes_of(tasks, 0), np.int32), width_of(tasks, 2)
    for row in range(tasks[0].rows):
        x, out = floats_of(tasks, 1) + row * width_of(tasks, 1), floats_of(tasks, 2) + row * width
        for at in range(width):
            out[at] = x[columns[at]]
    return OK


def concatenation() -> Operation:
    """Two operands -> their rows side by side"""
    return Operation("concatenation", _concatenate)


@Stage
def _concatenate(tasks: Task) -> int:
    out = floats_of(tasks, 2)
    for row in range(tasks[0].rows):
        for index in range(2):
            operand = tasks[0].instruction[0].operands[index]
            _copy(floats_of(tasks, index) + row * (operand.pitch >> 2), operand.width, out)
            out = out + operand.width
    return OK
