"""Says why each matrix product that is not a layer stays on ONNX Runtime."""

from collections.abc import Mapping, Sequence

from onnx import NodeProto

from sparse8.formats.onnx.constants import Constants
from sparse8.formats.onnx.nodes import STANDARD_DOMAINS, kind, nested, operands
from sparse8.spec.network import subgraphs

#: Where each product has its weight.
_WEIGHT_OPERAND = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulInteger"), 1),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits"), 1),
    **dict.fromkeys(("Attention", "QAttention"), 1),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), 3),
}


def left_out(
    nodes: Sequence[NodeProto], known: Mapping[str, str], constants: Constants
) -> dict[str, str]:
    """The reasons by node name. `known` has some already, by the node's first output."""
    reasons: dict[str, str] = {}

    def note(node: NodeProto, reason: str) -> None:
        name = str(node.name)
        reasons[name if name and name not in reasons else node.output[0]] = reason

    for node in nodes:
        if _is_product(node):
            note(node, known.get(node.output[0]) or _reason(node, constants))
        for graph in subgraphs(node):
            for inner in filter(_is_product, nested(graph.node)):
                note(inner, f"it is inside a subgraph, of {node.op_type}")
    return reasons


def _is_product(node: NodeProto) -> bool:
    # The standard Attention has no weight.
    is_bare = node.op_type == "Attention" and node.domain in STANDARD_DOMAINS
    return kind(node) in _WEIGHT_OPERAND and bool(node.output) and not is_bare


def _reason(node: NodeProto, constants: Constants) -> str:
    names = operands(node, 4)
    weight = names[_WEIGHT_OPERAND[kind(node)]]
    if weight not in constants:
        if names[0] in constants:
            return "its constant is the left operand; a layer's weight is the right one"
        return "it has no constant weight: both operands are computed"
    if kind(node) in ("Attention", "QAttention"):
        return "it is inside a fused attention; export the model without that fusion"
    while between := constants.maker(weight, "Transpose", "Identity"):
        weight = operands(between, 1)[0]
    found = constants.type_of(weight)
    if found not in ("int8", "uint8") and not constants.maker(weight, "DequantizeLinear"):
        return f"its weight is {found}, not int8; `sparse8 compress` quantizes float weights"
    if kind(node) == "MatMulInteger":
        return "its sums are not simply cast to float32 and multiplied by the scales"
    return "its bias or its scales are not constant vectors, or the operator has no such layer form"
