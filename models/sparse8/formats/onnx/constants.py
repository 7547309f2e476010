"""An ONNX graph's constants: weights, biases and pairs."""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from sparse8.errors import FormatError, shown
from sparse8.formats.weights import SCALES_RULE, Weights
from sparse8.spec import values
from sparse8.spec.parameters import Pair
from sparse8.spec.values import Array

_TYPES = {number: name.lower() for name, number in TensorProto.DataType.items()}
_READABLE = ("float", "float16", "double", "int8", "uint8", "int16", "uint16", "int32")


def operands(node: NodeProto, count: int) -> list[str]:
    """The first `count` inputs; an absent one is empty."""
    return [*node.input, *[""] * count][:count]


def attribute(node: NodeProto, name: str, field: str, default: Any) -> Any:
    return next((getattr(item, field) for item in node.attribute if item.name == name), default)


class Constants:
    def __init__(self, graph: GraphProto) -> None:
        self._makers = {output: node for node in graph.node for output in node.output if output}
        self.tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.name}
        for name, node in self._makers.items():
            if node.op_type == "Constant" and (tensor := attribute(node, "value", "t", None)):
                self.tensors[name] = tensor
        for name, node in self._makers.items():
            if node.op_type == "Identity" and operands(node, 1)[0] in self.tensors:
                self.tensors[name] = self.tensors[node.input[0]]

    def maker(self, name: str, operator: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node is not None and node.op_type == operator else None

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a constant, plain or behind quantize and dequantize; else None."""
        for operator in ("DequantizeLinear", "QuantizeLinear"):
            if node := self.maker(name, operator):
                name = operands(node, 1)[0]
        return tuple(self.tensors[name].dims[:32]) if name in self.tensors else None

    def array(self, name: str) -> Array:
        if node := self.maker(name, "QuantizeLinear"):
            return self._quantized(node)
        return self._stored(name)

    def _stored(self, name: str) -> Array:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise FormatError(f"tensor {shown(name)} must be a constant")
        if tensor.data_location == TensorProto.EXTERNAL:
            raise FormatError(
                f"tensor {shown(name)} is in external data, which is never followed; "
                "save the model as one file"
            )
        if (kind := _TYPES.get(tensor.data_type)) not in _READABLE:
            raise FormatError(f"tensor {shown(name)} is {kind}; it must be 8-bit, int32 or float")
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, OverflowError) as cause:
            raise FormatError(f"tensor {shown(name)} is damaged: {cause}") from None

    def _encoding(self, scale: str, zero_point: str) -> tuple[Array, Array]:
        scales = values.scales(self._stored(scale), shown(scale), FormatError)
        return scales, self._stored(zero_point) if zero_point else np.zeros((), np.uint8)

    def _quantized(self, node: NodeProto) -> Array:
        source, scale, zero_point = operands(node, 3)
        array, (scales, zero_points) = self._stored(source), self._encoding(scale, zero_point)
        axis = attribute(node, "axis", "i", 1)
        try:
            shape = [1] * array.ndim
            if scales.size > 1:
                shape[axis] = array.shape[axis]
            info = np.iinfo(zero_points.dtype)
            with np.errstate(all="ignore"):
                steps = np.rint(array / scales.reshape(shape)) + zero_points.reshape(shape)
                return np.asarray(steps.clip(info.min, info.max).astype(zero_points.dtype))
        except (ValueError, IndexError):
            raise FormatError(f"the scales don't fit {shown(source)}; {SCALES_RULE}") from None

    def weights(self, name: str, scale: str, zero_point: str, axis: int) -> Weights:
        matrix = self.array(name)
        if matrix.ndim != 2:
            raise FormatError(f"the weight has shape {list(matrix.shape)}; it must be a matrix")
        return Weights(matrix, *self._encoding(scale, zero_point), axis)

    def real(self, name: str, scale: str = "", zero_point: str = "") -> Array:
        """A vector's real values."""
        if not scale and (node := self.maker(name, "DequantizeLinear")):
            name, scale, zero_point = operands(node, 3)
        array = values.finite_floats(self.array(name), shown(name), FormatError).ravel()
        if not scale:
            return array
        scales, zero_points = self._encoding(scale, zero_point)
        if not {scales.size, zero_points.size} <= {1, array.size}:
            raise FormatError(f"{shown(name)} must have 1 or {array.size} scales and zero points")
        return np.asarray((array.astype(np.float64) - zero_points.ravel()) * scales.ravel())

    def pair(self, scale: str, zero_point: str) -> Pair | None:
        if not scale:
            return None
        scales, zero_points = self._encoding(scale, zero_point)
        if zero_points.dtype not in (np.int8, np.uint8):
            raise FormatError(
                f"the activation of {shown(zero_point)} is {8 * zero_points.itemsize}-bit "
                f"({zero_points.dtype}); it must be int8 or uint8"
            )
        if scales.size != 1 or zero_points.size != 1:
            raise FormatError(f"{shown(scale)} has {scales.size} values; an activation must have 1")
        return scales.item(), zero_points.item() + (128 if zero_points.dtype == np.int8 else 0)

    def equals(self, name: str, number: float) -> bool:
        is_scalar = name in self.tensors and self.shape(name) in ((), (1,))
        return is_scalar and abs(self._stored(name).item() - number) < 1e-6
