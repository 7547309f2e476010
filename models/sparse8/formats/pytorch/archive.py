"""PyTorch's zip: pickles, and the raw storages that their tensors view."""

import copy
import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import Limits
from sparse8.formats.pytorch.unpickle import PERSISTENT, Instance, Name, unpickle
from sparse8.spec.values import Array

_STORAGES = {
    f"torch.{name}": np.dtype(dtype)
    for dtype, names in {
        np.bool_: ("BoolStorage",),
        np.int8: ("CharStorage", "QInt8Storage"),
        np.uint8: ("ByteStorage", "QUInt8Storage"),
        np.int16: ("ShortStorage",),
        np.int32: ("IntStorage", "QInt32Storage"),
        np.int64: ("LongStorage",),
        np.float16: ("HalfStorage",),
        np.float32: ("FloatStorage",),
        np.float64: ("DoubleStorage",),
        ml_dtypes.bfloat16: ("BFloat16Storage",),
        ml_dtypes.float8_e4m3fn: ("float8_e4m3fn",),
        ml_dtypes.float8_e4m3fnuz: ("float8_e4m3fnuz",),
        ml_dtypes.float8_e5m2: ("float8_e5m2",),
        ml_dtypes.float8_e5m2fnuz: ("float8_e5m2fnuz",),
    }.items()
    for name in names
}
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MOST_STEPS = 4_000_000
_MOST_BROADCAST = 2**20


@dataclass(frozen=True)
class PickledTensor:
    """A tensor's description, not yet checked against its storage."""

    storage: str
    key: str
    offset: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    quantizer: Any

    @classmethod
    def of(cls, value: Any) -> "PickledTensor | None":
        value = unwrapped(value)
        if not isinstance(value, Instance) or not value.kind.startswith("torch._utils._rebuild_"):
            return None
        match value.args[:5]:
            case (
                Instance(kind, (("storage", Name(storage), str(key), _, _),)),
                offset,
                tuple(shape),
                tuple(strides),
                extra,
            ) if kind == PERSISTENT:
                quantizer = extra if value.kind.endswith("qtensor") else None
                match value.args[6:]:
                    case (Name(dtype),):  # newer types have no storage class of their own
                        storage = dtype
                    case (*_, dict(flags)) if flags:  # such as a negation still to be applied
                        return None
                return cls(storage, key, offset, shape, strides, quantizer)
        return None

    @property
    def dtype_name(self) -> str:
        return _STORAGES[self.storage].name if self.storage in _STORAGES else self.storage


def unwrapped(value: Any) -> Any:
    """A tensor without the `Parameter` around it, or the attributes set on it."""
    match value:
        case Instance(kind, (inner, *_)) if "._rebuild_parameter" in kind:
            value = inner
    match value:
        case Instance(kind, (Name(maker), Name("torch.Tensor"), tuple(args), _)):
            return Instance(maker, args) if "._rebuild_from_type" in kind else value
    return value


class Archive:
    def __init__(self, source: bytes | Path, limits: Limits) -> None:
        """From a path, a tensor takes no memory until it is read."""
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            head, size = file.read(32), file.seek(0, io.SEEK_END)
        if _LEGACY_MAGIC in head:
            raise FormatError(
                "the file is in PyTorch's legacy format; load it in PyTorch 1.6 or later, and "
                "save it again without _use_new_zipfile_serialization=False"
            )
        with _zip_errors():
            self._zip = zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source))
        members = self._zip.infolist()
        inflated = sum(member.file_size for member in members)
        limits.check("max_inflated_bytes", inflated, "the zip's inflated size")
        pickles = [m.filename for m in members if m.filename.rpartition("/")[2] == "data.pkl"]
        if not pickles:
            raise FormatError("the zip has no data.pkl; it must be from torch.save or jit.save")
        self._root = min(pickles, key=len).removesuffix("data.pkl")
        self._names = set(self._zip.namelist())
        self._is_big_endian = self.has("byteorder") and self._read("byteorder") == b"big"
        self._folder = "data"
        # An instruction takes a byte, so only a compressed pickle can have many more than this.
        self.most_steps = min(size + 100_000, _MOST_STEPS)

    def has(self, name: str) -> bool:
        return self._root + name in self._names

    def load(self, name: str = "data") -> Any:
        """Unpickle `<name>.pkl`. From then on, tensors are read from the folder `<name>`."""
        self._folder = name
        return unpickle(self._read(f"{name}.pkl"), self.most_steps)

    def array(self, tensor: PickledTensor) -> Array:
        if tensor.storage not in _STORAGES:
            raise FormatError(f"a tensor is in a {shown(tensor.storage)}, which is not supported")
        dtype = _STORAGES[tensor.storage]
        data = self._read(f"{self._folder}/{tensor.key}")
        _check_view(tensor, len(data) // dtype.itemsize)
        if not math.prod(tensor.shape):
            return np.empty([min(size, 1) for size in tensor.shape], dtype)
        strides = [
            stride * dtype.itemsize if size > 1 else 0
            for size, stride in zip(tensor.shape, tensor.strides, strict=True)
        ]
        bits = np.dtype(f"{'>' if self._is_big_endian else '<'}u{dtype.itemsize}")
        view = np.ndarray(tensor.shape, bits, data, tensor.offset * dtype.itemsize, strides)
        array: Array = view.astype(bits.newbyteorder("="), copy=False).view(dtype)
        return array if issubclass(dtype.type, np.number | np.bool_) else array.astype(np.float32)

    def _read(self, name: str) -> bytes:
        if not self.has(name):
            raise FormatError(f"the file is damaged: the zip lacks {shown(name)}")
        member = self._zip.getinfo(self._root + name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{shown(name)} in the zip must be stored or deflated")
        if not member.CRC:
            # set_crc32_options(False) writes zeros; zipfile checks only a member that has a CRC.
            member = copy.copy(member)
            del member.CRC
        with _zip_errors(), self._zip.open(member) as file:
            # With no count, zipfile would inflate past the size that the member declares.
            return file.read(member.file_size)


def _check_view(tensor: PickledTensor, stored: int) -> None:
    layout = (
        f"a tensor has offset {shown(tensor.offset)}, shape {shown(tensor.shape)} "
        f"and strides {shown(tensor.strides)}"
    )
    if not len(tensor.shape) == len(tensor.strides) <= 32 or not all(
        type(number) is int and 0 <= number < 2**63
        for number in (tensor.offset, *tensor.shape, *tensor.strides)
    ):
        raise FormatError(f"{layout}; they must be whole numbers from 0, with a stride an axis")
    count = math.prod(tensor.shape)
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True))
    if count and tensor.offset + reach >= stored:
        raise FormatError(f"{layout}, which reach outside its storage of {stored} values")
    if count > max(stored, _MOST_BROADCAST):
        raise FormatError(
            f"{layout}, which repeat its storage of {stored} values; save it with .contiguous()"
        )


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
        *(OverflowError, RuntimeError, ValueError),
    ) as cause:
        raise FormatError(
            f"the file is truncated, damaged or not a PyTorch zip: {shown(str(cause))}"
        ) from None
