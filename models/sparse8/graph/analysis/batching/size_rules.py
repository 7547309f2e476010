"""Shape arithmetic, and the index arithmetic with which exporters build masks.

Each rule gives None for operands that are neither, and then the operator's general rule applies.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sparse8.graph.analysis.batching.facts import (
    MAX_SIZES,
    Facts,
    Operands,
    Size,
    Symbol,
    are_equal,
    as_number,
    bare,
    coefficient,
    constant_size,
    each_symbol,
    product,
    quotient,
    symbols_of,
)

_ZERO, _ONE = constant_size(0), constant_size(1)


def _vector(sizes: list[Size] | tuple[Size, ...], is_scalar: bool = False) -> Facts:
    return Facts(() if is_scalar else (constant_size(len(sizes)),), sizes=bare(sizes))


def _are_sizes(operands: Operands) -> bool:
    return all(each.sizes is not None for each in operands.facts if each)


def _shape(operands: Operands) -> Facts:
    start, end = operands.node.attribute("start"), operands.node.attribute("end")
    return _vector(operands[0].shape[start:end])


def _gather(operands: Operands) -> Facts | None:
    if not _are_sizes(operands):
        return None
    return _vector([operands.sizes(0)[at] for at in operands.numbers(1)], not operands[1].shape)


def _slice(operands: Operands) -> Facts | None:
    if not _are_sizes(operands) or any(symbols_of(x.sizes or ()) for x in operands.facts[1:] if x):
        return None
    (start,), (end,) = operands.numbers(1, "starts"), operands.numbers(2, "ends")
    return _vector(operands.sizes(0)[start:end]) if operands.numbers(4) in ([], [1]) else None


def _concat(operands: Operands) -> Facts | None:
    parts = [operands[at] for at in range(len(operands.facts))]
    if _are_sizes(operands) and all(len(each.shape) == 1 for each in parts):
        return _vector([size for each in parts for size in each.sizes or ()])
    shape = parts[0].shape
    is_stack = shape[-1] == _ONE and operands.axis(len(shape)) == len(shape) - 1
    if is_stack and all(each.is_index and each.shape == shape for each in parts):
        return Facts((*bare(shape[:-1]), constant_size(len(parts))), coordinates=tuple(parts))
    return None


def _cast(operands: Operands) -> Facts | None:
    types = map(operands.graph.dtype, (operands.node.inputs[0], operands.node.writes[0]))
    x = operands[0]
    is_special = x.is_index or x.sizes is not None
    return x if is_special and set(types) <= {"int32", "int64"} else None


def _range(operands: Operands) -> Facts:
    start, end, step = (operands.sizes(at)[0] for at in range(3))
    if (start, step) == (_ZERO, _ONE) and len(end) == len(symbols_of([end])) == 1:
        return Facts(each_symbol([end], lambda x: Symbol(x.name, stride=_ONE)), is_index=True)
    if not symbols_of([start, end, step]):
        return Facts((constant_size(len(range(*map(as_number, (start, end, step))))),))
    return Facts((operands.unknown_size("length", start, end, step),))


def _constant_of_shape(operands: Operands) -> Facts:
    value = operands.node.attribute("value")
    fill = float(operands.graph.constants.decode("value", value).item()) if value else 0.0
    shape = operands.sizes(0)
    is_sizes = operands.graph.dtype(operands.node.writes[0]) == "int64" and len(shape) == 1
    if is_sizes and not symbols_of(shape) and 0 <= as_number(shape[0]) <= MAX_SIZES:
        return _vector([constant_size(int(fill))] * as_number(shape[0]))
    return Facts(shape, fill=fill)


def _sum(first: Size, second: Size) -> Size | None:
    if _ZERO in (first, second):
        return first if second == _ZERO else second
    if sorted(x.name for x in symbols_of([first])) != sorted(x.name for x in symbols_of([second])):
        return None
    total = constant_size(coefficient(first) + coefficient(second))
    return product(tuple(symbols_of([first])), total)


def _equality(first: Size, second: Size) -> Size | None:
    if are_equal(first, second):
        return _ONE
    # A symbol is never negative.
    differ = not symbols_of([first, second]) or coefficient(first) * coefficient(second) < 0
    return _ZERO if differ else None


def _choice(condition: Size, if_true: Size, if_false: Size) -> Size | None:
    return None if symbols_of([condition]) else if_false if condition == _ZERO else if_true


def _arithmetic(function: Callable[..., Size | None], operands: Operands) -> Facts | None:
    # Narrow integers would wrap around.
    is_wide = operands.graph.dtype(operands.node.writes[0]) in ("int32", "int64", "bool")
    if not _are_sizes(operands) or not is_wide:
        return None
    vectors = [operands.sizes(at) for at in range(len(operands.facts))]
    length, sizes = max(map(len, vectors)), []
    for at in range(length):
        terms = [each[at if len(each) > 1 else 0] for each in vectors]
        size = function(*terms)
        sizes.append(operands.unknown_size(at, *terms) if size is None else size)
    return Facts(operands.broadcast(*(x.shape for x in operands.facts if x)), sizes=bare(sizes))


def _multiply(operands: Operands) -> Facts | None:
    for index, factor in ((operands[0], operands[1]), (operands[1], operands[0])):
        if index.is_index and factor.sizes and len(factor.sizes) == 1:
            scaled = each_symbol(index.shape, partial(_stretched, factor.sizes[0]))
            return replace(index, shape=scaled) if len(factor.shape) <= len(scaled) else None
    return _arithmetic(product, operands)


def _stretched(factor: Size, x: Symbol) -> Symbol:
    return x if x.stride is None else replace(x, stride=product(x.stride, factor))


def _add(operands: Operands) -> Facts | None:
    first, second = operands[0], operands[1]
    if first.is_index and second.is_index and len(first.shape) == len(second.shape):
        axes = list(zip(first.shape, second.shape, strict=True))
        if all(_ONE in both for both in axes):
            return Facts(tuple(left or right for left, right in axes), is_index=True)
    for index, other in ((first, second), (second, first)):
        if index.is_index and other.fill == 0 and len(other.shape) <= len(index.shape):
            return None if any(other.shape) else index
    return _arithmetic(_sum, operands)


RULES: dict[str, Callable[[Operands], Facts | None]] = {
    "Shape": _shape,
    "Size": lambda operands: _vector([product(*operands[0].shape)], is_scalar=True),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Cast": _cast,
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
    "Add": _add,
    "Sub": partial(_arithmetic, lambda first, second: _sum(first, product((-1,), second))),
    "Mul": _multiply,
    "Div": partial(_arithmetic, quotient),
    "Equal": partial(_arithmetic, _equality),
    "Where": partial(_arithmetic, _choice),
}
