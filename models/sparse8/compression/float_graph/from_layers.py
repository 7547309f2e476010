"""Graphs whose layers are known already: a chain, and a traced module."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import ModelProto, TensorProto, helper

from sparse8.compression.float_graph.graph import FloatGraph, Layers
from sparse8.compression.float_graph.layer_folding import fold_activations
from sparse8.graph import Graph, Linear, Node, passes
from sparse8.graph.proto_traversal import unused_name
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN, layer_node

_OPSET, _IR_VERSION = 17, 8


def of_chain(
    chain: Sequence[FloatLayer], input: str = "input", output: str = "output"
) -> FloatGraph:
    layers: Layers = {}
    nodes, x = [], input
    for count, layer in enumerate(chain, 1):
        name = unused_name(layer.name, set(layers))
        layers[name] = replace(layer, name=name, activation=NONE)
        y = output if count == len(chain) else f"{output}:{count}"
        activation = None if layer.activation == NONE else layer.activation
        nodes.append(layer_node(name, x, y, activation=activation))
        x = y
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])]
        for name, width in ((input, chain[0].in_features), (output, chain[-1].out_features))
    )
    model = helper.make_model(
        helper.make_graph(nodes, "chain", inputs, outputs),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return of_trace(model, layers)


def of_trace(model: ModelProto, layers: Layers) -> FloatGraph:
    """`model` has our nodes. The layers keep their weights, and those that none uses go."""
    graph = Graph(model)
    passes.eliminate_dead_nodes(graph)
    used: Layers = {}
    linears: dict[Node, list[Node]] = {}
    for node in (each for each in graph.nodes if each.proto.domain == DOMAIN):
        name = node.attribute("layer", b"").decode()
        layer = used[name] = layers[name]
        linears[node] = [Linear(node.proto, layer.in_features, layer.out_features)]
    graph.replace_nodes(linears)
    graph.detach()
    passes.simplify(graph)
    fold_activations(graph)
    return FloatGraph(graph, used)
