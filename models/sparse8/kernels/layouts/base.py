"""The interface of a weight layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.cpu import ISA
from sparse8.spec.values import Array


class KernelOption(NamedTuple):
    """A kernel that a layout has for a tile of rows: its three stages and estimated cycles."""

    rows: int
    prepare: Stage
    multiply: Stage
    finish: Stage
    cycles: float
    #: What each channel's sum lacks, unless every step used the CPU path's plain `dot`.
    corrections: Array | None = None
    #: The rows that its panel has room for, if more than it computes.
    panel_rows: int = 0


class Layout(ABC):
    """A layer's packed weights. The constructor packs them, from `Groups`.

    A multiply stage is called as `multiply(record, panel, pitch, rows, first, channels, sums)`,
    and sets the sums of the strip that starts at channel `first`.
    """

    #: One `Struct` of the layout's own, which points to arrays that are attributes of the layout.
    record: Array

    @abstractmethod
    def kernel_options(self) -> Iterator[KernelOption]: ...

    @abstractmethod
    def unpack(self, first: int, last: int) -> tuple[Array, Array, Array]:
        """The channel, input feature and weight of each slot of whole strips, broadcastable."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...


def with_reading(cycles: float, nbytes: int) -> float:
    """Reading the weights hides most of the arithmetic, but not all: less of it must still win."""
    return max(cycles, nbytes / ISA.bytes_a_cycle + cycles / 10)
