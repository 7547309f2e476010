"""A float32 sparse matrix: the companion of the int8 layers."""

from typing import Any, Self

import numpy as np

from sparse8.errors import ParameterError, TensorError
from sparse8.kernels import csr_matmul
from sparse8.spec import values
from sparse8.spec.values import Array


class CsrMatrix:
    """Compressed sparse rows. Make one with `from_dense`."""

    def __init__(self, dense: Any) -> None:
        matrix = values.finite_floats(dense, "dense", TensorError)
        if matrix.ndim != 2:
            raise TensorError(f"dense has shape {list(matrix.shape)}; it must have two dimensions")
        rows, columns = np.nonzero(matrix)
        self._shape = len(matrix), matrix.shape[1]
        self._offsets = np.searchsorted(rows, np.arange(len(matrix) + 1)).astype(np.int64)
        self._columns = values.integers(columns, "the column", np.int32, TensorError)
        self._values = matrix[rows, columns]

    @classmethod
    def from_dense(cls, dense: Any) -> Self:
        return cls(dense)

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def nnz(self) -> int:
        return self._values.size

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, np.float32)
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self._offsets))
        dense[rows, self._columns] = self._values
        return dense

    def matmul(self, dense: Any, out: Array | None = None, accumulate: bool = False) -> Array:
        """`[m, k] @ [k, n]` in float32. With `accumulate`, the product is added to `out`."""
        dense = values.numbers(dense, "dense", TensorError)
        if dense.ndim != 2 or len(dense) != self.shape[1]:
            raise TensorError(
                f"dense has shape {list(dense.shape)}; it must be [{self.shape[1]}, n]"
            )
        dense = values.contiguous_float32(dense)
        shape = self.shape[0], dense.shape[1]
        if out is None:
            if accumulate:
                raise ParameterError(
                    "accumulate is true but out is absent; give the array to add to"
                )
            out = np.empty(shape, np.float32)
        elif not (
            isinstance(out, np.ndarray)
            and out.shape == shape
            and out.dtype == np.float32
            and out.flags.carray
            and out.flags.writeable
        ):
            raise TensorError(
                f"out must be a writable C-contiguous float32 array of shape {list(shape)}"
            )
        if np.may_share_memory(out, dense):
            dense = dense.copy()
        csr_matmul.multiply(
            (self._offsets, self._columns, self._values), dense, bool(accumulate), out
        )
        return out

    def __matmul__(self, dense: Any) -> Array:
        return self.matmul(dense)
