"""ONNX Runtime's transformer optimizer, which Optimum runs, hides a layer in each attention."""

from collections.abc import Callable

from onnx import ModelProto, NodeProto, helper

from sparse8.formats.onnx.nodes import (
    MICROSOFT_DOMAIN,
    attribute,
    kind,
    names_in,
    operands,
    standard_opset,
    unused_name,
)

_KEPT_ATTRIBUTES = "num_heads", "scale", "mask_filter_value", "unidirectional"
#: From this opset on, Split must be told how many parts to make.
_COUNTED_SPLIT_OPSET = 18


def expose_layers(model: ModelProto) -> None:
    """Replace each QAttention with its product, and an attention that has no weight."""
    fused = [node for node in model.graph.node if _can_split(node)]
    if not fused:
        return
    taken, opset = names_in(model), standard_opset(model)
    for node in fused:
        product, *rest = _parts(node, opset, lambda name: unused_name(name, taken))
        node.CopyFrom(product)
        model.graph.node.extend(rest)


def _can_split(node: NodeProto) -> bool:
    if kind(node) != "QAttention" or not node.output:
        return False
    has_cache = operands(node, 9)[8] or any(node.output[1:])
    return not has_cache and not attribute(node, "do_rotary", "i", 0)


def _parts(node: NodeProto, opset: int, fresh: Callable[[str], str]) -> list[NodeProto]:
    q, weight, bias, scale, w_scale, mask, zero, w_zero = operands(node, 8)
    packed, *thirds = (fresh(f"{node.output[0]}/{part}") for part in ("qkv", "q", "k", "v"))
    product = NodeProto(op_type="MatMulIntegerToFloat", domain=MICROSOFT_DOMAIN, output=[packed])
    product.name = str(node.name)
    product.input.extend([q, weight, scale, w_scale, zero, w_zero, bias])
    count = 3 if opset >= _COUNTED_SPLIT_OPSET else None
    split = helper.make_node("Split", [packed], thirds, axis=2, num_outputs=count)
    attention = helper.make_node(
        "MultiHeadAttention", [*thirds, "", mask], node.output[:1], domain=MICROSOFT_DOMAIN
    )
    attention.attribute.extend(item for item in node.attribute if item.name in _KEPT_ATTRIBUTES)
    return [product, split, attention]
