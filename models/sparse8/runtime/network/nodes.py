"""A node of the graph, and what is known of a tensor."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from sparse8.errors import StateError, shown
from sparse8.spec.network import names_read, subgraphs

#: The names of ONNX's own domain.
STANDARD = "", "ai.onnx"
#: Weights stay 8-bit, for ONNX Runtime to fuse with their readers. The rest are not functions.
_NEVER_FOLDED = re.compile("DequantizeLinear|Random|Multinomial|Bernoulli|Dropout")


class Node:
    def __init__(self, proto: onnx.NodeProto, position: int) -> None:
        self.proto, self.position = proto, position
        #: Operators of other domains have a prefix, so that no pattern takes them for ONNX's own.
        standard = proto.domain in STANDARD
        self.operator = str(proto.op_type) if standard else f"{proto.domain}.{proto.op_type}"
        self.inputs: list[str] = list(proto.input)
        self.reads = names_read(proto)
        self.writes = [name for name in proto.output if name]

    @property
    def is_plain(self) -> bool:
        """Whether it is a standard operator that may run once for several uses."""
        special = "." in self.operator or _NEVER_FOLDED.match(self.operator)
        return not special and not any(subgraphs(self.proto))

    def other_input(self, name: str) -> str:
        """Of a node with two."""
        return self.inputs[self.inputs[0] == name]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (each for each in self.proto.attribute if each.name == name)
        return next(map(helper.get_attribute_value, found), default)


class Inferred(NamedTuple):
    """What ONNX Runtime knows of a tensor before any call."""

    #: Such as "tensor(float)".
    type: str
    #: Sizes, names of dimensions, or None. Empty for a scalar, and if the rank is unknown.
    shape: Sequence[int | str | None]


def type_name(dtype: np.dtype[Any]) -> str:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({TensorProto.DataType.Name(element).lower()})"


def declared(name: str, inferred: Inferred, named: bool = False) -> onnx.ValueInfoProto:
    parts = re.fullmatch(r"(seq\()?tensor\((\w+)\)\)?", inferred.type)
    if not parts:
        raise StateError(f"{shown(name)} is a {inferred.type}, which cannot pass around a layer")
    element = TensorProto.DataType.Value(parts[2].upper())
    if parts[1]:
        return helper.make_tensor_sequence_value_info(name, element, None)
    shape = [size if named or isinstance(size, int) else None for size in inferred.shape]
    return helper.make_tensor_value_info(name, element, shape or None)
