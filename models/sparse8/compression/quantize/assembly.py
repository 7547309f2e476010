"""Puts int8 layers into their graph."""

from collections.abc import Mapping

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from sparse8.compression.float_graph.graph import with_nodes
from sparse8.compression.float_graph.rewriting import layer_name
from sparse8.compression.quantize.quantizing import Quantized
from sparse8.formats.onnx.nodes import attribute
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.spec.model import ChainState
from sparse8.spec.network import DOMAIN, NetworkState

Definition = ChainState | NetworkState


def assembled(
    model: ModelProto, layers: Mapping[str, Quantized], left_out: Mapping[str, str]
) -> Definition:
    """A chain if the graph is one, and otherwise a network."""
    nodes: list[NodeProto] = []
    added: list[TensorProto] = []
    for node in model.graph.node:
        if node.domain == DOMAIN and (levelling := layers[layer_name(node)].levelling):
            x, (shift, gain, centred, level) = (
                node.input[0],
                (f"{node.output[0]}:{it}" for it in ("shift", "gain", "centred", "level")),
            )
            added += map(numpy_helper.from_array, levelling, (shift, gain))
            nodes.append(helper.make_node("Sub", [x, shift], [centred]))
            nodes.append(helper.make_node("Mul", [centred, gain], [level]))
            node = NodeProto.FromString(node.SerializeToString())
            node.input[0] = level
        nodes.append(node)
    states = {name: each.state for name, each in layers.items()}
    network = NetworkState(with_nodes(model, nodes, added), states, "row", left_out)
    if not is_chain(network.model):
        return network
    return ChainState([states[use.layer].replace(**use.parameters) for use in network.uses])


def is_chain(model: ModelProto) -> bool:
    graph = model.graph
    if len(graph.input) != 1 or len(graph.output) != 1:
        return False
    name = graph.input[0].name
    for node in graph.node:
        is_cast = node.op_type == "Cast" and attribute(node, "to", "i", 0) == TensorProto.FLOAT
        is_open = node.domain == DOMAIN or node.op_type == "Identity" or is_cast
        if not is_open or list(node.input) != [name]:
            return False
        name = node.output[0]
    return bool(graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT)


def runnable(definition: Definition) -> Model | Network:
    if isinstance(definition, NetworkState):
        return Network(definition)
    return Model(map(SparseLinear, definition))
