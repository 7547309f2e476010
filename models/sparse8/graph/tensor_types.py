"""What is known of a tensor before any call, and how ONNX and ONNX Runtime spell it."""

from typing import NamedTuple

from onnx import TensorProto, ValueInfoProto, helper

from sparse8.errors import StateError, shown

UNDEFINED = "undefined"
_AS_IN_NUMPY = {"FLOAT": "float32", "DOUBLE": "float64"}
_DTYPES = {
    number: _AS_IN_NUMPY.get(name, name.lower()) for name, number in TensorProto.DataType.items()
}
_ELEMENT_TYPES = {dtype: number for number, dtype in _DTYPES.items()}
_SEQUENCE = "sequence of "
_FROM_ONNX_RUNTIME = {
    spelling.format(name.lower()): prefix + _DTYPES[number]
    for name, number in TensorProto.DataType.items()
    for spelling, prefix in (("tensor({})", ""), ("seq(tensor({}))", _SEQUENCE))
}


class TensorType(NamedTuple):
    #: As NumPy names it: `float32`. For what is no tensor, `sequence of float32` or the like.
    dtype: str = UNDEFINED
    #: Sizes, names of dimensions, or None. Empty for a scalar, and if the rank is unknown.
    shape: tuple[int | str | None, ...] = ()

    @classmethod
    def from_onnx_runtime(cls, spelling: str, shape: list[int | str | None]) -> "TensorType":
        return cls(_FROM_ONNX_RUNTIME.get(spelling, spelling), tuple(shape))

    def value_info(self, name: str, names_dimensions: bool = False) -> ValueInfoProto:
        element = _ELEMENT_TYPES.get(self.dtype.removeprefix(_SEQUENCE))
        if not element:
            raise StateError(f"{shown(name)} is a {self.dtype}, which cannot pass around a layer")
        if self.dtype.startswith(_SEQUENCE):
            return helper.make_tensor_sequence_value_info(name, element, None)
        shape = [size if names_dimensions or isinstance(size, int) else None for size in self.shape]
        return helper.make_tensor_value_info(name, element, shape or None)


def dtype_name(element_type: int) -> str:
    return _DTYPES.get(element_type, UNDEFINED)


def element_type(dtype: str) -> int:
    return int(_ELEMENT_TYPES[dtype])
