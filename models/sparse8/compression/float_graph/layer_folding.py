"""Each layer takes in what it can of its neighbours: biases, batch norms, factors, activations."""

from dataclasses import replace

import numpy as np

from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.graph import FusedNode, Graph, Linear, Node
from sparse8.graph.fusions import fuse_activations
from sparse8.graph.passes.elimination import is_no_op
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN
from sparse8.spec.values import Array

#: `x * gain + shift`, for each channel.
Affine = tuple[Array, Array]


def fold_neighbours(source: FloatGraph) -> FloatGraph:
    """Each layer must have one use."""
    folded = replace(source, graph=source.graph.copy(), layers=dict(source.layers))
    _fold_affine_outputs(folded)
    fold_activations(folded.graph)
    _fold_batch_norm_inputs(folded)
    return folded


def _fold_affine_outputs(folded: FloatGraph) -> None:
    graph, layers = folded.graph, folded.layers
    replacements: dict[Node, list[Node]] = {}
    for node in folded.linears:
        y, name = node.writes[0], node.layer
        while reader := graph.only_consumer(y):
            if affine := _affine(reader, y, layers[name], graph):
                layers[name] = layers[name].followed_by(*affine, _batch_norm_name(reader))
            elif not is_no_op(graph, reader):
                break
            y, replacements[reader] = reader.writes[0], []
        replacements[node] = [node.replace(output=y)]
    graph.replace_nodes(replacements)


def fold_activations(graph: Graph) -> None:
    """Our nodes take in the activations that follow them."""
    fused = graph.copy()
    fuse_activations(fused)
    replacements: dict[Node, list[Node]] = {}
    for node in fused.nodes:
        if node.proto.domain == DOMAIN and not isinstance(node, FusedNode):
            reader = fused.only_consumer(node.writes[0])
            if isinstance(reader, FusedNode) and node.attribute("activation") is None:
                ending = node.replace(output=reader.writes[0], activation=reader.fusion.name)
                replacements |= {inner: [] for inner in reader.body} | {node: [ending]}
    graph.replace_nodes(replacements)


def _fold_batch_norm_inputs(folded: FloatGraph) -> None:
    """A batch norm after an activation goes into the next layer."""
    graph, layers = folded.graph, folded.layers
    replacements: dict[Node, list[Node]] = {}
    for node in folded.linears:
        norm = graph.only_consumer(y := node.writes[0])
        if norm and norm.operator == "BatchNormalization":
            affine = _affine(norm, y, layers[node.layer], graph)
            following = graph.only_consumer(norm.writes[0])
            if affine and isinstance(following, Linear):
                name = following.layer
                layers[name] = layers[name].preceded_by(*affine, _batch_norm_name(norm))
                replacements |= {norm: [], following: [following.replace([y])]}
    graph.replace_nodes(replacements)


def _batch_norm_name(node: Node) -> str | None:
    return node.name or node.writes[0] if node.operator == "BatchNormalization" else None


def _affine(node: Node, x: str, layer: FloatLayer, graph: Graph) -> Affine | None:
    """What a node does to the layer's output `x`, if that is only to scale and shift channels."""
    one, zero = np.ones(layer.out_features), np.zeros(layer.out_features)
    constants, rank = graph.constants, graph.rank(x)
    others = [name for name in node.inputs if name != x]
    if not others or any(
        constants.width(name) not in (1, layer.out_features)
        or len(constants.shape(name) or ()) > max(rank, 1)
        for name in others
    ):
        return None
    first, *rest = (constants[name].ravel().astype(np.float64) * one for name in others)
    with np.errstate(all="ignore"):
        match node.operator, node.inputs[0] == x:
            case "Add", _:
                affine = one, first
            case "Sub", True:
                affine = one, -first
            case "Mul", _:
                affine = first, zero
            case "Div", True:
                affine = 1 / first, zero
            # Its channels are axis 1, so only in a matrix are they the layer's.
            case "BatchNormalization", True if rank == 2 and len(node.outputs) == 1:
                shift, mean, variance = rest
                gain = first / np.sqrt(variance + node.attribute("epsilon", 1e-5))
                affine = gain, shift - mean * gain
            case _:
                return None
    return affine if np.isfinite(affine).all() else None
