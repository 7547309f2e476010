"""A graph's constants. Each is decoded, or computed, only when its value is asked for."""

import math
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from typing import Self

import numpy as np
from onnx import TensorProto, numpy_helper

from sparse8.errors import FormatError, shown
from sparse8.graph import numpy_operators
from sparse8.graph.node import Node
from sparse8.graph.tensor_types import dtype_name
from sparse8.spec.network import ELEMENT_TYPES
from sparse8.spec.values import Array

#: From this many elements, a constant is given to ONNX Runtime beside the model, not inside it.
_LARGE = 1024
_MAX_RANK = 32
_SAME_SHAPE = "Cast", "DequantizeLinear", "Identity", "QuantizeLinear"


class UnreadableError(FormatError):
    """A tensor's bytes are damaged or out of reach, so no runtime could use them either."""


class Constants:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        #: Not decoded yet, or of a type that NumPy lacks.
        self.tensors: dict[str, TensorProto] = {}
        #: The nodes that `passes.fold_constants_lazily` found to depend on no input.
        self.deferred: dict[str, Node] = {}

    def copy(self) -> Self:
        other = copy(self)
        other.arrays, other.tensors = dict(self.arrays), dict(self.tensors)
        other.deferred = dict(self.deferred)
        return other

    def __contains__(self, name: str) -> bool:
        return name in self.arrays or name in self.tensors or name in self.deferred

    def stored(self) -> Iterator[str]:
        """The names of those that no node makes."""
        yield from (*self.arrays, *self.tensors)

    def __getitem__(self, name: str) -> Array:
        if name in self.arrays:
            return self.arrays[name]
        if name in self.tensors:
            return self.decode(name, self.tensors[name])
        if name not in self.deferred:
            raise FormatError(f"tensor {shown(name)} must be a constant")
        node = self.deferred[name]
        return numpy_operators.evaluate(node, [self[each] for each in node.reads])

    def decode(self, name: str, tensor: TensorProto) -> Array:
        dtype = dtype_name(tensor.data_type)
        if tensor.data_type not in ELEMENT_TYPES:
            raise FormatError(f"tensor {shown(name)} is {dtype}; it must be 8-bit, int32 or float")
        with suppress(ValueError, TypeError, OverflowError):
            if (array := numpy_helper.to_array(tensor)).shape == tuple(tensor.dims):
                return array
        raise UnreadableError(
            f"tensor {shown(name)} is damaged: its data doesn't fill its shape, "
            f"{shown(list(tensor.dims))}, with {dtype} values"
        )

    def to_tensor(self, name: str) -> TensorProto:
        if name in self.arrays:
            return numpy_helper.from_array(self.arrays[name], name)
        if (tensor := self.tensors[name]).name == name:
            return tensor
        named = TensorProto()
        named.CopyFrom(tensor)
        named.name = name
        return named

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None unless it is a constant. A weight's bytes are not read for it."""
        if name in self.arrays:
            return self.arrays[name].shape
        if name in self.tensors:
            return tuple(self.tensors[name].dims[:_MAX_RANK])
        if (node := self.deferred.get(name)) is None:
            return None
        if node.operator in _SAME_SHAPE:
            return self.shape(node.inputs[0])
        with suppress(FormatError, IndexError):
            if node.operator != "Transpose":
                return self[name].shape
            if (shape := self.shape(node.inputs[0])) is not None:
                order = numpy_operators.permutation(node, len(shape))
                return tuple(shape[axis] for axis in order[:_MAX_RANK])
        return None

    def width(self, name: str) -> int | None:
        """The length of a constant that varies along its last axis only."""
        shape = self.shape(name)
        is_vector = shape is not None and all(size == 1 for size in shape[:-1])
        return math.prod(shape or ()) if is_vector else None

    def scalar(self, name: str) -> float | None:
        """The value of a constant that has one element and at most one dimension."""
        if self.shape(name) in ((), (1,)):
            with suppress(FormatError):
                value: float = self[name].item()
                return value
        return None

    def vector(self, name: str) -> Array | None:
        """The value of a decoded float32 constant of one dimension and several elements."""
        array = self.arrays.get(name)
        fits = array is not None and array.ndim == 1 and array.size > 1
        return array if array is not None and fits and array.dtype == np.float32 else None

    def is_large(self, name: str) -> bool:
        return name in self.arrays and self.arrays[name].size >= _LARGE
