"""The forms in which tools write a product with a constant 8-bit weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import numpy as np
from onnx import NodeProto

from sparse8.errors import FormatError
from sparse8.formats.onnx import formulas
from sparse8.formats.onnx.arithmetic import permutation
from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.element_types import SELECTING
from sparse8.formats.onnx.matching import Match, matches
from sparse8.formats.onnx.nodes import attribute, kind, operands
from sparse8.formats.operators import Operator
from sparse8.formats.weights import SCALES_RULE, Weights
from sparse8.spec.values import Array

_AS_ONNX = {"dynamic_rule": "onnx"}
_BLOCK_WISE = f"the weight has block-wise scales; {SCALES_RULE}"
_MOST_SELECTIONS = 16


@dataclass(eq=False)
class Product(Operator):
    source: str = ""
    """What the layer reads in a network: the 8-bit tensor, where the graph has one."""
    reads_bytes: bool = False
    anchor: str = ""
    """The first output of the node that multiplies."""
    inner: tuple[str, ...] = ()
    """The tensors of the other nodes that it stands for."""


class Products:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants

    def ending_at(self, node: NodeProto) -> Product | None:
        """The layer whose product this node completes."""
        match kind(node):
            case "MatMul" | "Gemm":
                return self._dequantized(node)
            case "QLinearMatMul" | "QGemm":
                return self._quantized(node)
            case "DynamicQuantizeMatMul" | "MatMulIntegerToFloat":
                return self._fused(node)
            case "MatMulNBits":
                layer = self._layer(node, operands(node, 1)[0])
                shape = attribute(node, "N", "i", 0), attribute(node, "K", "i", 0)
                return replace(layer, shape=shape, weights=partial(_refuse, _BLOCK_WISE))
            case "Mul":
                return self._integer(node)
        return None

    @staticmethod
    def _layer(node: NodeProto, x: str) -> Product:
        name, outputs = str(node.name), list(node.output)
        return Product("linear", name, node.op_type, [x], outputs, source=x, anchor=outputs[0])

    def _with_weight(
        self, layer: Product, node: NodeProto, names: list[str], is_out_by_in: bool, axis: int
    ) -> Product | None:
        """`names` are those of the weight, its scale and its zero point."""
        constants, (weight, scale, zero_point) = self._constants, names

        def weights() -> Weights:
            if attribute(node, "transA", "i", 0):
                raise FormatError("transA is 1; the input must not be transposed")
            found = constants.weights(weight, scale, zero_point, axis)
            found = replace(found, scales=_times(found.scales, attribute(node, "alpha", "f", 1)))
            return found if is_out_by_in else found.transposed()

        if not (shape := constants.shape(weight)):
            return None
        if (found := constants.type_of(scale)) != "float32":
            layer.inexact = f"it computes in {found}, not float32"
        elif len(constants.shape(scale) or ()) > 1:
            layer.inexact = "its scales have several dimensions"
        return replace(layer, weights=weights, shape=shape if is_out_by_in else shape[::-1])

    def _dequantized(self, node: NodeProto) -> Product | None:
        """QDQ: a float product whose weight comes from DequantizeLinear."""
        constants, (x, weight, bias) = self._constants, operands(node, 3)
        is_out_by_in = bool(attribute(node, "transB", "i", 0))
        if weight not in constants or (bias and constants.width(bias) is None):
            return None
        while between := constants.maker(weight, "Transpose", "Identity"):
            is_out_by_in ^= kind(between) == "Transpose" and permutation(between, 2) == [1, 0]
            weight = operands(between, 1)[0]
        if not (decoder := constants.maker(weight, "DequantizeLinear")):
            return None

        layer = self._layer(node, x)
        self._find_input_qparams(layer)
        if bias:
            layer.bias = lambda: _times(constants.real(bias), attribute(node, "beta", "f", 1))
        axis = attribute(decoder, "axis", "i", 1)
        found = self._with_weight(layer, node, operands(decoder, 3), is_out_by_in, axis)
        if found and attribute(decoder, "block_size", "i", 0):
            found.weights = partial(_refuse, _BLOCK_WISE)
        if found and (computed := constants.type_of(weight)) != "float32":
            found.inexact = f"it computes in {computed}, not float32"
        return found

    def _find_input_qparams(self, layer: Product) -> None:
        """Floats that were only moved since they were dequantized still lie on that pair's grid."""
        constants, x = self._constants, layer.source
        for _ in range(_MOST_SELECTIONS):
            if selection := constants.maker(x, *SELECTING):
                x = operands(selection, 1)[0]
        if not (decoder := constants.maker(x, "DequantizeLinear")):
            # Rows come nearest to the float product.
            layer.choice = {"dynamic": "row", **_AS_ONNX}
            layer.inexact = "its input is not quantized, only its weight"
            layer.expects_floats = True
            return
        names = operands(decoder, 3)
        if x == layer.source and (chooser := self._chooser(*names)):
            self._choose(layer, chooser)
            layer.inner += (x,)
            return
        layer.takes = partial(constants.pair, *names)
        if x == layer.source:
            layer.source, layer.reads_bytes = names[0], True

    def _chooser(self, q: str, scale: str, zero_point: str) -> NodeProto | None:
        node = self._constants.maker(q, "DynamicQuantizeLinear")
        return node if node and list(node.output) == [q, scale, zero_point] else None

    @staticmethod
    def _choose(layer: Product, chooser: NodeProto) -> None:
        layer.source = operands(chooser, 1)[0]
        layer.inputs, layer.choice = [layer.source], _AS_ONNX
        layer.inner += tuple(chooser.output)

    def _quantized(self, node: NodeProto) -> Product | None:
        """QOperator: one node with all its pairs."""
        constants, names = self._constants, operands(node, 9)
        layer = self._layer(node, names[0])
        layer.takes, layer.reads_bytes = partial(constants.pair, *names[:3]), True
        bias, scale, zero_point = names[6:] if kind(node) == "QGemm" else ["", *names[6:8]]
        if scale:
            layer.gives = partial(constants.pair, node.output[0], scale, zero_point)
        if bias and constants.width(bias) is None:
            return None
        if bias:
            alpha = attribute(node, "alpha", "f", 1)
            layer.bias = lambda: _times(
                constants.real(bias, names[4]), alpha * constants.pair(*names[:3])[0]
            )
        is_out_by_in = bool(attribute(node, "transB", "i", 0))
        return self._with_weight(layer, node, names[3:6], is_out_by_in, 0 if is_out_by_in else 1)

    def _fused(self, node: NodeProto) -> Product | None:
        """What ONNX Runtime's optimizer makes of MatMulInteger and the nodes around it."""
        constants, layer = self._constants, self._layer(node, operands(node, 1)[0])
        if kind(node) == "DynamicQuantizeMatMul":
            _, weight, w_scale, w_zero, bias = operands(node, 5)
            layer.choice = _AS_ONNX
        else:
            q, weight, scale, w_scale, zero, w_zero, bias = operands(node, 7)
            if chooser := self._chooser(q, scale, zero):
                self._choose(layer, chooser)
            else:
                layer.takes, layer.reads_bytes = partial(constants.pair, q, scale, zero), True
        if constants.width(w_scale) is None or (bias and constants.width(bias) is None):
            return None
        if bias:
            layer.bias = partial(constants.real, bias)
        return self._with_weight(layer, node, [weight, w_scale, w_zero], False, 1)

    def _integer(self, last: NodeProto) -> Product | None:
        """MatMulInteger, with the nodes that prepare its input and scale its sums."""
        forms: list[tuple[formulas.Formula, Callable[[Product, Mapping[str, str]], bool]]] = [
            *((form, partial(self._choosing, key)) for key, form in formulas.CHOOSING.items()),
            (formulas.OF_FLOATS, self._paired),
            (formulas.OF_BYTES, self._paired),
            (formulas.OF_BYTES_IN_TURN, self._paired),
            (formulas.RESCALED, self._rescaled),
            (formulas.RESCALED_WITH_BIAS, self._rescaled),
        ]
        for formula, complete in forms:
            for match in matches(formula, last.output[0], self._constants):
                layer = self._matched(match, last)
                if layer and complete(layer, match.names):
                    return layer
        return None

    def _matched(self, match: Match, last: NodeProto) -> Product | None:
        constants, names = self._constants, match.names
        node = next(filter(None, (constants.maker(name, "MatMulInteger") for name in match.inner)))
        if constants.width(names["w_scale"]) is None:
            return None
        layer = self._layer(node, names.get("x", names["q"]))
        layer.outputs, layer.inner = list(last.output), tuple(match.inner)
        weight = [names["w"], names["w_scale"], names["w_zero"]]
        return self._with_weight(layer, node, weight, False, 1)

    @staticmethod
    def _choosing(
        key: tuple[str | None, str | None], layer: Product, names: Mapping[str, str]
    ) -> bool:
        layer.choice = dict(zip(("dynamic", "dynamic_rule"), key, strict=True))
        return True

    def _paired(self, layer: Product, names: Mapping[str, str]) -> bool:
        pair = names["q"], names["scale"], names["zero"]
        if chooser := self._chooser(*pair):
            self._choose(layer, chooser)
            return True
        layer.takes, layer.reads_bytes = partial(self._constants.pair, *pair), "x" not in names
        # Two constant scales match either way round, and the input's is the one that quantized it.
        is_swapped = names["w_scale"] == self._scale_of(names["q"]) != names["scale"]
        return self._constants.width(names["scale"]) == 1 and not is_swapped

    def _rescaled(self, layer: Product, names: Mapping[str, str]) -> bool:
        constants, rescaled = self._constants, layer.weights
        pair = partial(constants.pair, names["q"], self._scale_of(names["q"]), names["zero"])

        def weights() -> Weights:
            assert rescaled
            found = rescaled()
            return replace(found, scales=found.scales.astype(np.float64) / pair()[0])

        layer.takes, layer.weights, layer.reads_bytes = pair, weights, True
        if "bias" not in names:
            return True
        layer.bias = partial(constants.real, names["bias"], names["w_scale"])
        if len(constants.shape(names["bias"]) or ()) > 1:
            layer.inexact = "its bias has several dimensions"
        return constants.width(names["bias"]) is not None

    def _scale_of(self, q: str) -> str:
        """The constant scale that an 8-bit tensor was quantized with, if the graph shows it."""
        encoder = self._constants.maker(q, "QuantizeLinear")
        scale = operands(encoder, 2)[1] if encoder else ""
        return scale if self._constants.width(scale) == 1 else ""


def _refuse(reason: str) -> NoReturn:
    raise FormatError(reason)


def _times(array: Array, factor: float) -> Array:
    with np.errstate(all="ignore"):  # the state refuses what is not finite
        return np.asarray(array * factor)
