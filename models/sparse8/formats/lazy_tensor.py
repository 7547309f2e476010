"""A checkpoint's tensor, described but not yet read."""

from collections.abc import Callable
from dataclasses import dataclass

from sparse8.spec.values import Array


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: str
    """As NumPy or PyTorch names it."""
    read: Callable[[], Array]
    """Dense, and perhaps read-only. Floats that NumPy lacks come as float32."""

    @classmethod
    def of(cls, array: Array) -> "LazyTensor":
        return cls(array.shape, array.dtype.name, lambda: array)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype
