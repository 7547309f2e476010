"""Rewrites that keep a graph's function: each layer takes in what it can of its neighbours."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from sparse8.compression.float_graph.graph import FloatGraph, with_nodes
from sparse8.formats.limits import NO_LIMITS
from sparse8.formats.onnx import formulas
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.matching import matches
from sparse8.formats.onnx.nodes import attribute, kind
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.spec.activations import GELU, RELU
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN, names_read
from sparse8.spec.values import Array

#: `x * gain + shift`, for each channel.
Affine = tuple[Array, Array]


class _Editor:
    """A copy of a model's nodes, to change in place."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        self.constants = Constants(model.graph, model.graph.node, NO_LIMITS, None)
        self.outputs = {output.name for output in model.graph.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(names_read(node)):
                self.readers[name].append(node)
        self.layer_nodes = [node for node in self.nodes if node.domain == DOMAIN]

    def only_reader(self, name: str) -> NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def absorb(self, node: NodeProto, last: NodeProto) -> None:
        """`node` now gives what `last` gave, and the nodes between them are no longer needed."""
        node.output[0] = last.output[0]
        last.ClearField("output")

    def finished(self) -> ModelProto:
        return with_nodes(self.model, self.nodes)


def layer_name(node: NodeProto) -> str:
    return str(attribute(node, "layer", "s", b"").decode())


def folded(graph: FloatGraph) -> FloatGraph:
    """Layers take in their biases, batch norms, constant factors and activations."""
    editor, layers = _Editor(graph.model), dict(graph.layers)
    for node in editor.layer_nodes:
        name = layer_name(node)
        while (reader := editor.only_reader(node.output[0])) and (
            affine := _affine(reader, node.output[0], layers[name], editor.constants, graph.flow)
        ):
            layers[name] = _after(layers[name], affine, reader)
            editor.absorb(node, reader)
        _take_activation(editor, node)
        # A batch norm after the activation goes into the next layer.
        norm = editor.only_reader(node.output[0])
        if norm and kind(norm) == "BatchNormalization":
            affine = _affine(norm, node.output[0], layers[name], editor.constants, graph.flow)
            following = editor.only_reader(norm.output[0])
            if affine and following and following.domain == DOMAIN:
                layers[layer_name(following)] = _before(layers[layer_name(following)], affine, norm)
                editor.absorb(node, norm)
    return replace(graph, model=editor.finished(), layers=layers)


def with_activations(model: ModelProto) -> ModelProto:
    """Our nodes take in the activations that follow them."""
    editor = _Editor(model)
    for node in editor.layer_nodes:
        _take_activation(editor, node)
    return editor.finished()


def _take_activation(editor: _Editor, node: NodeProto) -> None:
    x = node.output[0]
    reader = editor.only_reader(x)
    if reader and kind(reader) == "Relu":
        activation, last = RELU, reader
    elif reader and kind(reader) == "Gelu":
        if attribute(reader, "approximate", "s", b"none") != b"none":
            return
        activation, last = GELU, reader
    elif end := _end_of_spelled_gelu(editor, x):
        activation, last = GELU, end
    else:
        return
    node.attribute.append(helper.make_attribute("activation", activation))
    editor.absorb(node, last)


def _end_of_spelled_gelu(editor: _Editor, x: str) -> NodeProto | None:
    near = [node for node in editor.readers[x] if node.output]
    near += [later for node in near for later in editor.readers[node.output[0]] if later.output]
    for last in near:
        for formula in formulas.ACTIVATION_FORMS[GELU]:
            for match in matches(formula, last.output[0], editor.constants):
                inside, made = {x, *match.inner}, {*match.inner, last.output[0]}
                readers = (reader for name in inside for reader in editor.readers[name])
                is_closed = all(made.intersection(reader.output) for reader in readers)
                if match.names["x"] == x and is_closed and inside.isdisjoint(editor.outputs):
                    return last
    return None


def _affine(
    node: NodeProto, x: str, layer: FloatLayer, constants: Constants, flow: Dataflow
) -> Affine | None:
    """What a node does to the layer's output `x`, if that is only to scale and shift channels."""
    one, zero = np.ones(layer.out_features), np.zeros(layer.out_features)
    rank, others = len(flow.inferred[x].shape), [name for name in node.input if name != x]
    is_cast = kind(node) == "Cast" and attribute(node, "to", "i", 0) == TensorProto.FLOAT
    if kind(node) == "Identity" or is_cast:
        return one, zero
    if not others or any(
        constants.width(name) not in (1, layer.out_features)
        or len(constants.shape(name) or ()) > max(rank, 1)
        for name in others
    ):
        return None
    first, *rest = (constants.array(name).ravel().astype(np.float64) * one for name in others)
    with np.errstate(all="ignore"):
        match kind(node), node.input[0] == x:
            case "Add", _:
                affine = one, first
            case "Sub", True:
                affine = one, -first
            case "Mul", _:
                affine = first, zero
            case "Div", True:
                affine = 1 / first, zero
            # Its channels are axis 1, so only in a matrix are they the layer's.
            case "BatchNormalization", True if rank == 2 and len(node.output) == 1:
                shift, mean, variance = rest
                gain = first / np.sqrt(variance + attribute(node, "epsilon", "f", 1e-5))
                affine = gain, shift - mean * gain
            case _:
                return None
    return affine if np.isfinite(affine).all() else None


def _after(layer: FloatLayer, affine: Affine, node: NodeProto) -> FloatLayer:
    gain, shift = affine
    bias = shift if layer.bias is None else layer.bias * gain + shift
    return _changed(layer, layer.weight * gain[:, None].astype(np.float32), bias, node)


def _before(layer: FloatLayer, affine: Affine, node: NodeProto) -> FloatLayer:
    gain, shift = affine
    bias = layer.weight @ shift + (0 if layer.bias is None else layer.bias)
    return _changed(layer, layer.weight * gain.astype(np.float32), bias, node)


def _changed(layer: FloatLayer, weight: Array, bias: Array, node: NodeProto) -> FloatLayer:
    norms = (str(node.name) or node.output[0],) if kind(node) == "BatchNormalization" else ()
    return replace(layer, weight=weight, bias=bias.astype(np.float32), folded=layer.folded + norms)
