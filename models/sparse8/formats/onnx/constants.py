"""An ONNX graph's constants: weights, biases and pairs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from sparse8.errors import FormatError, shown
from sparse8.formats.limits import Limits
from sparse8.formats.onnx.arithmetic import OPERATIONS, permutation
from sparse8.formats.onnx.element_types import element_types, type_name
from sparse8.formats.onnx.external import UnreadableError, with_data
from sparse8.formats.onnx.nodes import attribute, kind, label, operands
from sparse8.formats.weights import Weights
from sparse8.spec import values
from sparse8.spec.parameters import QParams
from sparse8.spec.values import Array

_READABLE = ("float32", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64")
_SAME_SHAPE = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")
#: What a Constant may hold in place of a tensor.
_LITERALS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}
#: The most operands, at any depth, that one constant is computed from.
_MOST_OPERANDS = 48
#: How many bytes may be read or computed for each that the layers may hold.
_WORK_PER_BYTE = 32


class Constants:
    def __init__(
        self, graph: GraphProto, nodes: Sequence[NodeProto], limits: Limits, folder: Path | None
    ) -> None:
        """`nodes` are the graph's, in running order."""
        self._limits, self._folder, self._work = limits, folder, 0
        self._makers = {output: node for node in nodes for output in node.output if output}
        self.stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name}
        self._operand_counts = dict.fromkeys(self.stored, 1)
        for node in nodes:
            if len(node.output) == 1 and node.output[0]:
                self._note(node, node.output[0])
        self._types = element_types(graph, nodes, self.stored)

    def _note(self, node: NodeProto, name: str) -> None:
        if kind(node) == "Constant" and (tensor := _held_by(node)):
            self.stored[name], self._operand_counts[name] = tensor, 1
        elif kind(node) in OPERATIONS and operands(node, 1)[0]:
            counts = [self._operand_counts.get(each, _MOST_OPERANDS) for each in node.input if each]
            if sum(counts) < _MOST_OPERANDS:
                self._operand_counts[name] = sum(counts) + 1

    def __contains__(self, name: str) -> bool:
        return name in self._operand_counts

    def maker(self, name: str, *operators: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node is not None and kind(node) in operators else None

    def type_of(self, name: str) -> str:
        """The element type of any tensor, as NumPy names it, or `undefined`."""
        return type_name(self._types.get(name, 0))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a constant; else None. A weight's bytes are not read for it."""
        if name not in self:
            return None
        if name in self.stored:
            return tuple(self.stored[name].dims[:32])
        node = self._makers[name]
        if kind(node) in _SAME_SHAPE:
            return self.shape(node.input[0])
        with suppress(FormatError, IndexError):
            if kind(node) != "Transpose":
                return self.array(name).shape
            if (shape := self.shape(node.input[0])) is not None:
                return tuple(shape[axis] for axis in permutation(node, len(shape))[:32])
        return None

    def width(self, name: str) -> int | None:
        """The length of a constant that varies along its last axis only; else None."""
        shape = self.shape(name)
        is_vector = shape is not None and all(size == 1 for size in shape[:-1])
        return math.prod(shape or ()) if is_vector else None

    def array(self, name: str) -> Array:
        if name not in self:
            raise FormatError(f"tensor {shown(name)} must be a constant")
        array = self._read(name) if name in self.stored else self._compute(self._makers[name])
        # Many nodes may share one constant, so the file's size doesn't bound this.
        self._work += array.nbytes
        self._limits.check(
            "max_inflated_bytes", self._work // _WORK_PER_BYTE, "the size of the graph's constants"
        )
        return array

    def _read(self, name: str) -> Array:
        tensor = with_data(self.stored[name], self._folder)
        if (found := type_name(tensor.data_type)) not in _READABLE:
            raise FormatError(f"tensor {shown(name)} is {found}; it must be 8-bit, int32 or float")
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, OverflowError):
            raise UnreadableError(
                f"tensor {shown(name)} is damaged: its data doesn't fill its shape, "
                f"{shown(list(tensor.dims))}, with {found} values"
            ) from None

    def _compute(self, node: NodeProto) -> Array:
        arrays = [self.array(name) for name in node.input if name]
        try:
            with np.errstate(all="ignore"):
                array = np.asarray(OPERATIONS[kind(node)](node, *arrays))
            if array.dtype.name not in _READABLE:
                raise TypeError(f"it is {array.dtype}")
        except (ValueError, TypeError, LookupError, OverflowError) as cause:
            raise FormatError(f"the constant of {label(node)} can't be used: {cause}") from None
        return array

    def scales(self, name: str) -> Array:
        return values.scales(self.array(name), shown(name), FormatError)

    def weights(self, name: str, scale: str, zero_point: str, axis: int) -> Weights:
        matrix = self.array(name)
        if matrix.ndim != 2:
            raise FormatError(f"the weight has shape {list(matrix.shape)}; it must be a matrix")
        zero_points = self.array(zero_point) if zero_point else np.zeros((), matrix.dtype)
        return Weights(matrix, self.scales(scale), zero_points, axis, finds_block=True)

    def real(self, name: str, scale: str = "", zero_point: str = "") -> Array:
        """A vector's real values."""
        array = self.array(name).ravel()
        values.finite_floats(array, shown(name), FormatError)
        if not scale:
            return array.astype(np.float64)
        scales = self.scales(scale).ravel()
        zero_points = self.array(zero_point).ravel() if zero_point else np.zeros(1)
        if len({array.size, scales.size, zero_points.size} - {1}) > 1:
            raise FormatError(f"{shown(name)} must have 1 or {array.size} scales and zero points")
        return np.asarray((array.astype(np.float64) - zero_points) * scales)

    def pair(self, tensor: str, scale: str, zero_point: str) -> QParams:
        """The pair of an 8-bit tensor. An absent scale is 1, and an absent zero point is 0."""
        scales = self.scales(scale) if scale else np.ones(1)
        zero_points = self.array(zero_point) if zero_point else np.zeros(1, np.uint8)
        found = zero_points.dtype.name if zero_point else self.type_of(tensor)
        if found not in ("int8", "uint8"):
            found = f"16-bit ({found})" if found.endswith("int16") else found
            raise FormatError(
                f"the type of the activation {shown(tensor)} is {found}; it must be int8 or uint8"
            )
        if scales.size != 1 or zero_points.size != 1:
            count = max(scales.size, zero_points.size)
            raise FormatError(f"the activation {shown(tensor)} has {count} pairs; it must have 1")
        return scales.item(), zero_points.item() + (128 if found == "int8" else 0)

    def equals(self, name: str, number: float) -> bool:
        with suppress(FormatError):
            if self.shape(name) in ((), (1,)):
                return math.isclose(self.array(name).item(), number, rel_tol=1e-6)
        return False


def _held_by(node: NodeProto) -> TensorProto | None:
    for name, (field, dtype) in _LITERALS.items():
        if (literal := attribute(node, name, field, None)) is not None:
            return numpy_helper.from_array(np.array(literal, dtype))
    tensor: TensorProto | None = attribute(node, "value", "t", None)
    return tensor
