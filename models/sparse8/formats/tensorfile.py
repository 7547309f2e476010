"""The safetensors container: a header's length, the header in JSON, then the tensors' bytes.

The `safetensors` package copies each tensor once to read it and twice to write it, and gives
NumPy no bfloat16. Here tensors are views of the file, and writing makes one copy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import orjson

from sparse8.errors import FormatError, shown
from sparse8.spec.values import Array

_DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_PREFIX = 8
_LARGEST_HEADER = 100_000_000  # the format's own rule


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of(cls, name: str, array: Array) -> "Stored":
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        return cls(name, _NAMES[array.dtype], array.shape, array.ravel().view(np.uint8).data)

    def array(self) -> Array:
        """A view of the file; bfloat16 becomes a float32 copy."""
        dtype = _DTYPES.get("U16" if self.dtype == "BF16" else self.dtype)
        try:
            if dtype is None:
                raise ValueError("that type is not supported")
            array = np.frombuffer(self.data, dtype).reshape(self.shape)
        except ValueError as cause:
            raise FormatError(
                f"tensor {shown(self.name)} has {len(self.data)} bytes, which can't be read as "
                f"{shown(self.dtype)} of shape {shown(list(self.shape))}: {cause}"
            ) from None
        return from_bfloat16(array) if self.dtype == "BF16" else array


def from_bfloat16(bits: Array) -> Array:
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def read(data: memoryview) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors by name, and the metadata."""
    length = int.from_bytes(data[:_PREFIX], "little")
    if length > min(len(data) - _PREFIX, _LARGEST_HEADER):
        raise FormatError(
            f"the file is truncated or is not safetensors: it has {len(data)} bytes "
            f"and claims a header of {length}"
        )
    try:
        header = orjson.loads(data[_PREFIX : _PREFIX + length])
    except orjson.JSONDecodeError as cause:
        raise FormatError(f"the safetensors header is not valid JSON: {cause}") from None
    metadata = (header.pop(_METADATA, None) or {}) if isinstance(header, dict) else None
    if not isinstance(metadata, dict):
        raise FormatError("the safetensors header and its metadata must be JSON objects")
    body = data[_PREFIX + length :]
    tensors = {name: _locate(name, entry, body) for name, entry in header.items()}
    _check_apart(header)
    used = sum(len(tensor.data) for tensor in tensors.values())
    if used != len(body):
        raise FormatError(f"the file is damaged: its tensors cover {used} of {len(body)} bytes")
    return tensors, metadata


def _locate(name: str, entry: Any, body: memoryview) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, start, end)
        ):
            if not start <= end <= len(body):
                raise FormatError(
                    f"the file is truncated or damaged: tensor {shown(name)} lies at bytes "
                    f"{start} to {end}, outside the {len(body)} that follow the header"
                )
            return Stored(name, dtype, tuple(shape), body[start:end])
    raise FormatError(
        f"tensor {shown(name)} is described as {shown(entry)}; "
        "it must have a dtype, a shape and two data_offsets"
    )


def _check_apart(header: Mapping[str, Any]) -> None:
    spans = sorted((*entry["data_offsets"], name) for name, entry in header.items())
    filled = [(start, end, name) for start, end, name in spans if start < end]
    for (_, end, first), (start, _, second) in pairwise(filled):
        if start < end:
            raise FormatError(
                f"the file is damaged: the tensors {shown(first)} and {shown(second)} overlap"
            )


def write(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> bytes:
    # With the widest elements first, every tensor is aligned.
    ordered = sorted(tensors.values(), key=lambda tensor: -_DTYPES[tensor.dtype].itemsize)
    entries: dict[str, Any] = {_METADATA: metadata}
    end = 0
    for tensor in ordered:
        start, end = end, end + len(tensor.data)
        entries[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    header = orjson.dumps(entries)
    header = header.ljust(math.ceil(len(header) / _PREFIX) * _PREFIX)
    prefix = len(header).to_bytes(_PREFIX, "little")
    return b"".join([prefix, header, *(tensor.data for tensor in ordered)])
