"""Our own form, the one that the store keeps.

Each array of a state is the tensor `layers.<index>.<field>`. The metadata holds the form's
version, the other fields as JSON, and a checksum of it all. A network adds its ONNX graph as the
tensor `graph`, and its layers' names and its settings as more JSON.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from sparse8.errors import FormatError, LaterFormatError, shown
from sparse8.formats import json, tensorfile
from sparse8.formats.contents import COMPRESS_HINT, Contents
from sparse8.formats.limits import NO_LIMITS, Limits
from sparse8.formats.tensorfile import Stored
from sparse8.spec.state import LayerState

if TYPE_CHECKING:
    from sparse8.spec.network import NetworkState

_VERSIONS = "1", "2"
_NETWORK_VERSION = 2
_VERSION, _LAYERS, _CHECKSUM = "sparse8.version", "sparse8.layers", "sparse8.sha256"
_NETWORK, _GRAPH = "sparse8.network", "graph"


def scan(data: bytes, limits: Limits) -> Contents:
    tensors, metadata = tensorfile.read(memoryview(data))
    _check_version(metadata, tensors)
    if metadata.get(_CHECKSUM) != _checksum(metadata, tensors):
        raise FormatError(
            f"the file is damaged: its content doesn't match its checksum, {_CHECKSUM}"
        )
    if _NETWORK not in metadata:
        return Contents.of_chain(_layers(tensors, metadata, limits), limits)

    from sparse8.formats.onnx import stored  # a chain needs no onnx

    return stored.contents_of(_network(tensors, metadata, limits, validates=True))


def read_back(data: bytes) -> "list[LayerState] | NetworkState":
    """What `write` has just returned as `data`, viewing it.

    The layers are not validated, so `data` must never have been on a disk or a network.
    """
    tensors, metadata = tensorfile.read(memoryview(data))
    if _NETWORK in metadata:
        return _network(tensors, metadata, NO_LIMITS, validates=False)
    return [LayerState.model_construct(**each) for each in _layers(tensors, metadata, NO_LIMITS)]


def _layers(
    tensors: Mapping[str, Stored], metadata: Mapping[str, Any], limits: Limits
) -> list[dict[str, Any]]:
    layers = json.parse(str(metadata.get(_LAYERS)).encode(), limits.max_json_depth)
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise FormatError(f"{_LAYERS} is {shown(layers)}; it must be a list of objects")
    by_prefix = {f"layers.{index}": layer for index, layer in enumerate(layers)}
    for name, tensor in tensors.items():
        prefix, _, field = name.rpartition(".")
        if prefix not in by_prefix:
            raise FormatError(f"tensor {shown(name)} belongs to none of the {len(layers)} layers")
        by_prefix[prefix][field] = tensor.array()
    return layers


def _network(
    tensors: dict[str, Stored], metadata: Mapping[str, Any], limits: Limits, validates: bool
) -> "NetworkState":
    from sparse8.formats.onnx import stored

    if not (graph := tensors.pop(_GRAPH, None)):
        raise FormatError(f"the file has {_NETWORK}, but lacks the tensor {_GRAPH}")
    description = json.parse(str(metadata[_NETWORK]).encode(), limits.max_json_depth)
    layers: list[Any] = _layers(tensors, metadata, limits)
    if not validates:
        layers = [LayerState.model_construct(**fields) for fields in layers]
    return stored.network_of(graph.data, description, layers, limits)


def _check_version(metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    if _VERSION not in metadata:
        is_float = any(tensor.dtype.startswith(("F", "BF")) for tensor in tensors.values())
        raise FormatError(
            f"sparse8 did not write this safetensors file: its metadata lacks {_VERSION}"
            + (f". If it is a float checkpoint, {COMPRESS_HINT}" if is_float else "")
        )
    if metadata[_VERSION] not in _VERSIONS:
        is_number = str(metadata[_VERSION]).isdigit()
        raise (LaterFormatError if is_number else FormatError)(
            f"{_VERSION} is {shown(metadata[_VERSION])}; "
            f"this release reads versions {' and '.join(_VERSIONS)}"
        )


def write(model: "Sequence[LayerState] | NetworkState") -> bytes:
    """At the lowest version that holds the model, so that older releases read what they can."""
    tensors: dict[str, Stored] = {}
    if isinstance(model, Sequence):
        states = model
        metadata = {_VERSION: str(max(state.format_version for state in states))}
    else:
        from sparse8.formats.onnx import stored

        states = list(model.layers.values())
        description = orjson.dumps(stored.description_of(model)).decode()
        metadata = {_VERSION: str(_NETWORK_VERSION), _NETWORK: description}
        tensors[_GRAPH] = Stored.of(_GRAPH, np.frombuffer(stored.graph_of(model), np.uint8))

    layers: list[dict[str, Any]] = [{} for _ in states]
    for index, state in enumerate(states):
        for field, value in state.to_fields().items():
            if isinstance(value, np.ndarray):
                name = f"layers.{index}.{field}"
                tensors[name] = Stored.of(name, value)
            elif value is not None:
                layers[index][field] = value
    metadata[_LAYERS] = orjson.dumps(layers).decode()
    metadata[_CHECKSUM] = _checksum(metadata, tensors)
    return tensorfile.write(tensors, metadata)


def _checksum(metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> str:
    """Covers the content and not its layout, so a file survives being saved again by any tool."""
    digest = hashlib.sha256(f"{metadata.get(_LAYERS)}{metadata.get(_NETWORK, '')}".encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(orjson.dumps([name, tensor.dtype, tensor.shape]))
        digest.update(tensor.data)
    return digest.hexdigest()
