"""Files to validated states and back: one module a format, each with `scan` and perhaps `write`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from sparse8.advice import warn
from sparse8.errors import FormatError, ParameterError, shown
from sparse8.formats import json as json
from sparse8.formats.atomic import write_atomically as write_atomically
from sparse8.formats.checkpoints.float_chain import find_layers as find_layers
from sparse8.formats.checkpoints.picking import layers_named as layers_named
from sparse8.formats.checkpoints.shards import checkpoint_files as checkpoint_files
from sparse8.formats.checkpoints.shards import read_checkpoint as read_checkpoint
from sparse8.formats.contents import COMPRESS_HINT
from sparse8.formats.contents import Contents as Contents
from sparse8.formats.limits import DEFAULT_LIMITS as DEFAULT_LIMITS
from sparse8.formats.limits import NO_LIMITS as NO_LIMITS
from sparse8.formats.limits import Limits as Limits
from sparse8.formats.npy import parse_npy as parse_npy
from sparse8.formats.npy import parse_npz as parse_npz
from sparse8.formats.npy import read_array as read_array
from sparse8.formats.registry import FORMATS as FORMATS
from sparse8.formats.registry import READABLE as READABLE
from sparse8.formats.registry import WRITABLE as WRITABLE
from sparse8.formats.registry import format_of as format_of
from sparse8.formats.safetensors import read_back as read_back
from sparse8.spec import values
from sparse8.spec.model import ChainState, ModelState
from sparse8.spec.state import LayerState


def scan(
    data: bytes, format: str, limits: Limits = DEFAULT_LIMITS, folder: Path | None = None
) -> Contents:
    """List a file's layers. Files that it refers to are read only from inside `folder`."""
    values.choice(format, "format", READABLE, ParameterError)
    if not data:
        raise FormatError(f"the file is empty; it must hold a model in the {format} format")
    row = FORMATS[format]
    beside = {"folder": folder} if row.refers_to_files else {}
    try:
        contents: Contents = row.load().scan(data, limits, **beside)
    except FormatError as error:
        likely = _likely_format(data)
        if likely in (None, format):
            raise
        raise FormatError(
            f"format is {format}, but the file looks like {likely} ({error.template})"
        ) from None
    return contents


def read(
    data: bytes,
    format: str,
    layers: Sequence[str] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    folder: Path | None = None,
) -> ModelState:
    """A file's chain or network, or the named layers of it as a chain. Arrays may view `data`."""
    return scan(data, format, limits, folder).read(layers, limits)


def read_file(path: str | PathLike[str], layers: Sequence[str] | None = None) -> ModelState:
    """`read`, in the format that the extension names and with the files beside this one."""
    file = Path(path)
    if file.is_dir():
        raise FormatError(
            f"{shown(str(path))} is a folder; name a model's file in it, or {COMPRESS_HINT}"
        )
    format = format_of(path)
    return read(file.read_bytes(), format, layers, folder=file.parent)


def write(model: ModelState | Sequence[LayerState], format: str) -> bytes:
    values.choice(format, "format", WRITABLE, ParameterError)
    model = ChainState(model) if isinstance(model, Sequence) else model
    if model.kind == "network" and not FORMATS[format].holds_networks:
        able = " or ".join(name for name, row in FORMATS.items() if row.holds_networks)
        raise FormatError(f"{format} holds only chains; a network must be written as {able}")
    data: bytes = FORMATS[format].load().write(model)
    return data


def write_file(model: ModelState | Sequence[LayerState], path: str | PathLike[str]) -> None:
    """Replace the file all at once, in the format that its extension names."""
    format = format_of(path)
    write_atomically(path, write(model, format))
    if isinstance(model, ModelState) and model.metadata and not FORMATS[format].holds_metadata:
        warn(f"{format} holds only the weights: the model card and any column names are left out")


def _likely_format(data: bytes) -> str | None:
    """A guess from the first bytes, only to explain a failure."""
    head = bytes(data[:64])
    if head.startswith(b"PK\3\4"):
        return "pytorch"
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the real file with `git lfs pull`"
    if head.startswith(b"\x1f\x8b"):
        return "gzip; decompress it first"
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        return "json"
    if head[1:4] == b"\0\0\0":
        return "qcir"
    return "onnx" if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a") else None
