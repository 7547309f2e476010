"""From a tensor's JSON `data` to a flat array."""

import math
import struct
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from sparse8.errors import TensorError, shown
from sparse8.spec import Array, values
from sparse8_service.http.protocol import strings
from sparse8_service.http.protocol.messages import described

# NumPy's own letters for 64-bit integers depend on the system.
_STRUCT_LETTERS = {np.dtype("<i8"): "q", np.dtype("<u8"): "Q"}


def may_hold_booleans(text: bytes) -> bool:
    """Zero bytes mean text that isn't UTF-8."""
    return b"true" in text or b"false" in text or b"\0" in text


def from_json(data: Any, field: str, dtype: np.dtype[Any], shape: list[int], wary: bool) -> Array:
    """Packing refuses whatever doesn't fit, except booleans; `wary` looks for those too."""
    if not isinstance(data, list):
        items = "strings" if dtype == strings.BYTES else "numbers"
        raise TensorError(f"{field} is {described(data)}; it must be a list of {items}")
    if data and isinstance(data[0], list):
        data = _flattened(data, field, shape)
    if len(data) != math.prod(shape):
        raise TensorError(
            f"{field} has {len(data)} values; it must have {math.prod(shape)} for shape {shape}"
        )
    if dtype == strings.BYTES:
        _require_types(data, field, {str}, "a string")
        return strings.from_list(data, field, shape)
    if dtype.kind == "b":
        _require_types(data, field, {bool}, "true or false")
        return np.array(data, dtype)
    if wary:
        _require_types(data, field, {int, float}, "a number")
    with suppress(struct.error, OverflowError, TypeError, ValueError):
        if dtype == np.uint8:
            return np.frombuffer(bytearray(data), dtype)
        letter = _STRUCT_LETTERS.get(dtype, dtype.char)
        return np.frombuffer(struct.Struct(f"<{len(data)}{letter}").pack(*data), dtype)
    return _checked(data, field, dtype)


def _require_types(data: list[Any], field: str, types: set[type], rule: str) -> None:
    if not set(map(type, data)) <= types:
        at = next(index for index, value in enumerate(data) if type(value) not in types)
        raise TensorError(f"{field}[{at}] is {described(data[at])}; it must be {rule}")


def _checked(data: list[Any], field: str, dtype: np.dtype[Any]) -> Array:
    """The slower way, which takes 3.0 for 3 and names the value at fault."""
    _require_types(data, field, {int, float}, "a number")
    if dtype in _STRUCT_LETTERS:
        return _wide_integers(data, field, dtype)
    exact = values.numbers(data, field, TensorError)
    if dtype.kind != "f":
        return values.integers(exact, field, dtype, TensorError)
    with np.errstate(over="ignore"):
        flat = exact.astype(dtype, copy=False)
    values.require(np.isfinite(flat), exact, field, f"a finite {dtype.name}", TensorError)
    return flat


def _wide_integers(data: list[Any], field: str, dtype: np.dtype[Any]) -> Array:
    """One float among them would make NumPy round them all."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for at, value in enumerate(data):
        if not (low <= value <= high and value == int(value)):
            raise TensorError(
                f"{field}[{at}] is {shown(value)}; it must be an integer from {low} to {high}"
            )
    return np.array(list(map(int, data)), dtype)


def _flattened(data: list[Any], field: str, shape: list[int]) -> list[Any]:
    level = [data]
    for axis, size in enumerate(shape):
        for item in level:
            if not isinstance(item, list) or len(item) != size:
                raise TensorError(
                    f"{field} holds {described(item)} at depth {axis}; "
                    f"for shape {shape} it must be a list of {size}"
                )
        level = list(chain.from_iterable(level))
    return level
