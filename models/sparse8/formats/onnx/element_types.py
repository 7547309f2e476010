"""The element types of a graph's tensors, as far as the 8-bit ones need."""

from collections.abc import Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto

from sparse8.formats.onnx.nodes import attribute, kind, operands

#: Operators whose output holds only values of their first input, or zero.
SELECTING = (
    *("Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
#: The operand that has the output's type.
_LIKE_OPERAND = {
    **dict.fromkeys((*SELECTING, "Clip", "Concat", "Mul", "Pad", "Resize"), 0),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu"), 0),
    **{"DequantizeLinear": 1, "QuantizeLinear": 2, "QLinearConv": 7, "QLinearMatMul": 7},
    "QGemm": 8,
}
_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items()}


def type_name(element_type: int) -> str:
    name = _NAMES.get(element_type, "undefined")
    return {"float": "float32", "double": "float64"}.get(name, name)


def element_types(
    graph: GraphProto, nodes: Iterable[NodeProto], stored: Mapping[str, TensorProto]
) -> dict[str, int]:
    """`nodes` are in running order. A tensor whose type is unknown is absent or `UNDEFINED`."""
    declared = (*graph.value_info, *graph.output, *graph.input)
    types = {item.name: item.type.tensor_type.elem_type for item in declared}
    types |= {name: tensor.data_type for name, tensor in stored.items()}
    for node in nodes:
        if node.output and (found := _output_type(node, types)):
            outputs = node.output if kind(node) == "Split" else node.output[:1]
            types |= dict.fromkeys(outputs, found)
    return types


def _output_type(node: NodeProto, types: Mapping[str, int]) -> int:
    names, declared = operands(node, 9), attribute(node, "output_dtype", "i", 0)
    match kind(node):
        case "Cast":
            return int(attribute(node, "to", "i", 0))
        case "ConstantOfShape":
            return int(attribute(node, "value", "t", TensorProto()).data_type)
        case "QuantizeLinear" if not names[2]:
            return declared or TensorProto.UINT8
        case "DequantizeLinear" if declared:
            return int(declared)
        case operator if operator in _LIKE_OPERAND:
            return types.get(names[_LIKE_OPERAND[operator]], 0)
    return TensorProto.UNDEFINED
