"""A network's graph as our safetensors form keeps it, and the picking of its layers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

from sparse8.errors import FormatError, LimitError, StateError, blaming, shown
from sparse8.formats.contents import Contents, Entry, cannot_chain
from sparse8.formats.limits import Limits
from sparse8.formats.onnx import parsing, upload_checks
from sparse8.formats.weights import qparams_fields
from sparse8.graph.node import node_label
from sparse8.spec.metadata import Metadata
from sparse8.spec.network import DOMAIN, LayerUse, NetworkState, names_read
from sparse8.spec.state import LayerState


def description_of(network: NetworkState) -> dict[str, Any]:
    """What a network has besides its graph and its layers' states."""
    return {"names": list(network.layers), "dynamic": network.dynamic, "left_out": network.left_out}


def graph_of(network: NetworkState) -> bytes:
    try:
        data: bytes = network.model.SerializeToString()
    except EncodeError:
        raise LimitError(
            "the network's graph, without its layers, is past the 2 GiB that ONNX allows"
        ) from None
    return data


def network_of(
    graph: memoryview, description: Any, layers: Sequence[Any], metadata: Metadata, limits: Limits
) -> NetworkState:
    match description:
        case {"names": list(names), "dynamic": str(dynamic), "left_out": dict(left_out)} if all(
            isinstance(text, str) for text in (*names, *left_out.values())
        ) and len(set(names)) == len(names) == len(layers):
            pass
        case _:
            raise FormatError(
                f"the network is described as {shown(description)}; it must have dynamic, "
                f"left_out, and different names for its {len(layers)} layers"
            )
    limits.check("max_layers", len(layers), "the number of layers")
    model = parsing.parse(graph, limits)
    if limits.untrusted and (objection := upload_checks.objection(model)):
        raise FormatError(objection)
    states, size = {}, 0
    for name, fields in zip(names, layers, strict=True):
        with blaming(f"layer {shown(name)}"):
            states[name] = LayerState.parse(fields)
        size += states[name].weight_values.nbytes
        limits.check_layer(states[name], size)
    try:
        return NetworkState(model, states, dynamic, left_out, metadata)
    except StateError as error:
        raise FormatError(f"the network is not valid: {error}") from None


def contents_of(network: NetworkState) -> Contents:
    uses = {use.layer: use for use in reversed(network.uses)}
    entries = {
        name: Entry(
            (state.out_features, state.in_features),
            partial(_as_used, network, uses[name]),
            partial(_before, network, uses, name),
        )
        for name, state in network.layers.items()
    }
    return Contents(entries, "the file holds a network, not a plain chain", lambda: network)


def _as_used(network: NetworkState, use: LayerUse) -> LayerState:
    """The layer, with what its node and its network say as its defaults."""
    state = network.layers[use.layer]
    call = use.call(state)
    fields = qparams_fields("input", call.input_qparams) | qparams_fields(
        "output", call.output_qparams
    )
    if "activation" in use.parameters:
        fields["activation"] = call.activation
    if not call.input_qparams:
        fields["dynamic"] = "row" if network.dynamic == "row" else state.dynamic and "tensor"
    return state.replace(**fields)


def _before(
    network: NetworkState, uses: Mapping[str, LayerUse], name: str, following: str, is_stated: bool
) -> LayerState:
    """If the layer feeds `following` through other operators, the pick must say what they do."""
    first_operators: dict[str, str | None] = {uses[name].output: None}
    for node in network.model.graph.node:
        read = [first_operators[each] for each in names_read(node) if each in first_operators]
        if read and node.domain != DOMAIN:
            first_operators |= dict.fromkeys(node.output, read[0] or node_label(node))
    if not is_stated and (between := first_operators.get(uses[following].input)):
        raise cannot_chain(following, between)
    return _as_used(network, uses[name])
