"""ONNX graphs with int8 linear layers, as chains and as networks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson
from onnx import ModelProto

from sparse8.errors import FormatError, LimitError, StateError, blaming, shown
from sparse8.formats import json
from sparse8.formats.chains.finder import ChainFinder
from sparse8.formats.contents import Contents
from sparse8.formats.limits import Limits
from sparse8.formats.onnx import parsing, upload_checks
from sparse8.formats.onnx.reader.file_graph import FileGraph
from sparse8.formats.onnx.reader.network import network_of
from sparse8.formats.onnx.reader.operators import operators_of
from sparse8.formats.onnx.writer import models
from sparse8.formats.weights import qparams_fields
from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.model import ChainState
from sparse8.spec.network import NetworkState
from sparse8.spec.state import LayerState

_METADATA = "sparse8.metadata"
_USUAL_RANK = 2


def scan(data: bytes, limits: Limits, folder: Path | None = None) -> Contents:
    model = parsing.parse(data, limits)
    metadata = _take_metadata(model, limits)
    objection = upload_checks.objection(model) if limits.untrusted else None
    model = parsing.flattened(model, limits)
    graph = FileGraph(model, limits, folder)
    # Our own files spell out every bound.
    qparams_clip = model.producer_name != models.PRODUCER
    finder = ChainFinder(operators_of(graph), graph.inputs, graph.outputs, qparams_clip)
    if objection and not finder.layers:
        raise FormatError(objection)

    def network() -> NetworkState:
        if objection:
            raise FormatError(objection)
        return network_of(graph, finder, limits, folder)

    contents = replace(finder.contents(), metadata=metadata)
    if not contents.obstacle:
        contents = _decoded(contents, model, limits)
    if contents.obstacle:
        return replace(contents, network=network)
    rank = len(graph.header.graph.input[0].type.tensor_type.shape.dim)
    if rank not in (0, _USUAL_RANK):
        metadata = Metadata.parse(metadata.to_fields() | {"input_rank": rank})
    return replace(contents, metadata=metadata)


def _take_metadata(model: ModelProto, limits: Limits) -> Metadata:
    for entry in model.metadata_props:
        if entry.key == _METADATA:
            fields = json.parse(str(entry.value).encode(), limits.max_json_depth)
            model.metadata_props.remove(entry)
            return Metadata.parse(fields)
    return NO_METADATA


def _decoded(chain: Contents, model: ModelProto, limits: Limits) -> Contents:
    """A graph is a chain only if all its layers can run, so each is decoded now."""
    states, size = {}, 0
    # Picking meets the same limit, unless it picks fewer layers.
    with suppress(LimitError):
        limits.check("max_layers", len(chain.entries), "the number of layers")
        for name, entry in chain.entries.items():
            try:
                with blaming(f"layer {shown(name)}"):
                    states[name] = entry.decode()
            except (FormatError, StateError) as error:
                return replace(chain, obstacle=str(error))
            size += states[name].weight_values.nbytes
            limits.check_layer(states[name], size)
        last = next(reversed(states))
        states[last] = _with_recorded_qparams(states[last], model, limits)
    decoded = {
        name: replace(chain.entries[name], decode=partial(LayerState.parse, state))
        for name, state in states.items()
    }
    return replace(chain, entries={**chain.entries, **decoded})


def _with_recorded_qparams(state: LayerState, model: ModelProto, limits: Limits) -> LayerState:
    for entry in model.metadata_props:
        if entry.key == models.OUTPUT_QPARAMS and state.output_scale is None:
            match json.parse(str(entry.value).encode(), limits.max_json_depth):
                case [scale, zero_point]:
                    return state.replace(**qparams_fields("output", (scale, zero_point)))
    return state


def write(model: ChainState | NetworkState, exact: bool = True) -> bytes:
    """Unless `exact`, in the form that ONNX Runtime runs fastest, which is for timing it fairly.

    That form has int8 weights, and one scale for each activation.
    """
    if isinstance(model, NetworkState):
        proto = models.of_network(model, exact)
    else:
        proto = models.of_chain(model.layers, model.metadata.input_rank or _USUAL_RANK, exact)
    if model.metadata:
        value = orjson.dumps(model.metadata.to_fields()).decode()
        proto.metadata_props.add(key=_METADATA, value=value)
    data: bytes = proto.SerializeToString()
    return data
