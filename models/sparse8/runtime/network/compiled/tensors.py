"""A traced tensor is a view: for each element but along the tokens, a column of its source.

    source   token 0 | a b c d        view, shape [1, 2, TOKEN, 2]     columns   [[[[0, 1]],
             token 1 | e f g h                                                     [[2, 3]]]]

So an operator that only moves values is done once, on the columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, TypeAlias

import numpy as np

from sparse8.spec.values import Array

#: The most elements of a view, for one token.
MAX_COLUMNS = 2**16


class UnsupportedError(Exception):
    """The graph can't be compiled."""


def require(condition: Any) -> None:
    if not condition:
        raise UnsupportedError


class Axis(Enum):
    """An axis that is as long as the sample, by how values vary along it."""

    BROADCAST = auto()
    TOKEN = auto()
    #: Along these two, with the key's position less the query's.
    QUERY = auto()
    KEY = auto()


class Rows(IntEnum):
    """What a source has a row for."""

    ONE = auto()
    SAMPLE = auto()
    TOKEN = auto()
    DISTANCE = auto()


class _Length:
    """The sample's length, as an element of a shape. It has only the arithmetic that masks need."""

    def __add__(self, other: Any) -> Any:
        require(other is not self and other == 0)
        return self

    def __mul__(self, other: Any) -> Any:
        require(other is not self and other in (0, 1))
        return self if other else 0

    def __eq__(self, other: Any) -> bool:
        require(other is self or other < 1)
        return other is self

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__


LENGTH = _Length()
Shape: TypeAlias = tuple[int | Axis, ...]


@dataclass(frozen=True, eq=False)
class Constant:
    values: Array
    rows = Rows.ONE

    @property
    def width(self) -> int:
        return self.values.size


@dataclass(frozen=True, eq=False)
class Formula:
    """A few numbers a row that NumPy derives from the inputs before the program runs."""

    rows: Rows
    width: int
    #: From the piece and its operands' matrices to its own, `[rows, width]`.
    function: Callable[..., Array]
    operands: tuple["Formula", ...] = ()
    #: Of one that a kernel reads.
    itemsize: int = 4


@dataclass(frozen=True, eq=False)
class Buffer:
    """Rows that an instruction writes."""

    rows: Rows
    width: int
    itemsize: int = 4


Source: TypeAlias = Constant | Formula | Buffer


@dataclass(frozen=True, eq=False)
class View:
    source: Source
    shape: Shape
    #: Of this shape, but with 1 for each `Axis`.
    columns: Array

    @staticmethod
    def of(source: Source, shape: Sequence[int | Axis]) -> "View":
        """All of its columns, in order."""
        require(source.width <= MAX_COLUMNS)
        return View(source, tuple(shape), np.arange(source.width).reshape(fixed(shape)))

    @staticmethod
    def of_array(array: Array, shape: Sequence[int | Axis] | None = None) -> "View":
        return View.of(Constant(array.ravel()), array.shape if shape is None else shape)

    @property
    def is_whole(self) -> bool:
        columns = self.columns.ravel()
        return len(columns) == self.source.width and bool((columns == range(len(columns))).all())

    @property
    def is_one_row(self) -> bool:
        """Whether its last axis holds all of a row's columns."""
        return bool(self.shape) and self.shape[-1] == self.columns.size

    @property
    def values(self) -> Array:
        """Of a constant."""
        if not isinstance(self.source, Constant):
            raise UnsupportedError
        values = np.asarray(self.source.values[self.columns], self.source.values.dtype)
        is_plain = values.dtype == object and not any(each is LENGTH for each in values.flat)
        return values.astype(np.int64) if is_plain else values

    @property
    def is_symbolic(self) -> bool:
        """Whether it is a constant that holds `LENGTH`."""
        return isinstance(self.source, Constant) and self.values.dtype == object

    @property
    def uniform(self) -> Any:
        """The number that all of its elements are, or None."""
        if not isinstance(self.source, Constant) or self.is_symbolic:
            return None
        values = self.values.ravel()
        return values[0] if values.size and (values == values[0]).all() else None

    def reshaped(self, shape: Sequence[int | Axis]) -> "View":
        """No element may cross an `Axis`. Each keeps the meaning that it had."""
        require(_products(shape) == _products(self.shape))
        axes = (size for size in self.shape if isinstance(size, Axis))
        kept = tuple(next(axes) if isinstance(size, Axis) else size for size in shape)
        return View(self.source, kept, self.columns.reshape(fixed(kept)))

    def expanded(self, shape: Shape) -> "View":
        """To a shape from `broadcast`."""
        own = _padded(self.shape, len(shape))
        kept = tuple(
            mine if isinstance(mine, Axis) else Axis.BROADCAST if isinstance(size, Axis) else size
            for mine, size in zip(own, shape, strict=True)
        )
        return View(self.source, kept, np.broadcast_to(self.columns, fixed(shape)))


def fixed(shape: Sequence[int | Axis]) -> tuple[int, ...]:
    return tuple(1 if isinstance(size, Axis) else size for size in shape)


def width_of(shape: Sequence[int | Axis]) -> int:
    width = math.prod(fixed(shape))
    require(0 < width <= MAX_COLUMNS)
    return width


def broadcast(*shapes: Shape) -> Shape:
    rank, result = max(map(len, shapes)), []
    for sizes in zip(*(_padded(shape, rank) for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        if len(distinct) > 1 and all(isinstance(size, Axis) for size in distinct):
            distinct.discard(Axis.BROADCAST)
        require(len(distinct) <= 1)
        result.append(distinct.pop() if distinct else 1)
    width_of(result)
    return tuple(result)


def rows_of(shape: Shape, views: Sequence[View]) -> Rows:
    """Of a result that has this shape, and is made of these."""
    rows = {view.source.rows for view in views}
    varying = [size.name for size in shape if isinstance(size, Axis) and size != Axis.BROADCAST]
    expected = {Rows.TOKEN: ["TOKEN"], Rows.DISTANCE: ["KEY", "QUERY"]}.get(max(rows), [])
    require(sorted(varying) == expected and not {Rows.SAMPLE, Rows.DISTANCE} <= rows)
    return max(rows)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _products(shape: Sequence[int | Axis]) -> list[int]:
    """Of the sizes before, between and after its `Axis` entries."""
    products = [1]
    for size in shape:
        if isinstance(size, Axis):
            products.append(1)
        else:
            products[-1] *= size
    return products
