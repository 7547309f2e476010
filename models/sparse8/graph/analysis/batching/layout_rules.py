"""Operators that only move values. What is known along an axis moves with it."""

from collections.abc import Sequence
from dataclasses import replace

from sparse8.graph.analysis.batching.facts import (
    BATCH,
    TOKENS,
    Facts,
    Operands,
    Rule,
    Shape,
    Size,
    Symbol,
    UnprovableError,
    are_equal,
    as_number,
    bare,
    constant_size,
    each_symbol,
    product,
    quotient,
    symbols_of,
)

#: Exporters end a slice that has no end at a number like this, or larger.
_NO_END = 2**31 - 1


def _rearranged(x: Facts, shape: Sequence[Size]) -> Facts:
    """For the same values in the same order."""
    if x.coordinates:
        raise UnprovableError
    is_matrix_of_sizes = x.sizes is not None and len(shape) > 1
    return replace(x.as_data() if is_matrix_of_sizes else x, shape=tuple(shape))


def _reshape(operands: Operands) -> Facts:
    x, target = operands[0], list(operands.sizes(1))
    if not operands.node.attribute("allowzero", 0):
        target = [x.shape[axis] if size == (0,) else size for axis, size in enumerate(target)]
    if (-1,) in target:
        rest = product(*(size for size in target if size != (-1,)))
        if (missing := quotient(product(*x.shape), rest)) is None:
            raise UnprovableError
        target[target.index((-1,))] = missing
    return _rearranged(x, _regrouped(x.shape, target))


