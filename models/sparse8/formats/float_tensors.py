"""Float tensors by name, for pruning: from safetensors, `.npy` and PyTorch files."""

import mmap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats import tensorfile
from sparse8.formats.limits import DEFAULT_LIMITS
from sparse8.formats.npy import read_array
from sparse8.formats.pytorch.archive import Archive, Tensor
from sparse8.formats.pytorch.modules import walk
from sparse8.spec import values
from sparse8.spec.values import Array

Readers = dict[str, Callable[[], Array]]


class _Floats(Mapping[str, Array]):
    """Converts on access, so that a large checkpoint is never in memory as float32."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Array:
        return np.require(values.as_float32(self._readers[name]()), requirements=["C", "A"])

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def read_tensors(path: str | PathLike[str]) -> Mapping[str, Array]:
    """A file's float tensors as float32, perhaps read-only. A `.npy`'s is named for the file."""
    path = Path(path)
    scan = _SCANS.get(path.suffix.lower())
    if scan is None:
        raise FormatError(
            f"the extension of {shown(path.name)} is unknown; "
            f"for float tensors it must be one of {', '.join(_SCANS)}"
        )
    if not path.stat().st_size:
        raise FormatError(f"{shown(path.name)} is empty")
    readers = scan(path)
    if not readers:
        raise FormatError(f"{shown(path.name)} holds no float tensor")
    return _Floats(readers)


def _safetensors(path: Path) -> Readers:
    with path.open("rb") as file:
        tensors, _ = tensorfile.read(
            memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        )
    return {name: t.array for name, t in tensors.items() if t.dtype.startswith(("F", "BF"))}


def _npy(path: Path) -> Readers:
    array = read_array(path)
    if array.dtype.kind != "f":
        raise FormatError(f"{shown(path.name)} holds {array.dtype}; it must hold floats")
    return {path.stem: lambda: array}


def _pytorch(path: Path) -> Readers:
    archive = Archive(path, DEFAULT_LIMITS)
    root = archive.load()
    bare = Tensor.of(root)
    return {
        f"{module.path}.{name}".removeprefix("."): partial(archive.array, tensor)
        for module in walk({path.stem: root} if bare else root, archive.most_steps)
        for name, tensor in module.tensors.items()
        if "float" in tensor.dtype_name
    }


_SCANS = {
    ".safetensors": _safetensors,
    ".npy": _npy,
    ".pt": _pytorch,
    ".pth": _pytorch,
    ".bin": _pytorch,
    ".ckpt": _pytorch,
    ".tar": _pytorch,
}
