"""What `sparse8 inspect` finds in a file, as the plain values that `--json` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparse8 import formats
from sparse8.errors import FormatError, NotQuantizedError, Sparse8Error, shown
from sparse8.formats import DEFAULT_LIMITS, Contents
from sparse8.spec import BOUND_FIELDS, ChainState, LayerState, Metadata, ModelState
from sparse8_cli.terminal.flag_names import explain

if TYPE_CHECKING:
    from sparse8.spec.network import NetworkState, TensorSpec


class Inspection(NamedTuple):
    report: dict[str, Any]
    states: Mapping[str, LayerState]


def examine(path: Path, names: Sequence[str] | None) -> Inspection:
    if formats.checkpoint_files(path) != [path]:
        return _checkpoint(path, names)
    try:
        format = formats.format_of(path)
    except FormatError:
        return _checkpoint(path, names)
    try:
        contents = formats.scan(path.read_bytes(), format, folder=path.parent)
    except NotQuantizedError as refusal:
        try:
            return _checkpoint(path, names)
        except FormatError:
            raise refusal from None
    if names or not contents.network:
        return _layers(contents, names)
    try:
        return _network(contents.network(), contents.metadata)
    except FormatError as refusal:
        # Some of its layers may still run alone.
        return _layers(replace(contents, obstacle=str(refusal)), names)


def _network(network: "NetworkState", metadata: Metadata) -> Inspection:
    first_uses = {use.layer: use.parameters for use in reversed(network.uses)}
    layers = [_layer(name, state) | first_uses[name] for name, state in network.layers.items()]
    for layer in layers:
        layer["dynamic"] = None if layer["input_scale"] else network.dynamic
    report = {
        "kind": "network",
        "inputs": list(map(_tensor, network.inputs)),
        "outputs": list(map(_tensor, network.outputs)),
        "layers": layers,
        "left_out": network.left_out,
        **_whole_model(network.replace(metadata=metadata) if metadata else network),
    }
    return Inspection(report, network.layers)


def _whole_model(state: ModelState) -> dict[str, Any]:
    """The fields that a server's metadata has too, with the same values."""
    metadata = state.metadata
    names = {"columns": metadata.columns, "labels": metadata.labels}
    return {
        "sparsity": state.sparsity,
        "bytes": len(formats.write(state, "safetensors")),
        "card": metadata.card,
        **{field: value for field, value in names.items() if value},
    }


def _tensor(spec: "TensorSpec") -> dict[str, Any]:
    port = {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape}
    free = [spec.dimension(axis) for axis, size in enumerate(spec.shape or ()) if size is None]
    return port | {"free_dimensions": free}


def _layers(contents: Contents, names: Sequence[str] | None) -> Inspection:
    states, refusals = {}, []
    for name in names or contents.entries:
        try:
            states[name] = contents.decode(name, DEFAULT_LIMITS)
        except Sparse8Error as error:
            if names or len(contents.entries) == 1:
                raise
            refusals.append(str(error))
    if not states:
        raise FormatError(f"none of the file's layers can run; {refusals[0]}")

    chain: ModelState | None = None
    obstacle = None if names else contents.obstacle
    if not obstacle and not refusals:
        try:
            # Picking adds what runs between the layers.
            picked = contents.pick(names, DEFAULT_LIMITS)
            chain = ChainState(picked, Metadata() if names else contents.metadata)
            states = dict(zip(names or contents.entries, picked, strict=True))
        except Sparse8Error as error:
            obstacle = explain(error, ["layer"])
    report = {
        "kind": "chain" if chain else "layers",
        "layers": [_layer(name, state) for name, state in states.items()],
        "refusals": refusals,
        "obstacle": obstacle,
        **(_whole_model(chain) if chain else {}),
    }
    return Inspection(report, states)


def _layer(name: str, state: LayerState) -> dict[str, Any]:
    return {
        "name": name,
        "out_features": state.out_features,
        "in_features": state.in_features,
        "block": state.block,
        "sparsity": state.sparsity,
        "per_tensor": state.per_tensor,
        "symmetric": not state.weight_zero_points.any(),
        "bias": state.bias is not None,
        "bounded": any(getattr(state, field) is not None for field in BOUND_FIELDS),
        **state.defaults._asdict(),
    }


def _checkpoint(path: Path, names: Sequence[str] | None) -> Inspection:
    checkpoint = formats.read_checkpoint(path)
    layers, refusals = [], []
    for name in formats.layers_named(checkpoint, names) if names else checkpoint.layers:
        try:
            matrix = checkpoint.matrix(name)
            weight = matrix.read()
        except FormatError as error:
            refusals.append(f"layer {shown(name)}: {error}")
            continue
        zeros = 1 - np.count_nonzero(weight) / (weight.size or 1)
        layers.append({"name": name, "shape": matrix.shape, "dtype": matrix.dtype, "zeros": zeros})
    return Inspection({"kind": "checkpoint", "layers": layers, "refusals": refusals}, {})
