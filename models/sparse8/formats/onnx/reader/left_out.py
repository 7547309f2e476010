"""Says why each matrix product that is not a layer stays on ONNX Runtime."""

from collections.abc import Mapping

from sparse8.graph import Graph, Node
from sparse8.graph.proto_traversal import nested
from sparse8.spec.network import subgraphs

#: Where each product has its weight.
_WEIGHT_OPERAND = {
    **dict.fromkeys(
        ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm", "MatMulInteger"),
        1,
    ),
    **dict.fromkeys(
        (
            "com.microsoft.DynamicQuantizeMatMul",
            "com.microsoft.MatMulIntegerToFloat",
            "com.microsoft.MatMulNBits",
        ),
        1,
    ),
    **dict.fromkeys(("com.microsoft.Attention", "com.microsoft.QAttention"), 1),
    **dict.fromkeys(("QLinearMatMul", "com.microsoft.QGemm"), 3),
}


def left_out(graph: Graph, known: Mapping[str, str]) -> dict[str, str]:
    """The reasons by node name. `known` has some already, by the node's first output."""
    reasons: dict[str, str] = {}

    def note(node: Node, reason: str) -> None:
        name = node.name
        reasons[name if name and name not in reasons else node.outputs[0]] = reason

    for node in graph.nodes:
        if _is_product(node):
            note(node, known.get(node.outputs[0]) or _reason(node, graph))
        for body in subgraphs(node.proto):
            for inner in filter(_is_product, map(Node, nested(body.node))):
                note(inner, f"it is inside a subgraph, of {node.proto.op_type}")
    return reasons


def _is_product(node: Node) -> bool:
    return node.operator in _WEIGHT_OPERAND and bool(node.outputs)


def _reason(node: Node, graph: Graph) -> str:
    names = node.operands(4)
    weight = names[_WEIGHT_OPERAND[node.operator]]
    if weight not in graph.constants:
        if names[0] in graph.constants:
            return "its constant is the left operand; a layer's weight is the right one"
        return "it has no constant weight: both operands are computed"
    if node.operator in ("com.microsoft.Attention", "com.microsoft.QAttention"):
        return "it is inside a fused attention; export the model without that fusion"
    while between := graph.producer(weight, "Transpose", "Identity"):
        weight = between.operands(1)[0]
    found = graph.dtype(weight)
    if found not in ("int8", "uint8") and not graph.producer(weight, "DequantizeLinear"):
        return f"its weight is {found}, not int8; `sparse8 compress` quantizes float weights"
    if node.operator == "MatMulInteger":
        return "its sums are not simply cast to float32 and multiplied by the scales"
    return "its bias or its scales are not constant vectors, or the operator has no such layer form"
