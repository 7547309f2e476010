"""Our own form, the one that the store keeps.

Each array of a state is the tensor `layers.<index>.<field>`. The metadata holds the form's
version, the other fields as JSON, and a checksum of both.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from sparse8.errors import FormatError, LaterFormatError, shown
from sparse8.formats import json, tensorfile
from sparse8.formats.contents import COMPRESS_HINT, Contents
from sparse8.formats.limits import Limits
from sparse8.formats.tensorfile import Stored
from sparse8.spec.state import LayerState

FORMAT_VERSION = "1"
_VERSION, _LAYERS, _CHECKSUM = "sparse8.version", "sparse8.layers", "sparse8.sha256"


def scan(data: bytes, limits: Limits) -> Contents:
    tensors, metadata = tensorfile.read(memoryview(data))
    _check_version(metadata, tensors)
    scalars = str(metadata.get(_LAYERS)).encode()
    if metadata.get(_CHECKSUM) != _checksum(scalars, tensors):
        raise FormatError(
            f"the file is damaged: its content doesn't match its checksum, {_CHECKSUM}"
        )

    layers = json.parse(scalars, limits.max_json_depth)
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise FormatError(f"{_LAYERS} is {shown(layers)}; it must be a list of objects")
    by_prefix = {f"layers.{index}": layer for index, layer in enumerate(layers)}
    for name, tensor in tensors.items():
        prefix, _, field = name.rpartition(".")
        if prefix not in by_prefix:
            raise FormatError(f"tensor {shown(name)} belongs to none of the {len(layers)} layers")
        by_prefix[prefix][field] = tensor.array()
    return Contents.of_chain(layers, limits)


def _check_version(metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    if _VERSION not in metadata:
        is_float = any(tensor.dtype.startswith(("F", "BF")) for tensor in tensors.values())
        raise FormatError(
            f"sparse8 did not write this safetensors file: its metadata lacks {_VERSION}"
            + (f". If it is a float checkpoint, {COMPRESS_HINT}" if is_float else "")
        )
    if metadata[_VERSION] != FORMAT_VERSION:
        is_number = str(metadata[_VERSION]).isdigit()
        raise (LaterFormatError if is_number else FormatError)(
            f"{_VERSION} is {shown(metadata[_VERSION])}; "
            f"this release reads version {FORMAT_VERSION}"
        )


def write(states: Sequence[LayerState]) -> bytes:
    tensors: dict[str, Stored] = {}
    layers: list[dict[str, Any]] = [{} for _ in states]
    for index, state in enumerate(states):
        for field, value in state.to_fields().items():
            if isinstance(value, np.ndarray):
                name = f"layers.{index}.{field}"
                tensors[name] = Stored.of(name, value)
            elif value is not None:
                layers[index][field] = value
    scalars = orjson.dumps(layers)
    metadata = {
        _VERSION: FORMAT_VERSION,
        _LAYERS: scalars.decode(),
        _CHECKSUM: _checksum(scalars, tensors),
    }
    return tensorfile.write(tensors, metadata)


def _checksum(scalars: bytes, tensors: Mapping[str, Stored]) -> str:
    """Covers the content and not its layout, so a file survives being saved again by any tool."""
    digest = hashlib.sha256(scalars)
    for name, tensor in sorted(tensors.items()):
        digest.update(orjson.dumps([name, tensor.dtype, tensor.shape]))
        digest.update(tensor.data)
    return digest.hexdigest()
