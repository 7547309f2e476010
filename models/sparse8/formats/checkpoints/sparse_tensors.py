"""PyTorch's and SciPy's sparse matrices, made dense. Repeated entries add up, as in both."""

import math
from collections.abc import Sequence

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import DEFAULT_LIMITS
from sparse8.spec.values import Array


def densify(layout: str, shape: Sequence[int], indices: Sequence[Array], entries: Array) -> Array:
    """`indices` is one array an axis for `coo`, offsets for `dia`, else pointers and indices."""
    DEFAULT_LIMITS.check("max_inflated_bytes", 4 * math.prod(shape), "a sparse matrix's dense size")
    try:
        dense = np.zeros(shape, entries.dtype)
        if layout == "dia":
            _add_diagonals(dense, indices[0], entries)
        elif layout == "coo":
            _add(dense, indices, entries)
        else:
            _add_compressed(dense, layout, indices, entries)
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as cause:
        raise FormatError(f"a {shown(layout)} matrix can't be read: {cause}") from None
    return dense


def _add(dense: Array, indices: Sequence[Array], entries: Array) -> None:
    if any((axis < 0).any() or axis.shape != entries.shape[:1] for axis in indices):
        raise ValueError("its indices are negative, or not one for each value")
    np.add.at(dense, tuple(indices), entries)


def _add_compressed(dense: Array, layout: str, indices: Sequence[Array], entries: Array) -> None:
    pointers, minor = indices
    if layout not in ("csr", "csc", "bsr", "bsc") or pointers.ndim != 1 or dense.ndim != 2:
        raise ValueError("it must be one COO, CSR, CSC, BSR, BSC or DIA matrix")
    counts: Array = np.diff(pointers.astype(np.int64))
    if pointers[0] or (counts < 0).any() or pointers[-1] > len(minor):
        raise ValueError("its pointers don't match its indices")
    major = np.repeat(np.arange(len(counts)), counts)
    minor, entries = minor[: len(major)], entries[: len(major)]
    if layout.startswith("b"):
        height, width = entries.shape[1:]
        dense = dense.reshape(len(dense) // height, height, -1, width).swapaxes(1, 2)
    _add(dense, (major, minor) if layout.endswith("r") else (minor, major), entries)


def _add_diagonals(dense: Array, offsets: Array, entries: Array) -> None:
    for offset, diagonal in zip(offsets.tolist(), entries, strict=True):
        end = min(len(diagonal), dense.shape[1], len(dense) + offset)
        columns = np.arange(max(offset, 0), end)
        dense[columns - offset, columns] += diagonal[columns]
