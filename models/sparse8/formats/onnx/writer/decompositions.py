"""The float operators that ONNX Runtime's optimizers fuse, as formulas of standard ones."""

import math
from collections.abc import Callable

from sparse8.graph import Node
from sparse8.graph.fusions.activations import SPELLED_OUT
from sparse8.graph.matcher import Op, op
from sparse8.spec.activations import GELU

Formula = tuple[Op, ...]
Form = tuple[Formula, dict[str, str]]
"""A formula, and the tensors of its free variables."""


def _with_bias(formula: Formula, names: dict[str, str], x: str, bias: str) -> Form:
    if not bias:
        return formula, names | {"x": x}
    return (op("x", "Add", "bare", "bias"), *formula), names | {"bare": x, "bias": bias}


def _gelu(node: Node) -> Form:
    return _with_bias(SPELLED_OUT[GELU][0].ops, {}, *node.operands(2))


def _fast_gelu(node: Node) -> Form:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))"""
    formula = (
        op("square", "Mul", "x", "x"),
        op("curve", "Mul", "square", 0.044715 * math.sqrt(2 / math.pi)),
        op("slope", "Add", "curve", math.sqrt(2 / math.pi)),
        op("angle", "Mul", "x", "slope"),
        op("tanh", "Tanh", "angle"),
        op("sum", "Add", "tanh", 1.0),
        op("half", "Mul", "x", 0.5),
        op("y", "Mul", "half", "sum"),
    )
    return _with_bias(formula, {}, *node.operands(2))


def _quick_gelu(node: Node) -> Form:
    scaling = op("scaled", "Mul", "x", node.attribute("alpha", 1.702))
    formula = scaling, op("gate", "Sigmoid", "scaled"), op("y", "Mul", "x", "gate")
    return formula, {"x": node.inputs[0]}


def _normalizing(x: str, epsilon: float, shift: str) -> Formula:
    return (
        op("mean", "ReduceMean", x, axes=(-1,)),
        op("centered", "Sub", x, "mean"),
        op("squares", "Pow", "centered", 2.0),
        op("variance", "ReduceMean", "squares", axes=(-1,)),
        op("padded", "Add", "variance", epsilon),
        op("deviation", "Sqrt", "padded"),
        op("unit", "Div", "centered", "deviation"),
        op("scaled" if shift else "y", "Mul", "unit", "gain"),
        *([op("y", "Add", "scaled", "shift")] if shift else []),
    )


def _layer_norm(node: Node) -> Form | None:
    if node.attribute("axis", -1) != -1:
        return None
    x, gain, shift = node.operands(3)
    formula = _normalizing("x", node.attribute("epsilon", 1e-5), shift)
    return formula, {"x": x, "gain": gain, "shift": shift}


def _skip_layer_norm(node: Node) -> Form:
    x, skip, gain, shift, bias = node.operands(5)
    normalizing = _normalizing("total", node.attribute("epsilon", 1e-12), shift)
    formula = op("total", "Add", "x", "skip"), *normalizing
    return _with_bias(formula, {"skip": skip, "gain": gain, "shift": shift}, x, bias)


def _scaled_product(node: Node) -> Form | None:
    # A transposition needs the operand's rank, which the graph may not give.
    if any(item.i for item in node.proto.attribute if item.name.startswith("trans")):
        return None
    scaling = op("y", "Mul", "product", node.attribute("alpha", 1.0))
    left, right = node.operands(2)
    return (op("product", "MatMul", "left", "right"), scaling), {"left": left, "right": right}


#: Each gives None for a node whose settings it can't express.
FORMS: dict[str, Callable[[Node], Form | None]] = {
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.FastGelu": _fast_gelu,
    "com.microsoft.FusedMatMul": _scaled_product,
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
}
