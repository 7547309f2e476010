"""The few operators that exporters put between a weight and its use, in NumPy.

With these a file's layers are read without ONNX Runtime, and each only when it is picked.
"""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sparse8.errors import FormatError
from sparse8.graph.node import Node
from sparse8.spec.network import ELEMENT_TYPES
from sparse8.spec.values import Array

#: The longest that ConstantOfShape may make, as it takes no room in a file.
_MOST_FILLED = 2**24


def _along_axis(node: Node, array: Array, encoding: Array) -> Array:
    if node.attribute("block_size", 0):
        raise ValueError("it has block-wise scales")
    shape = [1] * array.ndim
    if encoding.size != 1:
        axis = node.attribute("axis", 1) if array.ndim > 1 else 0
        shape[axis] = array.shape[axis]
    return encoding.reshape(shape)


def _quantize(node: Node, array: Array, scale: Array, zero_point: Array | None = None) -> Array:
    if zero_point is None:
        declared = node.attribute("output_dtype", 0) or TensorProto.UINT8
        zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(declared))
    info = np.iinfo(zero_point.dtype)
    steps = np.rint(array / _along_axis(node, array, scale)) + _along_axis(node, array, zero_point)
    return np.asarray(steps.clip(info.min, info.max).astype(zero_point.dtype))


def _dequantize(node: Node, array: Array, scale: Array, zero_point: Array | None = None) -> Array:
    steps = array.astype(np.float32)
    if zero_point is not None:
        steps -= _along_axis(node, array, zero_point)
    return np.asarray(steps * _along_axis(node, array, scale), scale.dtype)


def _cast(node: Node, array: Array) -> Array:
    return array.astype(helper.tensor_dtype_to_np_dtype(node.attribute("to", 0)), copy=False)


def _fill(node: Node, shape: Array) -> Array:
    value = node.attribute("value", numpy_helper.from_array(np.zeros(1, np.float32)))
    if value.data_location == TensorProto.EXTERNAL:
        raise ValueError("its value is in external data")
    filler = numpy_helper.to_array(value).reshape(())
    filled = np.broadcast_to(filler, shape.tolist())
    if filled.size > _MOST_FILLED:
        raise ValueError(f"it has over {_MOST_FILLED} values")
    return filled


def _reshape(node: Node, array: Array, shape: Array) -> Array:
    return array.reshape([size or array.shape[axis] for axis, size in enumerate(shape.tolist())])


def _axes(node: Node, axes: Array | None) -> tuple[int, ...]:
    return tuple(node.attribute("axes", ()) if axes is None else axes.tolist())


def _multiply(node: Node, first: Array, second: Array) -> Array:
    if np.broadcast(first, second).size > max(first.size, second.size):
        raise ValueError("it is larger than either of its factors")
    return np.asarray(first * second)


def permutation(node: Node, rank: int) -> Sequence[int]:
    return list(node.attribute("perm", ())) or list(reversed(range(rank)))


#: Each takes the node and its operands, and raises as NumPy does if they don't fit.
OPERATORS: dict[str, Callable[..., Array]] = {
    "Cast": _cast,
    "ConstantOfShape": _fill,
    "DequantizeLinear": _dequantize,
    "Identity": lambda node, array: array,
    "Mul": _multiply,
    "QuantizeLinear": _quantize,
    "Reshape": _reshape,
    "Squeeze": lambda node, array, axes=None: array.squeeze(_axes(node, axes) or None),
    "Transpose": lambda node, array: array.transpose(permutation(node, array.ndim)),
    "Unsqueeze": lambda node, array, axes=None: np.expand_dims(array, _axes(node, axes)),
}


def evaluate(node: Node, operands: Sequence[Array]) -> Array:
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(OPERATORS[node.operator](node, *operands))
        if array.dtype not in ELEMENT_TYPES.values():
            raise TypeError(f"it is {array.dtype}")
    except (ValueError, TypeError, LookupError, OverflowError) as cause:
        raise FormatError(f"the constant of {node.label} can't be used: {cause}") from None
    return array
