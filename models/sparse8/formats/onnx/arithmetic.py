"""The few operators that exporters put between a constant and its use, in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from sparse8.formats.onnx.nodes import attribute
from sparse8.spec.values import Array

#: The longest that ConstantOfShape may make, as it takes no room in a file.
_MOST_FILLED = 2**24


def _along_axis(node: NodeProto, array: Array, encoding: Array) -> Array:
    if attribute(node, "block_size", "i", 0):
        raise ValueError("it has block-wise scales")
    shape = [1] * array.ndim
    if encoding.size != 1:
        axis = attribute(node, "axis", "i", 1) if array.ndim > 1 else 0
        shape[axis] = array.shape[axis]
    return encoding.reshape(shape)


def _quantize(
    node: NodeProto, array: Array, scale: Array, zero_point: Array | None = None
) -> Array:
    if zero_point is None:
        declared = attribute(node, "output_dtype", "i", 0) or TensorProto.UINT8
        zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(declared))
    info = np.iinfo(zero_point.dtype)
    steps = np.rint(array / _along_axis(node, array, scale)) + _along_axis(node, array, zero_point)
    return np.asarray(steps.clip(info.min, info.max).astype(zero_point.dtype))


def _dequantize(
    node: NodeProto, array: Array, scale: Array, zero_point: Array | None = None
) -> Array:
    steps = array.astype(np.float32)
    if zero_point is not None:
        steps -= _along_axis(node, array, zero_point)
    return np.asarray(steps * _along_axis(node, array, scale), scale.dtype)


def _cast(node: NodeProto, array: Array) -> Array:
    return array.astype(helper.tensor_dtype_to_np_dtype(attribute(node, "to", "i", 0)), copy=False)


def _fill(node: NodeProto, shape: Array) -> Array:
    value = attribute(node, "value", "t", None)
    if value and value.data_location == TensorProto.EXTERNAL:
        raise ValueError("its value is in external data")
    filler = numpy_helper.to_array(value).reshape(()) if value else np.float32(0)
    filled = np.broadcast_to(filler, shape.tolist())
    if filled.size > _MOST_FILLED:
        raise ValueError(f"it has over {_MOST_FILLED} values")
    return filled


def _reshape(node: NodeProto, array: Array, shape: Array) -> Array:
    return array.reshape([size or array.shape[axis] for axis, size in enumerate(shape.tolist())])


def _axes(node: NodeProto, axes: Array | None) -> tuple[int, ...]:
    return tuple(attribute(node, "axes", "ints", ()) if axes is None else axes.tolist())


def _multiply(node: NodeProto, first: Array, second: Array) -> Array:
    if np.broadcast(first, second).size > max(first.size, second.size):
        raise ValueError("it is larger than either of its factors")
    return np.asarray(first * second)


def permutation(node: NodeProto, rank: int) -> Sequence[int]:
    return list(attribute(node, "perm", "ints", ())) or list(reversed(range(rank)))


#: Each takes the node and its operands, and raises as NumPy does if they don't fit.
OPERATIONS: dict[str, Callable[..., Array]] = {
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
