"""ONNX nodes as operators. A pattern of several nodes is matched from its last one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import NodeProto

from sparse8.errors import FormatError, shown
from sparse8.formats.onnx import formulas
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.element_types import type_name
from sparse8.formats.onnx.matching import matches
from sparse8.formats.onnx.nodes import attribute, kind, operands
from sparse8.formats.onnx.products import Products
from sparse8.formats.operators import Bounds, Operator
from sparse8.spec import activations
from sparse8.spec.network import names_read
from sparse8.spec.values import Array


def lower(
    nodes: Sequence[NodeProto], outputs: Iterable[str], constants: Constants
) -> list[Operator]:
    """`nodes` are in running order. One inside a pattern stays only if something else reads it."""
    lowering, wanted, steps = _Lowering(constants), set(outputs), []
    for node in reversed(nodes):
        if lowering.inner.isdisjoint(node.output) or not wanted.isdisjoint(node.output):
            steps.append(lowering.step(node))
            wanted.update(steps[-1].inputs)
    return steps[::-1]


class _Lowering:
    def __init__(self, constants: Constants) -> None:
        self._constants, self._products = constants, Products(constants)
        self.inner: set[str] = set()

    def step(self, node: NodeProto) -> Operator:
        step = Operator("other", str(node.name), node.op_type, names_read(node), list(node.output))
        if len(node.output) != 1 or not node.output[0] or node.output[0] in self._constants:
            return step
        if product := self._products.ending_at(node):
            self.inner.update(product.inner)
            return product
        return self._activation(step, node) or self._elementwise(step, node) or step

    def _elementwise(self, step: Operator, node: NodeProto) -> Operator | None:
        constants, names = self._constants, operands(node, 8)
        x, y = names[0], node.output[0]
        unary = partial(replace, step, inputs=[x])
        match kind(node):
            case "QuantizeLinear" if self._are_constant(names[1:3]) and names[1]:
                return unary(role="recode", gives=partial(constants.pair, y, *names[1:3]))
            case "DequantizeLinear" if self._are_constant(names[1:3]) and names[1]:
                return unary(role="recode", takes=partial(constants.pair, *names[:3]))
            case "Identity":
                return unary(role="identity")
            case "Cast" if constants.type_of(x) == type_name(attribute(node, "to", "i", 0)):
                return unary(role="identity")
            case "Clip" if all(constants.width(name) == 1 for name in names[1:3] if name):
                return unary(role="clip", bounds=partial(self._clip_bounds, node))
            case "Add" | "BiasGelu" | "Max" | "Min" if len(node.input) == 2:
                return self._with_vector(step, node, *names[:2]) or self._with_vector(
                    step, node, *names[1::-1]
                )
            case "QLinearAdd" if names[6]:
                return self._quantized_bias(step, names[:3], names[3:6], names[6:]) or (
                    self._quantized_bias(step, names[3:6], names[:3], names[6:])
                )
        return None

    def _activation(self, step: Operator, node: NodeProto) -> Operator | None:
        ending = partial(replace, step, role="activation")
        # An attribute would make it another function, but for this one's default.
        is_plain = all((item.name, item.s) == ("approximate", b"none") for item in node.attribute)
        if (name := activations.of_operator(kind(node))) and is_plain:
            return ending(activation=name, inputs=operands(node, 1))
        for name, forms in formulas.ACTIVATION_FORMS.items():
            for form in (each for each in forms if each[-1].operator == kind(node)):
                for match in matches(form, node.output[0], self._constants):
                    self.inner.update(match.inner)
                    operator = activations.ACTIVATIONS[name].operator or name
                    return ending(activation=name, operator=operator, inputs=[match.names["x"]])
        return None

    def _are_constant(self, names: Iterable[str]) -> bool:
        return all(name in self._constants for name in names if name)

    def _with_vector(self, step: Operator, node: NodeProto, x: str, vector: str) -> Operator | None:
        if (width := self._constants.width(vector)) is None:
            return None
        step = replace(step, inputs=[x], width=width)
        if len(self._constants.shape(vector) or ()) > 1:
            step.inexact = "its constant may add dimensions"
        if kind(node) == "Max":
            return replace(step, role="clip", bounds=lambda: (self._bound(vector), math.inf))
        if kind(node) == "Min":
            return replace(step, role="clip", bounds=lambda: (-math.inf, self._bound(vector)))
        step.bias = partial(self._constants.real, vector)
        if kind(node) == "BiasGelu":
            return replace(step, role="activation", activation=activations.GELU)
        return replace(step, role="bias")

    def _quantized_bias(
        self, step: Operator, x: list[str], bias: list[str], output_qparams: list[str]
    ) -> Operator | None:
        """`x` and `bias` each name a tensor and its pair."""
        constants = self._constants
        if (width := constants.width(bias[0])) is None:
            return None
        step = replace(step, role="bias", inputs=x[:1], width=width)
        step.takes = partial(constants.pair, *x)
        step.gives = partial(constants.pair, step.outputs[0], *output_qparams)
        return replace(step, bias=partial(constants.real, *bias))

    def _clip_bounds(self, node: NodeProto) -> Bounds:
        _, low, high = operands(node, 3)
        # Before opset 11 the bounds were attributes.
        return (
            self._bound(low) if low else attribute(node, "min", "f", -math.inf),
            self._bound(high) if high else attribute(node, "max", "f", math.inf),
        )

    def _bound(self, name: str) -> Array:
        bound = self._constants.array(name).ravel().astype(np.float64)
        if np.isnan(bound).any():
            raise FormatError(f"the bound {shown(name)} is NaN; it must be a number")
        return bound
