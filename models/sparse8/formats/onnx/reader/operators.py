"""Each ONNX node as its part in a layer. A product is matched from its last node."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.chains.operator_ir import Bounds, Operator
from sparse8.formats.onnx.reader.file_graph import FileGraph
from sparse8.formats.onnx.reader.products import Products
from sparse8.graph import FusedNode, Node
from sparse8.graph.fusions import fuse_activations
from sparse8.graph.passes.elimination import is_no_op
from sparse8.spec import activations
from sparse8.spec.values import Array


def operators_of(graph: FileGraph) -> list[Operator]:
    """In order. A node inside a product stays only if something else reads it."""
    fused = graph.copy()
    fuse_activations(fused)
    roles, wanted, steps = _Roles(graph), set(graph.outputs), []
    for node in reversed(fused.nodes):
        if roles.inner.isdisjoint(node.outputs) or not wanted.isdisjoint(node.outputs):
            steps.append(roles.of(node))
            wanted.update(steps[-1].inputs)
    return steps[::-1]


class _Roles:
    def __init__(self, graph: FileGraph) -> None:
        self._graph, self._constants, self._products = graph, graph.constants, Products(graph)
        self.inner: set[str] = set()

    def of(self, node: Node) -> Operator:
        step = Operator("other", node.name, node.proto.op_type, node.reads, node.outputs)
        if isinstance(node, FusedNode):
            name = node.fusion.name
            operator = activations.ACTIVATIONS[name].operator or name
            return Operator(
                "activation", node.name, operator, node.inputs, node.outputs, activation=name
            )
        if len(node.outputs) != 1 or not node.writes or node.writes[0] in self._constants:
            return step
        if product := self._products.ending_at(node):
            self.inner.update(product.inner)
            return product
        return self._elementwise(step, node) or step

    def _elementwise(self, step: Operator, node: Node) -> Operator | None:
        graph, names = self._graph, node.operands(8)
        x, y = names[0], node.outputs[0]
        unary = partial(replace, step, inputs=[x])
        match node.operator:
            case "QuantizeLinear" if self._are_constant(names[1:3]) and names[1]:
                return unary(
                    role="requantize", output_qparams=partial(graph.qparams, y, *names[1:3])
                )
            case "DequantizeLinear" if self._are_constant(names[1:3]) and names[1]:
                return unary(role="requantize", input_qparams=partial(graph.qparams, *names[:3]))
            case "Identity" | "Cast" if x and is_no_op(graph, node):
                return unary(role="identity")
            case "Clip" if all(graph.constants.width(name) == 1 for name in names[1:3] if name):
                return unary(role="clip", bounds=partial(self._clip_bounds, node))
            case "Add" | "com.microsoft.BiasGelu" | "Max" | "Min" if len(node.inputs) == 2:
                return self._with_vector(step, node, *names[:2]) or self._with_vector(
                    step, node, *names[1::-1]
                )
            case "com.microsoft.QLinearAdd" if names[6]:
                return self._quantized_bias(step, names[:3], names[3:6], names[6:]) or (
                    self._quantized_bias(step, names[3:6], names[:3], names[6:])
                )
        return None

    def _are_constant(self, names: Iterable[str]) -> bool:
        return all(name in self._constants for name in names if name)

    def _with_vector(self, step: Operator, node: Node, x: str, vector: str) -> Operator | None:
        if (width := self._constants.width(vector)) is None:
            return None
        step = replace(step, inputs=[x], width=width)
        if len(self._constants.shape(vector) or ()) > 1:
            step.inexact = "its constant may add dimensions"
        if node.operator == "Max":
            return replace(step, role="clip", bounds=lambda: (self._bound(vector), math.inf))
        if node.operator == "Min":
            return replace(step, role="clip", bounds=lambda: (-math.inf, self._bound(vector)))
        step.bias = partial(self._graph.real, vector)
        if node.operator == "com.microsoft.BiasGelu":
            return replace(step, role="activation", activation=activations.GELU)
        return replace(step, role="bias")

    def _quantized_bias(
        self, step: Operator, x: list[str], bias: list[str], output_qparams: list[str]
    ) -> Operator | None:
        """`x` and `bias` each name a tensor and its qparams."""
        graph = self._graph
        if (width := graph.constants.width(bias[0])) is None:
            return None
        step = replace(step, role="bias", inputs=x[:1], width=width)
        step.input_qparams = partial(graph.qparams, *x)
        step.output_qparams = partial(graph.qparams, step.outputs[0], *output_qparams)
        return replace(step, bias=partial(graph.real, *bias))

    def _clip_bounds(self, node: Node) -> Bounds:
        _, low, high = node.operands(3)
        # Before opset 11 the bounds were attributes.
        return (
            self._bound(low) if low else node.attribute("min", -math.inf),
            self._bound(high) if high else node.attribute("max", math.inf),
        )

    def _bound(self, name: str) -> Array:
        bound = self._constants[name].ravel().astype(np.float64)
        if np.isnan(bound).any():
            raise FormatError(f"the bound {shown(name)} is NaN; it must be a number")
        return bound
