"""ONNX Runtime's own operators, as its quantizer and optimizers write them, in standard ones."""

from onnx import helper

from sparse8.errors import FormatError, shown
from sparse8.formats.onnx.writer.decompositions import FORMS
from sparse8.formats.onnx.writer.emitter import Emitter
from sparse8.graph import MICROSOFT_DOMAIN, Node
from sparse8.graph.matcher import Pattern

#: For `QLinear<operator>`: where its 8-bit operands are, each before its qparams; and its output's.
_QUANTIZED = {
    "Add": ((0, 3), 6),
    "Mul": ((0, 3), 6),
    "Where": ((1, 4), 7),
    **dict.fromkeys(("Sigmoid", "LeakyRelu", "Softmax"), ((0,), 3)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), ((0,), 3)),
}
#: Softmax's axis changed its meaning in this opset.
_SOFTMAX_OPSET = 13


def standardize(node: Node, emitter: Emitter, opset: int) -> None:
    """Emit standard nodes that do what `node` does."""
    operator = (
        node.proto.op_type.removeprefix("QLinear") if node.proto.domain == MICROSOFT_DOMAIN else ""
    )
    is_quantized = operator != node.proto.op_type and not node.attribute("channels_last", 0)
    is_other_opset = (node.attribute("opset", opset) < _SOFTMAX_OPSET) != (opset < _SOFTMAX_OPSET)
    if not node.outputs or any(node.outputs[1:]) or not node.inputs:
        raise not_standard(node)
    if node.operator in FORMS and (form := FORMS[node.operator](node)):
        emitter.pattern(Pattern(*form[0]), node.outputs[0], form[1])
    elif is_quantized and operator == "Concat":
        _through_floats(node, operator, tuple(range(2, len(node.inputs), 3)), 0, emitter)
    elif is_quantized and operator in _QUANTIZED and not is_other_opset:
        _through_floats(node, operator, *_QUANTIZED[operator], emitter)
    else:
        raise not_standard(node)
    emitter.rename_last(node.outputs[0])


def not_standard(node: Node) -> FormatError:
    return FormatError(
        f"the network has {node.label} of the domain {shown(node.proto.domain)}, which has no "
        "standard form; save it as safetensors"
    )


def _through_floats(
    node: Node, operator: str, starts: tuple[int, ...], output_qparams: int, emitter: Emitter
) -> None:
    names, prefix = node.operands(len(node.inputs) + 9), node.outputs[0]
    inputs = names[:1] if operator == "Where" else []
    for at in starts:
        inputs.append(emitter.node("DequantizeLinear", names[at : at + 3], f"{prefix}/operand"))
    attributes = {
        item.name: helper.get_attribute_value(item)
        for item in node.proto.attribute
        if item.name not in ("opset", "channels_last")
    }
    if operator == "Softmax":
        attributes.setdefault("axis", -1 if node.attribute("opset", 13) >= 13 else 1)
    result = emitter.node(operator, inputs, f"{prefix}/floats", **attributes)
    # An absent zero point has the type of the operands, which QuantizeLinear can't tell.
    if not names[output_qparams + 1]:
        raise not_standard(node)
    emitter.node("QuantizeLinear", [result, *names[output_qparams : output_qparams + 2]], prefix)
