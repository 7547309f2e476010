"""Our own form, the one that the store keeps.

Each array of a state is the tensor `layers.<index>.<field>`. The header holds the form's
version, the other fields as JSON, and a checksum of it all. A network adds its ONNX graph as the
tensor `graph`, and its layers' names and its settings as more JSON. The model's metadata, if it has
any, is JSON in the tensor `metadata`, as a tokenizer can be too large for a header.
"""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from sparse8.errors import FormatError, LaterFormatError, NotQuantizedError, shown
from sparse8.formats import json, tensorfile
from sparse8.formats.contents import COMPRESS_HINT, Contents
from sparse8.formats.limits import NO_LIMITS, Limits
from sparse8.formats.tensorfile import Stored
from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.model import ChainState, ModelState
from sparse8.spec.state import LayerState

if TYPE_CHECKING:
    from sparse8.spec.network import NetworkState

_VERSIONS = "1", "2", "3"
_NETWORK_VERSION, _METADATA_VERSION = 2, 3
_VERSION, _LAYERS, _CHECKSUM = "sparse8.version", "sparse8.layers", "sparse8.sha256"
_NETWORK, _GRAPH = "sparse8.network", "graph"
_METADATA = "metadata"


def scan(data: bytes, limits: Limits) -> Contents:
    tensors, header = tensorfile.read(memoryview(data))
    _check_version(header, tensors)
    if header.get(_CHECKSUM) != _checksum(header, tensors):
        raise FormatError(
            f"the file is damaged: its content doesn't match its checksum, {_CHECKSUM}"
        )
    metadata = _take_metadata(tensors, limits)
    if _NETWORK not in header:
        return Contents.of_chain(_layers(tensors, header, limits), limits, metadata)

    from sparse8.formats.onnx import stored  # a chain needs no onnx

    return stored.contents_of(_network(tensors, header, metadata, limits, validates=True))


def read_back(data: bytes) -> ModelState:
    """What `write` has just returned as `data`, viewing it.

    The layers are not validated, so `data` must never have been on a disk or a network.
    """
    tensors, header = tensorfile.read(memoryview(data))
    metadata = _take_metadata(tensors, NO_LIMITS)
    if _NETWORK in header:
        return _network(tensors, header, metadata, NO_LIMITS, validates=False)
    layers = _layers(tensors, header, NO_LIMITS)
    return ChainState([LayerState.model_construct(**fields) for fields in layers], metadata)


def _take_metadata(tensors: dict[str, Stored], limits: Limits) -> Metadata:
    if not (stored := tensors.pop(_METADATA, None)):
        return NO_METADATA
    return Metadata.parse(json.parse(bytes(stored.data), limits.max_json_depth))


def _layers(
    tensors: Mapping[str, Stored], header: Mapping[str, Any], limits: Limits
) -> list[dict[str, Any]]:
    layers = json.parse(str(header.get(_LAYERS)).encode(), limits.max_json_depth)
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
    tensors: dict[str, Stored],
    header: Mapping[str, Any],
    metadata: Metadata,
    limits: Limits,
    validates: bool,
) -> "NetworkState":
    from sparse8.formats.onnx import stored

    if not (graph := tensors.pop(_GRAPH, None)):
        raise FormatError(f"the file has {_NETWORK}, but lacks the tensor {_GRAPH}")
    description = json.parse(str(header[_NETWORK]).encode(), limits.max_json_depth)
    layers: list[Any] = _layers(tensors, header, limits)
    if not validates:
        layers = [LayerState.model_construct(**fields) for fields in layers]
    return stored.network_of(graph.data, description, layers, metadata, limits)


def _check_version(header: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    if _VERSION not in header:
        is_float = any(tensor.dtype.startswith(("F", "BF")) for tensor in tensors.values())
        raise (NotQuantizedError if is_float else FormatError)(
            f"sparse8 did not write this safetensors file: its metadata lacks {_VERSION}"
            + (f". If it is a float checkpoint, {COMPRESS_HINT}" if is_float else "")
        )
    if header[_VERSION] not in _VERSIONS:
        is_number = str(header[_VERSION]).isdigit()
        raise (LaterFormatError if is_number else FormatError)(
            f"{_VERSION} is {shown(header[_VERSION])}; "
            f"this release reads versions {_VERSIONS[0]} to {_VERSIONS[-1]}"
        )


def write(model: "ChainState | NetworkState") -> bytes:
    """At the lowest version that holds the model, so that older releases read what they can."""
    tensors: dict[str, Stored] = {}
    states = list(model.named_layers.values())
    if isinstance(model, ChainState):
        header = {_VERSION: str(max(state.format_version for state in states))}
    else:
        from sparse8.formats.onnx import stored

        description = orjson.dumps(stored.description_of(model)).decode()
        header = {_VERSION: str(_NETWORK_VERSION), _NETWORK: description}
        tensors[_GRAPH] = Stored.of(_GRAPH, np.frombuffer(stored.graph_of(model), np.uint8))
    if model.metadata:
        header[_VERSION] = str(_METADATA_VERSION)
        encoded = orjson.dumps(model.metadata.to_fields())
        tensors[_METADATA] = Stored.of(_METADATA, np.frombuffer(encoded, np.uint8))

    layers: list[dict[str, Any]] = [{} for _ in states]
    for index, state in enumerate(states):
        for field, value in state.to_fields().items():
            if isinstance(value, np.ndarray):
                name = f"layers.{index}.{field}"
                tensors[name] = Stored.of(name, value)
            elif value is not None:
                layers[index][field] = value
    header[_LAYERS] = orjson.dumps(layers).decode()
    header[_CHECKSUM] = _checksum(header, tensors)
    return tensorfile.write(tensors, header)


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Stored]) -> str:
    """Covers the content and not its layout, so a file survives being saved again by any tool."""
    digest = hashlib.sha256(f"{header.get(_LAYERS)}{header.get(_NETWORK, '')}".encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(orjson.dumps([name, tensor.dtype, tensor.shape]))
        digest.update(tensor.data)
    return digest.hexdigest()
