"""Triton's classification extension: an output's highest values, each as "value:index"."""

import math
from collections.abc import Mapping

import numpy as np

from sparse8.errors import shown
from sparse8.spec import Array
from sparse8_service.errors import RequestError

# What one class takes on its way to the client: a Python string, its index and its encoding.
_CLASS_BYTES = 128
#: How many times its size in an array a class takes, since the array holds only a pointer.
CLASS_GROWTH = _CLASS_BYTES // 8
# Rows are ranked about this many values at a time, which bounds the memory of their order.
_PIECE = 2**16


def bytes_needed(outputs: Mapping[str, Array], counts: Mapping[str, int]) -> int:
    total = 0
    for name, count in counts.items():
        y = np.atleast_1d(outputs[name])
        if y.dtype.kind == "b":
            raise RequestError(f"the output {shown(name)} is BOOL; classification needs numbers")
        total += math.prod(y.shape[:-1]) * min(count, y.shape[-1]) * _CLASS_BYTES
    return total


def classified(outputs: Mapping[str, Array], counts: Mapping[str, int]) -> dict[str, Array]:
    return {name: _top(y, counts[name]) if name in counts else y for name, y in outputs.items()}


def raw_bytes(y: Array) -> memoryview:
    """An output as both transports send it. Each string of a BYTES tensor follows its length."""
    if y.dtype.kind != "O":
        return y.ravel().view(np.uint8).data
    return memoryview(
        b"".join([len(each).to_bytes(4, "little") + each.encode() for each in y.flat])
    )


def _top(y: Array, count: int) -> Array:
    """Along the last axis, highest first. Of equal values the first wins, and NaN comes last."""
    y = np.atleast_1d(y)
    width = y.shape[-1]
    rows = y.reshape(math.prod(y.shape[:-1]), width)
    is_float = y.dtype.kind == "f"
    template = "%f:%d" if is_float else "%d:%d"
    classes: list[str] = []
    step = max(1, _PIECE // max(1, width))
    for start in range(0, len(rows) if width else 0, step):
        piece = rows[start : start + step]
        order = np.argsort(-piece if is_float else ~piece, kind="stable")[:, :count]
        values = np.take_along_axis(piece, order, 1).ravel().tolist()
        classes += [template % pair for pair in zip(values, order.ravel().tolist(), strict=True)]
    return np.array(classes, object).reshape(*y.shape[:-1], min(count, width))
