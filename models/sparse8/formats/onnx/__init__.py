"""ONNX graphs with int8 linear layers, as chains and as networks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson
from onnx import ModelProto

from sparse8.errors import FormatError, LimitError, StateError, shown
from sparse8.formats import json
from sparse8.formats.contents import Contents, blaming
from sparse8.formats.graph import Graph
from sparse8.formats.limits import Limits
from sparse8.formats.onnx import document, export, vetting
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.extraction import extract
from sparse8.formats.onnx.lowering import lower
from sparse8.formats.onnx.nodes import in_running_order
from sparse8.formats.onnx.unfusing import expose_layers
from sparse8.formats.weights import qparams_fields
from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.model import ChainState
from sparse8.spec.network import NetworkState
from sparse8.spec.state import LayerState

_METADATA = "sparse8.metadata"


def scan(data: bytes, limits: Limits, folder: Path | None = None) -> Contents:
    model = document.parse(data, limits)
    metadata = _take_metadata(model, limits)
    objection = vetting.objection(model) if limits.untrusted else None
    model = document.flattened(model, limits)
    expose_layers(model)
    nodes = in_running_order(model.graph.node)
    constants = Constants(model.graph, nodes, limits, folder)
    # Older exporters list the weights among the inputs.
    inputs = [item.name for item in model.graph.input if item.name not in constants.stored]
    outputs = [item.name for item in model.graph.output]
    # Our own files spell out every bound.
    qparams_clip = model.producer_name != export.PRODUCER
    graph = Graph(lower(nodes, outputs, constants), inputs, outputs, qparams_clip)
    if objection and not graph.layers:
        raise FormatError(objection)

    def network() -> NetworkState:
        if objection:
            raise FormatError(objection)
        return extract(model, nodes, graph, constants, limits, folder)

    contents = replace(graph.contents(), metadata=metadata)
    if not contents.obstacle:
        contents = _decoded(contents, model, limits)
    return replace(contents, network=network) if contents.obstacle else contents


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
        if entry.key == export.OUTPUT_PAIR and state.output_scale is None:
            match json.parse(str(entry.value).encode(), limits.max_json_depth):
                case [scale, zero_point]:
                    return state.replace(**qparams_fields("output", (scale, zero_point)))
    return state


def write(model: ChainState | NetworkState, exact: bool = True) -> bytes:
    """Unless `exact`, in the form that ONNX Runtime runs fastest, which is for timing it fairly.

    That form has int8 weights, and one pair for each tensor.
    """
    if isinstance(model, NetworkState):
        proto = export.of_network(model, exact)
    else:
        proto = export.of_chain(model.layers, exact)
    if model.metadata:
        value = orjson.dumps(model.metadata.to_fields()).decode()
        proto.metadata_props.add(key=_METADATA, value=value)
    data: bytes = proto.SerializeToString()
    return data
