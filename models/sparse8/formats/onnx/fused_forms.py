"""The float operators that ONNX Runtime's optimizers fuse, as formulas of standard ones."""

import math
from collections.abc import Callable

from onnx import NodeProto

from sparse8.formats.onnx.formulas import ACTIVATION_FORMS, Formula, line
from sparse8.formats.onnx.nodes import attribute, operands
from sparse8.spec.activations import GELU

Form = tuple[Formula, dict[str, str]]
"""A formula, and the tensors of its free variables."""


def _with_bias(formula: Formula, names: dict[str, str], x: str, bias: str) -> Form:
    if not bias:
        return formula, names | {"x": x}
    return (line("x", "Add", "bare", "bias"), *formula), names | {"bare": x, "bias": bias}


def _gelu(node: NodeProto) -> Form:
    return _with_bias(ACTIVATION_FORMS[GELU][0], {}, *operands(node, 2))


def _fast_gelu(node: NodeProto) -> Form:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))"""
    formula = (
        line("square", "Mul", "x", "x"),
        line("curve", "Mul", "square", 0.044715 * math.sqrt(2 / math.pi)),
        line("slope", "Add", "curve", math.sqrt(2 / math.pi)),
        line("angle", "Mul", "x", "slope"),
        line("tanh", "Tanh", "angle"),
        line("sum", "Add", "tanh", 1.0),
        line("half", "Mul", "x", 0.5),
        line("y", "Mul", "half", "sum"),
    )
    return _with_bias(formula, {}, *operands(node, 2))


def _quick_gelu(node: NodeProto) -> Form:
    scaling = line("scaled", "Mul", "x", attribute(node, "alpha", "f", 1.702))
    formula = scaling, line("gate", "Sigmoid", "scaled"), line("y", "Mul", "x", "gate")
    return formula, {"x": node.input[0]}


def _normalizing(x: str, epsilon: float, shift: str) -> Formula:
    return (
        line("mean", "ReduceMean", x, axes=(-1,)),
        line("centered", "Sub", x, "mean"),
        line("squares", "Pow", "centered", 2.0),
        line("variance", "ReduceMean", "squares", axes=(-1,)),
        line("padded", "Add", "variance", epsilon),
        line("deviation", "Sqrt", "padded"),
        line("unit", "Div", "centered", "deviation"),
        line("scaled" if shift else "y", "Mul", "unit", "gain"),
        *([line("y", "Add", "scaled", "shift")] if shift else []),
    )


def _layer_norm(node: NodeProto) -> Form | None:
    if attribute(node, "axis", "i", -1) != -1:
        return None
    x, gain, shift = operands(node, 3)
    formula = _normalizing("x", attribute(node, "epsilon", "f", 1e-5), shift)
    return formula, {"x": x, "gain": gain, "shift": shift}


def _skip_layer_norm(node: NodeProto) -> Form:
    x, skip, gain, shift, bias = operands(node, 5)
    normalizing = _normalizing("total", attribute(node, "epsilon", "f", 1e-12), shift)
    formula = line("total", "Add", "x", "skip"), *normalizing
    return _with_bias(formula, {"skip": skip, "gain": gain, "shift": shift}, x, bias)


def _scaled_product(node: NodeProto) -> Form | None:
    # A transposition needs the operand's rank, which the graph may not give.
    if any(item.i for item in node.attribute if item.name.startswith("trans")):
        return None
    scaling = line("y", "Mul", "product", attribute(node, "alpha", "f", 1.0))
    left, right = operands(node, 2)
    return (line("product", "MatMul", "left", "right"), scaling), {"left": left, "right": right}


#: Each gives None for a node whose settings it can't express.
FORMS: dict[str, Callable[[NodeProto], Form | None]] = {
    "BiasGelu": _gelu,
    "FastGelu": _fast_gelu,
    "FusedMatMul": _scaled_product,
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_layer_norm,
}
