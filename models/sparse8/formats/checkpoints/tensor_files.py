"""One file's tensors: safetensors, NumPy, SciPy or PyTorch."""

import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats import npy, tensorfile
from sparse8.formats.checkpoints.sparse_tensors import densify
from sparse8.formats.lazy_tensor import LazyTensor
from sparse8.formats.limits import DEFAULT_LIMITS
from sparse8.formats.pytorch.archive import Archive, PickledTensor, unwrapped
from sparse8.formats.pytorch.module_tree import Module, is_tensor, join, walk
from sparse8.formats.pytorch.unpickle import Instance
from sparse8.formats.registry import FORMATS
from sparse8.spec.values import Array

Part = tuple[dict[str, LazyTensor], list[Module] | None]
"""The tensors, and the modules if the file lists them."""

_NARROW = {
    "BOOL": np.dtype(bool),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
_LFS_POINTER = b"version https://git-lfs"
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}


def _safetensors(path: Path) -> Part:
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    stored, metadata = tensorfile.read(data)
    tensors = {name: _of_stored(tensor) for name, tensor in stored.items()}
    # save_model keeps one of each set of tied tensors, and points the other names to it.
    tied = {name: tensors[str(kept)] for name, kept in metadata.items() if str(kept) in tensors}
    return tied | tensors, None


def _of_stored(tensor: tensorfile.Stored) -> LazyTensor:
    if dtype := _NARROW.get(tensor.dtype):
        bits = tensorfile.Stored(tensor.name, "U8", tensor.shape, tensor.data)
        return LazyTensor(tensor.shape, dtype.name, lambda: bits.array().view(dtype).astype("f4"))
    kind = tensor.dtype.rstrip("0123456789")
    name = tensor.dtype.replace(kind, _KINDS.get(kind, kind))
    return LazyTensor(tensor.shape, name, tensor.array)


def _npy(path: Path) -> Part:
    return {path.stem: LazyTensor.of(npy.read_array(path))}, None


def _npz(path: Path) -> Part:
    arrays = npy.parse_npz(path.read_bytes())
    if {"format", "shape", "data"} <= set(arrays):
        arrays = {path.stem: _from_scipy(arrays)}
    return {name: LazyTensor.of(array) for name, array in arrays.items()}, None


def _from_scipy(arrays: dict[str, Array]) -> Array:
    try:
        layout = str(arrays["format"].astype(str))
        names = {"coo": ("row", "col"), "dia": ("offsets",)}.get(layout, ("indptr", "indices"))
        indices = list(arrays["coords"]) if "coords" in arrays else [arrays[n] for n in names]
        shape = [int(size) for size in arrays["shape"]]
    except (KeyError, TypeError, ValueError) as cause:
        raise FormatError(f"it is not as scipy.sparse.save_npz writes it ({cause!r})") from None
    return densify(layout, shape, indices, arrays["data"])


def _pytorch(path: Path) -> Part:
    archive = Archive(path, DEFAULT_LIMITS)
    root = archive.load()
    modules = list(walk({path.stem: root} if is_tensor(root) else root, archive.most_steps))
    if any(module.packed for module in modules) and not any(
        len(tensor.shape) == 2 for module in modules for tensor in module.tensors.values()
    ):
        raise FormatError("its layers are quantized already; use `sparse8 convert`")
    tensors = {
        join(module.path, name): _of_pickled(archive, module.attributes[name])
        for module in modules
        for name in module.tensor_names
    }
    return tensors, modules


def _of_pickled(archive: Archive, value: Any) -> LazyTensor:
    tensor = PickledTensor.of(value)
    if tensor and not tensor.quantizer:
        return LazyTensor(tensor.shape, tensor.dtype_name, partial(archive.array, tensor))
    match unwrapped(value):
        case Instance(
            "torch._utils._rebuild_sparse_tensor", (Instance(args=(str(layout),)), tuple(fields))
        ):
            parts = [part for part in map(PickledTensor.of, fields) if part]
            match fields[len(parts) :]:
                case (Instance("torch.Size", (tuple(shape),)), *_) if len(parts) > 1 and all(
                    type(size) is int for size in shape
                ):
                    read = partial(_from_pytorch, archive, layout.rpartition("_")[2], shape, parts)
                    return LazyTensor(shape, parts[-1].dtype_name, read)
    return LazyTensor((0, 0), "unknown", _refuse_subclass)


def _from_pytorch(archive: Archive, layout: str, shape: Any, parts: list[PickledTensor]) -> Array:
    *indices, entries = map(archive.array, parts)
    axes = list(np.atleast_2d(indices[0])) if layout == "coo" else indices
    return densify(layout, shape, axes, entries)


def _refuse_subclass() -> NoReturn:
    raise FormatError("a tensor is quantized, of a subclass or without data; save plain floats")


READERS: dict[str, Callable[[Path], Part]] = {
    ".safetensors": _safetensors,
    ".npy": _npy,
    ".npz": _npz,
    **dict.fromkeys((*FORMATS["pytorch"].extensions, ".bin", ".tar"), _pytorch),
}


def read_part(path: Path) -> Part:
    read = next((read for end, read in READERS.items() if path.name.lower().endswith(end)), None)
    if read is None:
        raise FormatError(
            f"the extension of {shown(path.name)} is unknown; a checkpoint is a folder, "
            f"its .index.json, or one of {', '.join(READERS)}"
        )
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if not head:
        raise FormatError(f"{shown(path.name)} is empty")
    if head == _LFS_POINTER:
        raise FormatError(f"{shown(path.name)} is a Git LFS pointer; fetch it with `git lfs pull`")
    return read(path)
