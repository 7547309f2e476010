"""BYTES tensors, which are arrays of objects: `str` from JSON, and otherwise `bytes`."""

import math
from collections.abc import Sequence

import numpy as np

from sparse8.errors import LimitError, TensorError, shown
from sparse8.spec import Array

BYTES = np.dtype(object)
#: Each is a Python object, however short it is. `max_texts` is the limit that users meet.
_MAX_STRINGS = 2**17
_LENGTH_BYTES = 4


def from_list(strings: Sequence[str | bytes], field: str, shape: list[int]) -> Array:
    if len(strings) != (count := _count(field, shape)):
        raise TensorError(f"{field} has {len(strings)} values; it must have {count} for {shape}")
    flat = np.empty(count, BYTES)
    flat[:] = list(strings)
    return flat.reshape(shape)


def from_raw(raw: memoryview, name: str, shape: list[int]) -> Array:
    """Each string follows its length, as four little-endian bytes."""
    field = f"the input {shown(name)}"
    count = _count(field, shape)
    strings: list[bytes] = []
    end = 0
    while end < len(raw) and len(strings) < count:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(raw[end:start], "little")
        strings.append(bytes(raw[start:end]))
    if end != len(raw) or len(strings) != count:
        raise TensorError(
            f"{field} has {len(raw)} bytes, which are not {count} strings, "
            "each after its length as four little-endian bytes"
        )
    return from_list(strings, field, shape)


def _count(field: str, shape: list[int]) -> int:
    if (count := math.prod(shape)) > _MAX_STRINGS:
        raise LimitError(f"{field} has {count} strings; the most allowed is {_MAX_STRINGS}")
    return count
