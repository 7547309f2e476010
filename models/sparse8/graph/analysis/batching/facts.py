"""Symbolic sizes, and what the analysis knows of a tensor."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from sparse8.graph.graph import Graph
from sparse8.graph.node import Node
from sparse8.spec.values import Array

#: These bound the work on a graph that computes huge sizes.
MAX_SIZES, _MAX_FACTORS, _MAX_NUMBER = 32, 16, 2**63


class UnprovableError(Exception):
    """Nothing can be said of a node's outputs."""


@dataclass(frozen=True)
class Symbol:
    """A size that only a call gives. In a shape, it also says how values vary along it."""

    name: str
    #: For `TOKENS`: the value of every entry at a padded token, if that is known.
    padding: float | None = field(default=None, compare=False)
    #: In an index tensor: what one step along it adds to the value.
    stride: "Size | None" = field(default=None, compare=False)


BATCH, TOKENS = Symbol("batch"), Symbol("tokens")
#: A product, which is 1 if it is empty. As an axis, its factors are in row-major order: so
#: `(BATCH, 12)` has each sample's 12 heads together.
Size: TypeAlias = tuple[int | Symbol, ...]
Shape: TypeAlias = tuple[Size, ...]


def constant_size(number: int) -> Size:
    return () if number == 1 else (number,)


def symbols_of(sizes: Iterable[Size]) -> list[Symbol]:
    return [factor for size in sizes for factor in size if isinstance(factor, Symbol)]


def coefficient(size: Size) -> int:
    return math.prod(factor for factor in size if isinstance(factor, int))


def as_number(size: Size) -> int:
    if symbols_of([size]):
        raise UnprovableError
    return coefficient(size)


def product(*sizes: Size) -> Size:
    factors: list[int | Symbol] = []
    for factor in (each for size in sizes for each in size):
        if isinstance(factor, int) and factors and isinstance(last := factors[-1], int):
            factors[-1] = last * factor
        else:
            factors.append(factor)
    size = tuple(factor for factor in factors if factor != 1)
    if len(size) > _MAX_FACTORS or abs(coefficient(size)) > _MAX_NUMBER:
        raise UnprovableError
    return (0,) if 0 in size else size


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it divides exactly."""
    left = symbols_of([size])
    for symbol in symbols_of([divisor]):
        if symbol not in left:
            return None
        left.remove(symbol)
    if not coefficient(divisor) or coefficient(size) % coefficient(divisor):
        return None
    return product(tuple(left), constant_size(coefficient(size) // coefficient(divisor)))


def are_equal(first: Size, second: Size) -> bool:
    """As numbers, in which the order of the factors plays no part."""
    return first == second or quotient(first, second) == ()


def each_symbol(shape: Iterable[Size], change: Callable[[Symbol], Symbol]) -> Shape:
    return tuple(tuple(change(x) if isinstance(x, Symbol) else x for x in axis) for axis in shape)


def bare(shape: Iterable[Size]) -> Shape:
    """With nothing known of the values along it."""
    return each_symbol(shape, lambda symbol: Symbol(symbol.name))


@dataclass(frozen=True)
class Facts:
    """Of one tensor.

    `BATCH` is in its shape at most once. Unless it `depends_on_batch`, each entry then depends on
    its own sample alone, and without `BATCH` on no sample. Unless it `sees_padding`, an entry
    whose tokens are all real is the same however much padding follows, and whatever that holds.
    """

    shape: Shape
    sees_padding: bool = False
    #: The value of every entry, if they all have one that is known.
    fill: float | None = None
    #: Its values, if it is shape arithmetic.
    sizes: tuple[Size, ...] | None = None
    #: Whether each value is the sum of its place along each symbol times that symbol's stride.
    is_index: bool = False
    #: The index tensors that it stacks along its last axis, for GatherND.
    coordinates: tuple["Facts", ...] = ()
    #: Whether nothing is known of it but its shape.
    is_opaque: bool = False

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_of(self.shape)

    @property
    def _symbols_in_values(self) -> list[Symbol]:
        strides = (x.stride for x in self.symbols if x.stride is not None)
        return symbols_of([*(self.sizes or ()), *strides])

    @property
    def depends_on_batch(self) -> bool:
        """Whether its values may hold the number of samples, or a sample's place."""
        counts_samples = any(x == BATCH and x.stride is not None for x in self.symbols)
        is_unknown = self.is_opaque or bool(self.coordinates)
        return is_unknown or counts_samples or BATCH in self._symbols_in_values

    def as_data(self) -> "Facts":
        """For an operator that reads its values as any others."""
        if self.depends_on_batch:
            raise UnprovableError
        if self.sizes is None and not self.is_index:
            return self
        sees_padding = self.sees_padding or bool(self._symbols_in_values)
        return Facts(bare(self.shape), sees_padding, self.fill)

    def checked(self) -> "Facts":
        symbols = self.symbols
        if symbols.count(BATCH) > 1 or max(len(self.shape), len(self.sizes or ())) > MAX_SIZES:
            raise UnprovableError
        # Any other size may be one that follows from the padded length.
        if not self.sees_padding and any(x not in (BATCH, TOKENS) for x in symbols):
            return replace(self, sees_padding=True)
        return self


def facts_of_constant(array: Array) -> Facts:
    is_small = array.dtype.kind in "iub" and array.ndim <= 1 and array.size <= MAX_SIZES
    return Facts(
        tuple(map(constant_size, array.shape)),
        fill=float(array.item()) if array.size == 1 else None,
        sizes=tuple(constant_size(int(x)) for x in array.ravel()) if is_small else None,
    )


@dataclass(frozen=True)
class Operands:
    """A node, and the facts about each of its inputs. An absent one has none."""

    graph: Graph
    node: Node
    facts: Sequence[Facts | None]

    def __getitem__(self, position: int) -> Facts:
        if (found := self.facts[position]) is None:
            raise UnprovableError
        return found

    def has(self, position: int) -> bool:
        return position < len(self.facts) and self.facts[position] is not None

    def data(self) -> list[Facts]:
        return [each.as_data() for each in self.facts if each]

    def sizes(self, position: int) -> tuple[Size, ...]:
        if (sizes := self[position].sizes) is None:
            raise UnprovableError
        return sizes

    def numbers(self, position: int, attribute: str = "") -> list[int]:
        """Of an input, or of the attribute that it was in earlier opsets."""
        if self.has(position):
            return [as_number(size) for size in self.sizes(position)]
        return list(self.node.attribute(attribute, ()))

    def axis(self, rank: int, default: int = 0) -> int:
        return range(rank)[int(self.node.attribute("axis", default))]

    def unknown_size(self, tag: object, *sources: Size) -> Size:
        """A new symbol, for a size that follows from these in a way that is no product."""
        if BATCH in symbols_of(sources):
            raise UnprovableError
        return (Symbol(f"{self.node.writes[0]} {tag}"),)

    def broadcast(self, *shapes: Shape) -> Shape:
        """With nothing known of the values along it."""
        rank, axes = max(map(len, shapes)), []
        for axis in range(-rank, 0):
            sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {()}
            axes.append(
                self.unknown_size(axis, *sizes) if len(sizes) > 1 else next(iter(sizes), ())
            )
        return bare(axes)


Rule: TypeAlias = Callable[[Operands], Facts | list[Facts]]
