"""QCIR's tensors and their encodings."""

import math
from dataclasses import dataclass

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.spec import values
from sparse8.spec.values import Array

# Each in the order of its enum in the file.
ROLES = ("write", "read", "read_write", "native", "static", "optional", "undefined")
DTYPES = (
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "sfixed4", "sfixed8", "sfixed16", "sfixed32"),
    *("ufixed4", "ufixed8", "ufixed16", "ufixed32", "bool", "string", "undefined"),
)
DEFINITIONS = ("generated", "defined", "undefined")
KINDS = (
    "scale_offset",
    "axis_scale_offset",
    "bw_scale_offset",
    "bw_axis_scale_offset",
    "undefined",
)


@dataclass(frozen=True)
class Encoding:
    """`real = scale * (q + offset)`, so an offset is minus a zero point."""

    kind: str
    scales: tuple[float, ...] = ()
    offsets: tuple[int, ...] = ()
    axis: int = 0
    bitwidth: int = 0
    definition: str = "defined"

    def __post_init__(self) -> None:
        values.choice(self.kind, "kind", KINDS, FormatError)
        values.choice(self.definition, "definition", DEFINITIONS, FormatError)
        values.integer(self.axis, "axis", -(2**31), 2**31 - 1, FormatError)
        values.integer(self.bitwidth, "bitwidth", 0, 2**32 - 1, FormatError)
        scales = values.as_float32(values.numbers(self.scales, "scales", FormatError)).ravel()
        offsets = values.integers(self.offsets, "offsets", np.int32, FormatError).ravel()
        if scales.size != offsets.size and not (self.has_bitwidth and not offsets.size):
            raise FormatError(f"offsets has {offsets.size} values; it must have {scales.size}")
        object.__setattr__(self, "scales", tuple(scales.tolist()))
        object.__setattr__(self, "offsets", tuple(offsets.tolist()))

    @property
    def has_bitwidth(self) -> bool:
        return self.kind.startswith("bw_")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str = "static"
    encoding: Encoding | None = None
    data: bytes = b""

    def __post_init__(self) -> None:
        values.choice(self.dtype, "dtype", DTYPES, FormatError)
        values.choice(self.role, "role", ROLES, FormatError)
        shape = values.integers(self.shape, "shape", np.uint32, FormatError).ravel()
        object.__setattr__(self, "shape", tuple(shape.tolist()))

    def to_array(self) -> Array:
        """The stored numbers, with packed and narrow integers widened."""
        if self.dtype in ("string", "undefined") or len(self.shape) > 32:
            raise FormatError(f"tensor {shown(self.name)} is not an array of numbers")
        is_packed = self.dtype.endswith("fixed4")
        name = self.dtype.replace("fixed4", "fixed8").replace("sfixed", "int")
        dtype = np.dtype(name.replace("fixed", "int")).newbyteorder("<")
        count = math.prod(self.shape)
        size = (count + 1) // 2 if is_packed else count * dtype.itemsize
        if len(self.data) != size or math.prod(filter(None, self.shape)) >= 2**48:
            raise FormatError(
                f"tensor {shown(self.name)} has {len(self.data)} bytes; as {self.dtype} of shape "
                f"{shown(list(self.shape))} it must have {shown(size)}"
            )
        array: Array = np.frombuffer(self.data, dtype)
        width = bits = 8 * dtype.itemsize
        if is_packed:
            array, bits = np.stack([array, array >> 4], axis=1).ravel()[:count], 4
        elif self.encoding and self.encoding.has_bitwidth and dtype.kind in "iu":
            bits = values.integer(self.encoding.bitwidth, "bitwidth", 1, width, FormatError)
        if bits < width:
            array = array << (width - bits) >> (width - bits)
        return array.reshape(self.shape)
