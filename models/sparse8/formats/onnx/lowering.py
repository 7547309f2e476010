"""ONNX nodes as steps. A pattern of several nodes is matched from its last one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from sparse8.errors import FormatError
from sparse8.formats.graph import Operator
from sparse8.formats.onnx.constants import Constants, attribute, operands
from sparse8.formats.weights import SCALES_RULE, Weights
from sparse8.spec.values import Array

_DOMAINS = ("", "ai.onnx", "com.microsoft")


def _refuse(reason: str) -> NoReturn:
    raise FormatError(reason)


class Lowering:
    def __init__(self, graph: GraphProto) -> None:
        self.constants = Constants(graph)
        self._nodes = list(graph.node)
        self._absorbed: set[str] = set()

    def steps(self) -> list[Operator]:
        steps = [self._step(node) for node in self._nodes]
        return [step for step in steps if not self._absorbed.intersection(step.outputs[:1])]

    def _step(self, node: NodeProto) -> Operator:
        step = Operator(
            "other", str(node.name), str(node.op_type), list(node.input), list(node.output)
        )
        if node.domain not in _DOMAINS:
            return step
        constants = self.constants
        x, *rest = operands(node, 9)
        unary = partial(replace, step, inputs=[x])

        def pair(first: int) -> Callable[[], tuple[float, int] | None]:
            return partial(constants.pair, *operands(node, first + 2)[first:])

        match node.op_type:
            case "QuantizeLinear" if rest[1] or not attribute(node, "output_dtype", "i", 0):
                return unary(role="recode", gives=pair(1))
            case "DequantizeLinear":
                return unary(role="recode", takes=pair(1))
            case "Identity":
                return unary(role="identity")
            case "Relu":
                return unary(role="relu")
            case "Gelu" if attribute(node, "approximate", "s", b"none") == b"none":
                return unary(role="gelu")
            case "Add":
                for data, bias in self._both_ways(node):
                    if self._is_vector(bias):
                        read = partial(constants.real, bias)
                        return replace(step, role="bias", inputs=[data], bias=read)
            case "QLinearAdd":
                names = operands(node, 6)
                for at, other in ((0, 3), (3, 0)):
                    if self._is_vector(names[other]):
                        read = partial(constants.real, *names[other : other + 3])
                        step = replace(step, role="bias", inputs=[names[at]], bias=read)
                        return replace(step, takes=pair(at + 1), gives=pair(6))
            case "MatMul" | "Gemm":
                return self._dequantized_product(step, node)
            case "QLinearMatMul" | "QGemm" if constants.shape(rest[2]):
                is_gemm = node.op_type == "QGemm"
                step = unary(takes=pair(1), gives=pair(7 if is_gemm else 6))
                if is_gemm and rest[5]:
                    step.bias = partial(self._integer_bias, node)
                transposed = attribute(node, "transB", "i", 0)
                return self._linear(step, node, rest[2:5], 0 if transposed else 1, transposed)
            case "MatMulNBits":
                reason = f"the weight has block-wise scales; {SCALES_RULE}"
                shape = attribute(node, "N", "i", 0), attribute(node, "K", "i", 0)
                return unary(role="linear", shape=shape, weights=partial(_refuse, reason))
            case "Mul":
                return self._dynamic_product(step, node) or self._erf_gelu(step, node) or step
        return step

    def _is_vector(self, name: str) -> bool:
        shape = self.constants.shape(name)
        return shape is not None and all(size == 1 for size in shape[:-1])

    @staticmethod
    def _both_ways(node: NodeProto | None) -> Iterator[tuple[str, str]]:
        if node is not None and len(node.input) == 2:
            first, second = node.input
            yield from ((first, second), (second, first))

    def _absorb(self, *nodes: NodeProto) -> None:
        self._absorbed.update(node.output[0] for node in nodes)

    def _linear(
        self, step: Operator, node: NodeProto, names: list[str], axis: int, is_out_by_in: bool
    ) -> Operator:
        def weights() -> Weights:
            if attribute(node, "transA", "i", 0):
                raise FormatError("transA is 1; the input must not be transposed")
            found = self.constants.weights(names[0], names[1], names[2], axis)
            found = replace(found, scales=_times(found.scales, attribute(node, "alpha", "f", 1)))
            return found if is_out_by_in else found.transposed()

        shape = self.constants.shape(names[0]) or ()
        shape = shape if is_out_by_in else shape[::-1]
        return replace(step, role="linear", weights=weights, shape=shape)

    def _integer_bias(self, node: NodeProto) -> Array:
        names, real = operands(node, 7), self.constants.real
        scale = (self.constants.pair(names[1], names[2]) or (1.0, 0))[0]
        return _times(real(names[6], names[4]), scale * attribute(node, "alpha", "f", 1))

    def _dequantized_product(self, step: Operator, node: NodeProto) -> Operator:
        """QDQ: a float product whose weight comes from DequantizeLinear."""
        constants = self.constants
        x, weight, bias = operands(node, 3)
        transposed = bool(attribute(node, "transB", "i", 0))
        turn = constants.maker(weight, "Transpose")
        if turn and list(attribute(turn, "perm", "ints", [1, 0])) == [1, 0]:
            weight, transposed = operands(turn, 1)[0], not transposed
        source = constants.maker(weight, "DequantizeLinear")
        if not source or not constants.shape(weight) or (bias and not self._is_vector(bias)):
            return step
        step = replace(step, inputs=[x])
        if entry := constants.maker(x, "DequantizeLinear"):
            step.takes = partial(constants.pair, *operands(entry, 3)[1:])
        if bias:
            step.bias = lambda: _times(constants.real(bias), attribute(node, "beta", "f", 1))
        axis = attribute(source, "axis", "i", 1)
        step = self._linear(step, node, operands(source, 3), axis, transposed)
        if attribute(source, "block_size", "i", 0):
            step.weights = partial(_refuse, f"the weight has block-wise scales; {SCALES_RULE}")
        return step

    def _dynamic_product(self, step: Operator, last: NodeProto) -> Operator | None:
        """Cast(MatMulInteger(DynamicQuantizeLinear(x), w)) * (x's scale * w's scale)."""
        maker = self.constants.maker
        for floats, factor in self._both_ways(last):
            cast, scales = maker(floats, "Cast"), maker(factor, "Mul")
            if not cast or not scales or attribute(cast, "to", "i", 0) != TensorProto.FLOAT:
                continue
            if not (product := maker(operands(cast, 1)[0], "MatMulInteger")):
                continue
            x, weight, x_zero_point, zero_point = operands(product, 4)
            entry = maker(x, "DynamicQuantizeLinear")
            for x_scale, scale in self._both_ways(scales):
                is_match = entry and list(entry.output) == [x, x_scale, x_zero_point]
                if entry and is_match and self.constants.shape(weight):
                    self._absorb(entry, product, cast, scales)
                    name, inputs = str(product.name), operands(entry, 1)
                    step = Operator("other", name, "MatMulInteger", inputs, step.outputs)
                    return self._linear(step, product, [weight, scale, zero_point], 1, False)
        return None

    def _erf_gelu(self, step: Operator, last: NodeProto) -> Operator | None:
        """x * (1 + erf(x / sqrt(2))) * 0.5, with its three factors in any order."""
        maker, equals = self.constants.maker, self.constants.equals
        for inner_name, outer in self._both_ways(last):
            if not (inner := maker(inner_name, "Mul")):
                continue
            factors = [outer, *operands(inner, 2)]
            for total in filter(None, (maker(name, "Add") for name in factors)):
                for erf_name, one in self._both_ways(total):
                    erf = maker(erf_name, "Erf")
                    divide = maker(operands(erf, 1)[0], "Div") if erf else None
                    if not erf or not divide:
                        continue
                    x, root = operands(divide, 2)
                    has_half = any(equals(name, 0.5) for name in factors)
                    if x in factors and has_half and equals(one, 1) and equals(root, math.sqrt(2)):
                        self._absorb(divide, erf, total, inner)
                        return replace(step, role="gelu", operator="Gelu", inputs=[x])
        return None


def _times(array: Array, factor: float) -> Array:
    with np.errstate(all="ignore"):  # the state refuses what is not finite
        return np.asarray(array * factor)
