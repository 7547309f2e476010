"""Writes layers as standard operators."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from sparse8.errors import FormatError
from sparse8.formats.onnx import matmul_integer_patterns
from sparse8.graph.fusions.activations import SPELLED_OUT
from sparse8.graph.matcher import Pattern
from sparse8.graph.proto_traversal import unused_name
from sparse8.spec.activations import ACTIVATIONS, NONE
from sparse8.spec.call_resolution import LayerCall
from sparse8.spec.parameters import ONNX_RULE, QParams, zero_point_shift
from sparse8.spec.state import WEIGHT_OFFSET, LayerState
from sparse8.spec.values import Array

#: The opset from which each reduction takes its axes as an input.
_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMin": 18, "ReduceMax": 18, "ReduceMean": 18}


class Emitter:
    def __init__(self, graph: GraphProto, opset: int, taken: Iterable[str], exact: bool) -> None:
        """Appends to `graph`. `taken` has the names that its nodes and tensors use already."""
        self._graph, self._opset, self._taken = graph, opset, set(taken)
        self._exact = exact
        self._weights: dict[str, dict[str, str]] = {}
        self._numbers: dict[float, str] = {}

    def fresh(self, name: str) -> str:
        return unused_name(name, self._taken)

    def constant(self, name: str, array: Any) -> str:
        name = self.fresh(name)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, operator: str, inputs: Iterable[str], output: str, **attributes: Any) -> str:
        """Add a node, and give its output, whose name is made unique."""
        output = self.fresh(output)
        self._graph.node.append(helper.make_node(operator, list(inputs), [output], **attributes))
        return output

    def rename_last(self, output: str) -> None:
        self._graph.node[-1].output[0] = output

    def pattern(self, pattern: Pattern, prefix: str, given: Mapping[str, str]) -> str:
        names = {"": "", **given}
        for op in pattern.ops:
            inputs = [names[x] if isinstance(x, str) else self._number(x) for x in op.inputs]
            attributes = dict(op.attributes)
            if axes := attributes.pop("axes", None):
                if self._opset >= _AXES_AS_INPUT[op.operator]:
                    inputs.append(self.constant(f"{prefix}/axes", np.array(axes, np.int64)))
                else:
                    attributes["axes"] = axes
            names |= {variable: self.fresh(f"{prefix}/{variable}") for variable in op.outputs}
            outputs = [names[variable] for variable in op.outputs]
            # A layer is named by its product's node.
            name = self.fresh(prefix) if op.operator == "MatMulInteger" else None
            node = helper.make_node(op.operator, inputs, outputs, name, **attributes)
            self._graph.node.append(node)
        return names["y"]

    def _number(self, number: float) -> str:
        if number not in self._numbers:
            self._numbers[number] = self.constant(f"sparse8/{number:g}", np.float32(number))
        return self._numbers[number]

    def activation(self, activation: str, x: str, prefix: str) -> str:
        if forms := SPELLED_OUT.get(activation):
            return self.pattern(forms[0], prefix, {"x": x})
        if operator := ACTIVATIONS[activation].operator:
            return self.node(operator, [x], prefix)
        raise FormatError(f"ONNX has no form for the activation {activation}")

    def layer(self, name: str, state: LayerState, call: LayerCall, x: str, output: str) -> None:
        if call.output_dtype is np.int32:
            raise FormatError("a layer with INT32 output can't be written as ONNX")
        y = self._product(name, state, call, x)
        if state.bias is not None:
            y = self.node("Add", [y, self.constant(f"{name}/bias", state.bias)], f"{name}/biased")
        y = self._clip(name, y, state.linear_min, state.linear_max)
        if call.activation != NONE:
            y = self.activation(call.activation, y, f"{name}/{call.activation}")
        y = self._clip(name, y, state.output_min, state.output_max)
        if call.output_qparams:
            qparams = self._qparams(f"{name}/output", call.output_qparams, call.output_dtype)
            self.node("QuantizeLinear", [y, *qparams.values()], f"{name}/quantized")
        self.rename_last(output)

    def _product(self, name: str, state: LayerState, call: LayerCall, x: str) -> str:
        if name not in self._weights:
            self._weights[name] = self._weight(name, state)
        weight, is_float = self._weights[name], call.input_dtype is np.float32
        if not call.input_qparams:
            rule = "onnx" if call.options == ONNX_RULE else None
            key = ("row" if call.by_row else None, rule) if self._exact else (None, "onnx")
            return self.pattern(matmul_integer_patterns.DYNAMIC[key], name, {"x": x, **weight})
        dtype = np.uint8 if is_float else call.input_dtype
        qparams = self._qparams(f"{name}/input", call.input_qparams, dtype)
        if is_float and not self._exact:
            x = self.node("QuantizeLinear", [x, *qparams.values()], f"{name}/q")
        elif is_float:
            return self.pattern(
                matmul_integer_patterns.OF_FLOATS, name, {"x": x, **qparams, **weight}
            )
        return self.pattern(matmul_integer_patterns.OF_BYTES, name, {"q": x, **qparams, **weight})

    def _weight(self, name: str, state: LayerState) -> dict[str, str]:
        """Only uint8 is exact: without VNNI, ONNX Runtime's sums with int8 weights saturate."""
        stored = _unsigned if self._exact else np.asarray
        shape = () if state.per_tensor else (-1,)
        arrays = {
            "w": stored(state.to_dense()).T,
            "w_scale": state.weight_scales.reshape(shape),
            "w_zero": stored(state.weight_zero_points).reshape(shape),
        }
        return {key: self.constant(f"{name}/{key}", array) for key, array in arrays.items()}

    def _qparams(self, prefix: str, qparams: QParams, dtype: Any) -> dict[str, str]:
        zero_point = np.array(qparams[1] - zero_point_shift(dtype), dtype)
        return {
            "scale": self.constant(f"{prefix}_scale", np.float32(qparams[0])),
            "zero": self.constant(f"{prefix}_zero_point", zero_point),
        }

    def _clip(
        self, name: str, y: str, low: Array | float | None, high: Array | float | None
    ) -> str:
        for operator, bound in (("Max", low), ("Min", high)):
            if bound is not None:
                limit = self.constant(f"{name}/bound", np.asarray(bound, np.float32))
                y = self.node(operator, [y, limit], f"{name}/bounded")
        return y


def _unsigned(array: Array) -> Array:
    return np.asarray(array.view(np.uint8) ^ WEIGHT_OFFSET)
