"""From a float ONNX model to a graph in which each linear layer is one node."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from sparse8.advice import warn
from sparse8.compression.float_graph.graph import FloatGraph, Layers
from sparse8.compression.float_graph.layer_folding import fold_neighbours
from sparse8.compression.float_graph.scikit_learn import (
    class_labels,
    keep_tensor_outputs,
    spell_out_scalers,
)
from sparse8.compression.float_graph.token_narrowing import narrow_to_pooled_tokens
from sparse8.compression.float_graph.weight_sharing import share_weights
from sparse8.errors import FormatError, shown
from sparse8.formats.limits import NO_LIMITS
from sparse8.formats.onnx import parsing
from sparse8.formats.onnx.external_data import load_external_data
from sparse8.formats.onnx.reader.left_out import left_out
from sparse8.graph import Graph, Linear, Node, passes
from sparse8.graph.tensor_types import element_type
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN, layer_node

_FLOATS = "float32", "float16", "float64"
_QUANTIZED = re.compile("MatMulInteger|QLinearMatMul|QGemm|DynamicQuantizeMatMul|MatMulNBits")


class FloatFile(NamedTuple):
    #: With all of its data, and with tensors of numbers for outputs.
    model: ModelProto
    #: A classifier's class names, one for each column of its scores.
    labels: tuple[str, ...] | None


def read_float_model(path: Path) -> FloatFile:
    model = parsing.flattened(parsing.parse(path.read_bytes(), NO_LIMITS), NO_LIMITS)
    load_external_data(model, path.parent)
    for each in model.graph.input:
        if each.type.tensor_type.elem_type == TensorProto.STRING:
            raise FormatError(
                f"the input {shown(each.name)} is text, and a network takes only numbers; encode "
                "that column before the model, and export the model without its encoder"
            )
    labels = class_labels(model)
    for name in keep_tensor_outputs(model):
        kept = "; the class names are stored with the model" if labels else ""
        warn(f"the output {shown(name)} is left out, as it is no tensor of numbers{kept}")
    graph = Graph(model)
    graph.value_info = []
    passes.eliminate_dead_nodes(graph)
    return FloatFile(graph.to_model(), labels)


def of_onnx(model: ModelProto) -> FloatGraph:
    return share_weights(narrow_to_pooled_tokens(fold_neighbours(find_layers(model))))


def find_layers(model: ModelProto) -> FloatGraph:
    """Takes every product with a constant float matrix."""
    graph = Graph(model)
    if any(node.proto.domain == DOMAIN for node in graph.nodes):
        raise FormatError(f"the graph has a node of the domain {DOMAIN}, which ONNX files lack")
    graph.detach()
    passes.simplify(graph)
    if spell_out_scalers(graph):
        passes.infer_types(graph)
    passes.fold_constants_lazily(graph)  # a weight may come from DequantizeLinear
    layers: Layers = {}
    replacements = {}
    for node in graph.nodes:
        if layer := _layer(node, graph, layers):
            layers[layer.name] = layer
            replacements[node] = _nodes(node, layer, graph.dtype(node.inputs[1]))
    if not layers:
        if any(_QUANTIZED.match(node.proto.op_type) for node in graph.nodes):
            raise FormatError(
                "the graph's layers are quantized already; run it as it is, or compress the "
                "float model that it came from"
            )
        raise FormatError(
            "the graph has no linear layer to compress: no MatMul or Gemm of its main graph "
            "multiplies by a constant float matrix"
        )
    graph.replace_nodes(replacements)
    passes.eliminate_dead_nodes(graph)
    reasons = left_out(graph, {})
    graph.detach()
    passes.infer_types(graph)
    return FloatGraph(graph, layers, reasons)


def _layer(node: Node, graph: Graph, taken: Collection[str]) -> FloatLayer | None:
    constants, (x, weight, addend) = graph.constants, node.operands(3)
    if node.operator not in ("MatMul", "Gemm") or x in constants or node.attribute("transA", 0):
        return None
    shape = constants.shape(weight) or ()
    if len(shape) != 2 or not all(shape) or graph.dtype(weight) not in _FLOATS:
        return None
    is_out_by_in, beta = node.attribute("transB", 0), node.attribute("beta", 1.0)
    channels, bias = shape[not is_out_by_in], None
    if addend and constants.width(addend) in (1, channels):
        bias = np.broadcast_to(beta * constants[addend].ravel(), channels)
    elif addend and beta != 1:
        return None
    matrix = node.attribute("alpha", 1.0) * constants[weight]
    name = _name(node, weight, taken)
    return FloatLayer.parse(matrix if is_out_by_in else matrix.T, bias, NONE, name)


def _name(node: Node, weight: str, taken: Collection[str]) -> str:
    """PyTorch's exporters leave a module's path in the weight's name, or else in the node's."""
    if weight.endswith(".weight"):
        stem = weight.removesuffix(".weight")
    elif node.name.startswith("/") and node.name.count("/") > 1:
        stem = ".".join(node.name.split("/")[1:-1])
    else:
        stem = weight
    names = (f"{stem}_{count}" if count else stem for count in range(len(taken) + 1))
    return next(name for name in names if name not in taken)


def _nodes(node: Node, layer: FloatLayer, dtype: str) -> list[Node]:
    (x, _, addend), y = node.operands(3), node.writes[0]

    def applied(x: str, y: str) -> Node:
        return Linear(layer_node(layer.name, x, y), layer.in_features, layer.out_features)

    nodes = [applied(x, f"{y}:product")]
    if dtype != "float32":
        nodes = [
            Node.new("Cast", [x], f"{y}:input", to=TensorProto.FLOAT),
            applied(f"{y}:input", f"{y}:float"),
            Node.new("Cast", [f"{y}:float"], f"{y}:product", to=element_type(dtype)),
        ]
    if addend and layer.bias is None:
        nodes.append(Node.new("Add", [f"{y}:product", addend], y))
    return [*nodes[:-1], nodes[-1].replace(output=y)]