def _regrouped(shape: Shape, target: Sequence[Size]) -> list[Size]:
    """Each new axis must be made of the next factors of the old ones."""
    factors, axes = list(product(*shape)), []
    for size in target:
        taken: list[int | Symbol] = []
        while size:
            factor = factors.pop(0)
            rest = quotient(size, (factor,))
            if rest is None:
                # The axis ends inside this factor.
                number = as_number(size)
                if isinstance(factor, Symbol) or number < 1 or factor % number:
                    raise UnprovableError
                factors.insert(0, factor // number)
                factor, rest = number, ()
            taken.append(factor)
            size = rest
        axes.append(tuple(taken))
    if factors:
        raise UnprovableError
    return axes


def _flatten(operands: Operands) -> Facts:
    x, axis = operands[0], operands.node.attribute("axis", 1)
    return _rearranged(x, [product(*x.shape[:axis]), product(*x.shape[axis:])])


def _unsqueeze(operands: Operands) -> Facts:
    shape, axes = list(operands[0].shape), operands.numbers(1, "axes")
    every = range(len(shape) + len(axes))
    for axis in sorted(every[each] for each in axes):
        shape.insert(axis, ())
    return _rearranged(operands[0], shape)


def _squeeze(operands: Operands) -> Facts:
    x = operands[0]
    axes = {range(len(x.shape))[each] for each in operands.numbers(1, "axes")}
    # Without axes, it would drop that of the samples whenever there is one sample.
    if any(x.shape[axis] for axis in axes) or (not axes and x.symbols):
        raise UnprovableError
    kept = [size for axis, size in enumerate(x.shape) if size or (axes and axis not in axes)]
    return _rearranged(x, kept)


def _transpose(operands: Operands) -> Facts:
    shape = operands[0].shape
    order = operands.node.attribute("perm", ()) or reversed(range(len(shape)))
    return _rearranged(operands[0], [shape[axis] for axis in order])


def _expand(operands: Operands) -> Facts:
    x = operands[0] if operands[0].is_index else operands[0].as_data()
    shape = operands.broadcast(x.shape, operands.sizes(1))
    own = ((),) * (len(shape) - len(x.shape)) + x.shape
    axes = (old if old == new else new for old, new in zip(own, shape, strict=True))
    if x.is_index and any(old and old != new for old, new in zip(own, shape, strict=True)):
        raise UnprovableError
    return replace(x, shape=tuple(axes))


def _tile(operands: Operands) -> Facts:
    x = operands[0].as_data()
    return replace(x, shape=tuple(map(product, operands.sizes(1), x.shape)))


def _gather(operands: Operands) -> Facts:
    x, index = operands[0].as_data(), operands[1]
    axis = operands.axis(len(x.shape))
    along, sees_padding = x.shape[axis], x.sees_padding
    if (picked := _picked_in_order(along, index)) is None:
        index = index.as_data()
        if BATCH in along:
            raise UnprovableError
        picked = bare(index.shape)
        sees_padding |= index.sees_padding or (TOKENS in along and index.fill != 0)
    return Facts((*x.shape[:axis], *picked, *x.shape[axis + 1 :]), sees_padding, x.fill)


def _picked_in_order(along: Size, index: Facts) -> Shape | None:
    """The result's axes, if the index does no more than count through each factor of `along`."""
    counting = [x for x in index.symbols if x.stride is not None]
    if not index.is_index or len(counting) != len(along) or len(set(along)) != len(along):
        return None
    for at, factor in enumerate(along):
        if not any(x == factor and are_equal(x.stride or (), along[at + 1 :]) for x in counting):
            return None
    own = {x.name: x for x in symbols_of([along])}
    return each_symbol(index.shape, lambda x: x if x.stride is None else own[x.name])


def _gather_nd(operands: Operands) -> Facts:
    """Only with one index tensor for each axis, which counts through it."""
    x, coordinates = operands[0].as_data(), operands[1].coordinates
    if len(coordinates) != len(x.shape) or not x.shape or operands.node.attribute("batch_dims", 0):
        raise UnprovableError
    shape = list(operands[1].shape[:-1])
    counted = set()
    for along, index in zip(x.shape, coordinates, strict=True):
        if len(along) != 1 or (picked := _picked_in_order(along, index)) is None:
            raise UnprovableError
        for axis, size in enumerate(index.shape[:-1]):
            if any(each.stride is not None for each in symbols_of([size])):
                shape[axis] = picked[axis]
                counted.add(axis)
    if len(counted) < len(coordinates):
        raise UnprovableError
    return Facts(tuple(shape), x.sees_padding, x.fill)


def _gather_elements(operands: Operands) -> Facts:
    x, index = operands.data()
    axis = operands.axis(len(x.shape))
    others = [both for at, both in enumerate(zip(x.shape, index.shape, strict=True)) if at != axis]
    if BATCH in x.shape[axis] or any(a != b and BATCH in (*a, *b) for a, b in others):
        raise UnprovableError
    crosses_tokens = TOKENS in x.shape[axis] or any(a != b and TOKENS in a for a, b in others)
    return Facts(bare(index.shape), x.sees_padding or index.sees_padding or crosses_tokens)


def _slice(operands: Operands) -> Facts:
    x = operands[0].as_data()
    if operands.has(1):
        starts, ends = operands.sizes(1), operands.sizes(2)
    else:
        starts = tuple(map(constant_size, operands.numbers(1, "starts")))
        ends = tuple(map(constant_size, operands.numbers(2, "ends")))
    axes = operands.numbers(3, "axes") or range(len(starts))
    steps, shape = operands.numbers(4) or [1] * len(starts), list(x.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        shape[axis] = _sliced(operands, axis, shape[axis], start, end, step)
    return replace(x, shape=tuple(shape))


def _sliced(operands: Operands, axis: int, size: Size, start: Size, end: Size, step: int) -> Size:
    if not symbols_of([size, start, end]) and step > 0:
        return constant_size(len(range(as_number(size))[as_number(start) : as_number(end) : step]))
    if start == (0,) and step == 1:
        if are_equal(size, end) or (not symbols_of([end]) and as_number(end) >= _NO_END):
            return size
        is_first_token = size == (TOKENS,) and end == ()
        # A table of positions. If it is too short for the tokens, a later node fails.
        if is_first_token or (end == (TOKENS,) and not symbols_of([size])):
            return end
    return operands.unknown_size(axis, size, start, end)


def _concat(operands: Operands) -> Facts:
    parts = operands.data()
    if len(parts) == 1:
        return parts[0]
    axis = operands.axis(len(parts[0].shape))
    sizes = [each.shape[axis] for each in parts]
    shape = list(operands.broadcast(*((*x.shape[:axis], (), *x.shape[axis + 1 :]) for x in parts)))
    # It doesn't broadcast, so each part must have the samples if one has.
    if len({BATCH in each.symbols for each in parts}) > 1:
        raise UnprovableError
    if symbols_of(sizes):
        shape[axis] = operands.unknown_size("joined", *sizes)
    else:
        shape[axis] = constant_size(sum(map(as_number, sizes)))
    return Facts(tuple(shape), any(each.sees_padding for each in parts))


def _split(operands: Operands) -> list[Facts]:
    x, count = operands[0].as_data(), len(operands.node.outputs)
    axis = operands.axis(len(x.shape))
    total, lengths = as_number(x.shape[axis]), operands.numbers(1, "split")
    if not lengths and total % count:
        raise UnprovableError
    return [
        replace(x, shape=(*x.shape[:axis], constant_size(length), *x.shape[axis + 1 :]))
        for length in lengths or [total // count] * count
    ]


RULES: dict[str, Rule] = {
    "Identity": lambda operands: operands[0],
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "GatherElements": _gather_elements,
    "Slice": _slice,
    "Concat": _concat,
    "Split": _split,
}
