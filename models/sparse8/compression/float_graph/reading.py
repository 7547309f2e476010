"""From a float ONNX model to a graph in which each linear layer is one node."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from sparse8.advice import warn
from sparse8.compression.float_graph.graph import FloatGraph, Layers, with_nodes
from sparse8.errors import FormatError, shown
from sparse8.formats.limits import NO_LIMITS
from sparse8.formats.onnx import document
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.external import is_external, with_data
from sparse8.formats.onnx.leftovers import left_out
from sparse8.formats.onnx.nodes import (
    attribute,
    every_tensor,
    in_running_order,
    kind,
    needed_for,
    operands,
)
from sparse8.spec.activations import NONE
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.network import DOMAIN, ELEMENT_TYPES, layer_node

_FLOATS = {
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "float64": TensorProto.DOUBLE,
}
_QUANTIZED = re.compile("MatMulInteger|QLinearMatMul|QGemm|DynamicQuantizeMatMul|MatMulNBits")


def read_model(path: Path) -> ModelProto:
    """The file's model with all of its data, and with tensors for outputs."""
    model = document.flattened(document.parse(path.read_bytes(), NO_LIMITS), NO_LIMITS)
    for tensor in filter(is_external, every_tensor(model)):
        tensor.CopyFrom(with_data(tensor, path.parent))
    _keep_tensor_outputs(model)
    return with_nodes(model, in_running_order(model.graph.node))


def _keep_tensor_outputs(model: ModelProto) -> None:
    """skl2onnx ends a classifier in a list of dictionaries, and its labels may be text."""
    graph = model.graph
    zipped = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    for output in graph.output:
        if node := zipped.get(output.name):
            classes = sum(len(each.ints) + len(each.strings) for each in node.attribute)
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, classes]))
            warn(f"the output {shown(output.name)} is now a matrix, with a column for each class")
    for output in list(graph.output):
        if output.type.tensor_type.elem_type not in ELEMENT_TYPES and len(graph.output) > 1:
            graph.output.remove(output)
            warn(f"the output {shown(output.name)} is left out, as it is no tensor of numbers")


def float_graph(model: ModelProto) -> FloatGraph:
    """Takes every product with a constant float matrix."""
    constants = Constants(model.graph, model.graph.node, NO_LIMITS, None)
    layers: Layers = {}
    nodes: list[NodeProto] = []
    for node in model.graph.node:
        if node.domain == DOMAIN:
            raise FormatError(f"the graph has a node of the domain {DOMAIN}, which ONNX files lack")
        if layer := _layer(node, constants, layers):
            layers[layer.name] = layer
            nodes += _nodes(node, layer, _FLOATS[constants.type_of(node.input[1])])
        else:
            nodes.append(node)
    if not layers:
        if any(_QUANTIZED.match(node.op_type) for node in nodes):
            raise FormatError(
                "the graph's layers are quantized already; run it as it is, or compress the "
                "float model that it came from"
            )
        raise FormatError(
            "the graph has no linear layer to compress: no MatMul or Gemm of its main graph "
            "multiplies by a constant float matrix"
        )
    nodes = needed_for([output.name for output in model.graph.output], nodes)
    return FloatGraph(with_nodes(model, nodes), layers, left_out(nodes, {}, constants))


def _layer(node: NodeProto, constants: Constants, taken: Collection[str]) -> FloatLayer | None:
    x, weight, addend = operands(node, 3)
    if kind(node) not in ("MatMul", "Gemm") or x in constants or attribute(node, "transA", "i", 0):
        return None
    shape = constants.shape(weight) or ()
    if len(shape) != 2 or not all(shape) or constants.type_of(weight) not in _FLOATS:
        return None
    is_out_by_in, beta = attribute(node, "transB", "i", 0), attribute(node, "beta", "f", 1)
    channels, bias = shape[not is_out_by_in], None
    if addend and constants.width(addend) in (1, channels):
        bias = np.broadcast_to(beta * constants.array(addend).ravel(), channels)
    elif addend and beta != 1:
        return None
    matrix = attribute(node, "alpha", "f", 1) * constants.array(weight)
    name = _name(node, weight, taken)
    return FloatLayer.parse(matrix if is_out_by_in else matrix.T, bias, NONE, name)


def _name(node: NodeProto, weight: str, taken: Collection[str]) -> str:
    """PyTorch's exporters leave a module's path in the weight's name, or else in the node's."""
    if weight.endswith(".weight"):
        stem = weight.removesuffix(".weight")
    elif str(node.name).startswith("/") and node.name.count("/") > 1:
        stem = ".".join(node.name.split("/")[1:-1])
    else:
        stem = weight
    names = (f"{stem}_{count}" if count else stem for count in range(len(taken) + 1))
    return next(name for name in names if name not in taken)


def _nodes(node: NodeProto, layer: FloatLayer, element: int) -> list[NodeProto]:
    x, _, addend = operands(node, 3)
    y = node.output[0]
    nodes = [layer_node(layer.name, x, f"{y}:product")]
    if element != TensorProto.FLOAT:
        nodes = [
            helper.make_node("Cast", [x], [f"{y}:input"], to=TensorProto.FLOAT),
            layer_node(layer.name, f"{y}:input", f"{y}:float"),
            helper.make_node("Cast", [f"{y}:float"], [f"{y}:product"], to=element),
        ]
    if addend and layer.bias is None:
        nodes.append(helper.make_node("Add", [f"{y}:product", addend], [y]))
    nodes[-1].output[0] = y
    return nodes
