"""The forms in which tools write a product with a constant 8-bit weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import numpy as np

from sparse8.errors import FormatError
from sparse8.formats.chains.operator_ir import Operator
from sparse8.formats.onnx import matmul_integer_patterns
from sparse8.formats.onnx.reader.file_graph import FileGraph
from sparse8.formats.weights import SCALES_RULE, Weights
from sparse8.graph import Node
from sparse8.graph.matcher import Match, Pattern, matches
from sparse8.graph.numpy_operators import permutation
from sparse8.graph.passes.type_inference import SELECTING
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
    weight: str = ""
    """The tensor that holds its 8-bit weight."""
    inner: tuple[str, ...] = ()
    """The tensors of the other nodes that it stands for."""


class Products:
    def __init__(self, graph: FileGraph) -> None:
        self._graph = graph

    def ending_at(self, node: Node) -> Product | None:
        """The layer whose product this node completes."""
        match node.operator:
            case "MatMul" | "Gemm":
                return self._dequantized(node)
            case "QLinearMatMul" | "com.microsoft.QGemm":
                return self._quantized(node)
            case "com.microsoft.DynamicQuantizeMatMul" | "com.microsoft.MatMulIntegerToFloat":
                return self._fused(node)
            case "com.microsoft.MatMulNBits":
                layer = self._layer(node, node.operands(1)[0])
                shape = node.attribute("N", 0), node.attribute("K", 0)
                return replace(layer, shape=shape, weights=partial(_refuse, _BLOCK_WISE))
            case "Mul":
                return self._integer(node)
        return None

    @staticmethod
    def _layer(node: Node, x: str) -> Product:
        name, outputs = node.name, list(node.outputs)
        return Product(
            "linear", name, node.proto.op_type, [x], outputs, source=x, anchor=outputs[0]
        )

    def _with_weight(
        self, layer: Product, node: Node, names: list[str], is_out_by_in: bool, axis: int
    ) -> Product | None:
        """`names` are those of the weight, its scale and its zero point."""
        graph, (weight, scale, zero_point) = self._graph, names

        def weights() -> Weights:
            if node.attribute("transA", 0):
                raise FormatError("transA is 1; the input must not be transposed")
            found = graph.weights(weight, scale, zero_point, axis)
            found = replace(found, scales=_times(found.scales, node.attribute("alpha", 1.0)))
            return found if is_out_by_in else found.transposed()

        if not (shape := graph.constants.shape(weight)):
            return None
        if (found := graph.dtype(scale)) != "float32":
            layer.inexact = f"it computes in {found}, not float32"
        elif len(graph.constants.shape(scale) or ()) > 1:
            layer.inexact = "its scales have several dimensions"
        layer.weight = weight
        return replace(layer, weights=weights, shape=shape if is_out_by_in else shape[::-1])

    def _dequantized(self, node: Node) -> Product | None:
        """QDQ: a float product whose weight comes from DequantizeLinear."""
        graph, (x, weight, bias) = self._graph, node.operands(3)
        is_out_by_in = bool(node.attribute("transB", 0))
        if weight not in graph.constants or (bias and graph.constants.width(bias) is None):
            return None
        while between := graph.producer(weight, "Transpose", "Identity"):
            is_out_by_in ^= between.operator == "Transpose" and permutation(between, 2) == [1, 0]
            weight = between.operands(1)[0]
        if not (decoder := graph.producer(weight, "DequantizeLinear")):
            return None

        layer = self._layer(node, x)
        self._find_input_qparams(layer)
        if bias:
            layer.bias = lambda: _times(graph.real(bias), node.attribute("beta", 1.0))
        axis = decoder.attribute("axis", 1)
        found = self._with_weight(layer, node, decoder.operands(3), is_out_by_in, axis)
        if found and decoder.attribute("block_size", 0):
            found.weights = partial(_refuse, _BLOCK_WISE)
        if found and (computed := graph.dtype(weight)) != "float32":
            found.inexact = f"it computes in {computed}, not float32"
        return found

    def _find_input_qparams(self, layer: Product) -> None:
        """Floats that were only moved since they were dequantized still lie on that grid."""
        graph, x = self._graph, layer.source
        for _ in range(_MOST_SELECTIONS):
            if selection := graph.producer(x, *SELECTING):
                x = selection.operands(1)[0]
        if not (decoder := graph.producer(x, "DequantizeLinear")):
            # Rows come nearest to the float product.
            layer.dynamic_fields = {"dynamic": "row", **_AS_ONNX}
            layer.inexact = "its input is not quantized, only its weight"
            layer.expects_floats = True
            return
        names = decoder.operands(3)
        if x == layer.source and (quantizer := self._dynamic_quantizer(*names)):
            self._take_quantizer(layer, quantizer)
            layer.inner += (x,)
            return
        layer.input_qparams = partial(graph.qparams, *names)
        if x == layer.source:
            layer.source, layer.reads_bytes = names[0], True

    def _dynamic_quantizer(self, q: str, scale: str, zero_point: str) -> Node | None:
        node = self._graph.producer(q, "DynamicQuantizeLinear")
        return node if node and list(node.outputs) == [q, scale, zero_point] else None

    @staticmethod
    def _take_quantizer(layer: Product, quantizer: Node) -> None:
        layer.source = quantizer.operands(1)[0]
        layer.inputs, layer.dynamic_fields = [layer.source], _AS_ONNX
        layer.inner += tuple(quantizer.outputs)

    def _quantized(self, node: Node) -> Product | None:
        """QOperator: one node with all its qparams."""
        graph, names = self._graph, node.operands(9)
        layer = self._layer(node, names[0])
        layer.input_qparams, layer.reads_bytes = partial(graph.qparams, *names[:3]), True
        bias, scale, zero_point = (
            names[6:] if node.operator == "com.microsoft.QGemm" else ["", *names[6:8]]
        )
        if scale:
            layer.output_qparams = partial(graph.qparams, node.outputs[0], scale, zero_point)
        if bias and graph.constants.width(bias) is None:
            return None
        if bias:
            alpha = node.attribute("alpha", 1.0)
            layer.bias = lambda: _times(
                graph.real(bias, names[4]), alpha * graph.qparams(*names[:3])[0]
            )
        is_out_by_in = bool(node.attribute("transB", 0))
        return self._with_weight(layer, node, names[3:6], is_out_by_in, 0 if is_out_by_in else 1)

    def _fused(self, node: Node) -> Product | None:
        """What ONNX Runtime's optimizer makes of MatMulInteger and the nodes around it."""
        graph, layer = self._graph, self._layer(node, node.operands(1)[0])
        if node.operator == "com.microsoft.DynamicQuantizeMatMul":
            _, weight, w_scale, w_zero, bias = node.operands(5)
            layer.dynamic_fields = _AS_ONNX
        else:
            q, weight, scale, w_scale, zero, w_zero, bias = node.operands(7)
            if quantizer := self._dynamic_quantizer(q, scale, zero):
                self._take_quantizer(layer, quantizer)
            else:
                layer.input_qparams, layer.reads_bytes = (
                    partial(graph.qparams, q, scale, zero),
                    True,
                )
        if graph.constants.width(w_scale) is None or (bias and graph.constants.width(bias) is None):
            return None
        if bias:
            layer.bias = partial(graph.real, bias)
        return self._with_weight(layer, node, [weight, w_scale, w_zero], False, 1)

    def _integer(self, last: Node) -> Product | None:
        """MatMulInteger, with the nodes that prepare its input and scale its sums."""
        forms: list[tuple[Pattern, Callable[[Product, Mapping[str, str]], bool]]] = [
            *(
                (form, partial(self._dynamic, key))
                for key, form in matmul_integer_patterns.DYNAMIC.items()
            ),
            (matmul_integer_patterns.OF_FLOATS, self._static),
            (matmul_integer_patterns.OF_BYTES, self._static),
            (matmul_integer_patterns.OF_BYTES_IN_TURN, self._static),
            (matmul_integer_patterns.RESCALED, self._rescaled),
            (matmul_integer_patterns.RESCALED_WITH_BIAS, self._rescaled),
        ]
        for pattern, complete in forms:
            for match in matches(pattern, self._graph, last.outputs[0]):
                layer = self._matched(match, last)
                if layer and complete(layer, match.names):
                    return layer
        return None

    def _matched(self, match: Match, last: Node) -> Product | None:
        graph, names = self._graph, match.names
        node = next(each for each in match.nodes.values() if each.operator == "MatMulInteger")
        if graph.constants.width(names["w_scale"]) is None:
            return None
        layer = self._layer(node, names.get("x", names["q"]))
        layer.outputs, layer.inner = list(last.outputs), tuple(match.inner)
        weight = [names["w"], names["w_scale"], names["w_zero"]]
        return self._with_weight(layer, node, weight, False, 1)

    @staticmethod
    def _dynamic(
        key: tuple[str | None, str | None], layer: Product, names: Mapping[str, str]
    ) -> bool:
        layer.dynamic_fields = dict(zip(("dynamic", "dynamic_rule"), key, strict=True))
        return True

    def _static(self, layer: Product, names: Mapping[str, str]) -> bool:
        qparams = names["q"], names["scale"], names["zero"]
        if quantizer := self._dynamic_quantizer(*qparams):
            self._take_quantizer(layer, quantizer)
            return True
        layer.input_qparams, layer.reads_bytes = (
            partial(self._graph.qparams, *qparams),
            "x" not in names,
        )
        # Two constant scales match either way round, and the input's is the one that quantized it.
        is_swapped = names["w_scale"] == self._scale_of(names["q"]) != names["scale"]
        return self._graph.constants.width(names["scale"]) == 1 and not is_swapped

    def _rescaled(self, layer: Product, names: Mapping[str, str]) -> bool:
        graph, rescaled = self._graph, layer.weights
        qparams = partial(graph.qparams, names["q"], self._scale_of(names["q"]), names["zero"])

        def weights() -> Weights:
            assert rescaled
            found = rescaled()
            return replace(found, scales=found.scales.astype(np.float64) / qparams()[0])

        layer.input_qparams, layer.weights, layer.reads_bytes = qparams, weights, True
        if "bias" not in names:
            return True
        layer.bias = partial(graph.real, names["bias"], names["w_scale"])
        if len(graph.constants.shape(names["bias"]) or ()) > 1:
            layer.inexact = "its bias has several dimensions"
        return graph.constants.width(names["bias"]) is not None

    def _scale_of(self, q: str) -> str:
        """The constant scale that an 8-bit tensor was quantized with, if the graph shows it."""
        encoder = self._graph.producer(q, "QuantizeLinear")
        scale = encoder.operands(2)[1] if encoder else ""
        return scale if self._graph.constants.width(scale) == 1 else ""


def _refuse(reason: str) -> NoReturn:
    raise FormatError(reason)


def _times(array: Array, factor: float) -> Array:
    with np.errstate(all="ignore"):  # the state refuses what is not finite
        return np.asarray(array * factor)
