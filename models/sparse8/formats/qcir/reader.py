"""A QCIR graph's nodes, each as its part in a layer."""

import math
from functools import partial

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.chains.finder import ChainFinder
from sparse8.formats.chains.operator_ir import Bounds, Operator, Role
from sparse8.formats.qcir.codec import Document, Node
from sparse8.formats.qcir.tensors import Tensor
from sparse8.formats.weights import Weights
from sparse8.spec import activations, values
from sparse8.spec.parameters import QParams
from sparse8.spec.values import Array

PACKAGE = "qti.aisw"
_ROLES: dict[str, Role] = {
    "Quantize": "quantize",
    "Dequantize": "requantize",
    "Convert": "requantize",
}
LOWER_BOUND, UPPER_BOUND = "ElementWiseMaximum", "ElementWiseMinimum"
#: QCIR has no field for how a layer quantizes dynamically, so its weight's name ends in these.
CHOICE_SUFFIXES = {
    ".by_tensor": ("dynamic", "tensor"),
    ".by_row": ("dynamic", "row"),
    ".as_onnx": ("dynamic_rule", "onnx"),
}
_ZERO_POINT_SHIFTS = {"ufixed8": 0, "uint8": 0, "sfixed8": 128, "int8": 128}


def finder_of(document: Document, prefix: str) -> ChainFinder:
    steps = [_step(node, document, prefix) for node in document.nodes]
    inputs, outputs = (
        [str(index) for index, tensor in enumerate(document.tensors) if tensor.role == role]
        for role in ("write", "read")
    )
    return ChainFinder(steps, inputs, outputs, qparams_clip=False)


def _step(node: Node, document: Document, prefix: str) -> Operator:
    inputs, outputs = list(map(str, node.inputs)), list(map(str, node.outputs))
    step = Operator("other", prefix + node.name, node.operator, inputs, outputs)
    if node.package != PACKAGE or not inputs or len(outputs) != 1:
        return step
    source, *constants = (document.tensors[index] for index in node.inputs)
    step.input_qparams = partial(_qparams, source)
    step.output_qparams = partial(_qparams, document.tensors[node.outputs[0]])
    if not constants:
        step.activation = activations.of_operator(node.operator)
        step.role = "activation" if step.activation else _ROLES.get(node.operator, "other")
    elif node.operator == "FullyConnected" and len(constants) <= 2:
        weight, *bias = constants
        if len(weight.shape) == 2 and not weight.dtype.startswith("float"):
            step.role, step.inputs, step.shape = "linear", inputs[:1], weight.shape
            step.weights = partial(_weights, weight)
            step.bias = partial(_real, bias[0]) if bias else None
            step.dynamic_fields = dict(
                field for suffix, field in CHOICE_SUFFIXES.items() if suffix in weight.name
            )
    elif node.operator in (LOWER_BOUND, UPPER_BOUND) and len(constants) == 1:
        (bound,) = constants
        if bound.role == "static" and all(size == 1 for size in bound.shape[:-1]):
            step.role, step.inputs, step.width = "clip", inputs[:1], math.prod(bound.shape[-1:])
            step.bounds = partial(_bounds, node.operator, bound)
    return step


def _quantization(tensor: Tensor) -> tuple[Array, Array, int]:
    """The scales, the zero points and their axis."""
    encoding = tensor.encoding
    if not encoding or "undefined" in (encoding.kind, encoding.definition) or not encoding.scales:
        raise FormatError(f"tensor {shown(tensor.name)} is {tensor.dtype} but has no encoding")
    if "axis" not in encoding.kind and len(encoding.scales) > 1:
        raise FormatError(f"tensor {shown(tensor.name)} is {encoding.kind} but has several scales")
    scales = values.scales(encoding.scales, f"{shown(tensor.name)} scales", FormatError)
    return scales, -np.array(encoding.offsets or [0], np.int64), encoding.axis


def _qparams(tensor: Tensor) -> QParams | None:
    if tensor.dtype == "float32":
        return None
    encoding = tensor.encoding
    bits = encoding.bitwidth if encoding and encoding.has_bitwidth else 8
    if tensor.dtype not in _ZERO_POINT_SHIFTS or bits != 8:
        found = tensor.dtype if bits == 8 else f"{bits}-bit"
        raise FormatError(
            f"the activation {shown(tensor.name)} is {found}; it must be 8-bit or float32"
        )
    scales, zero_points, _ = _quantization(tensor)
    if scales.size > 1:
        raise FormatError(f"the activation {shown(tensor.name)} must have one scale, not several")
    return float(scales[0]), int(zero_points[0]) + _ZERO_POINT_SHIFTS[tensor.dtype]


def _weights(tensor: Tensor) -> Weights:
    return Weights(tensor.to_array(), *_quantization(tensor))


def _bounds(operator: str, tensor: Tensor) -> Bounds:
    bound = values.finite_floats(_real(tensor), shown(tensor.name), FormatError)
    return (bound, math.inf) if operator == LOWER_BOUND else (-math.inf, bound)


def _real(tensor: Tensor) -> Array:
    """A vector's real values."""
    stored = tensor.to_array().ravel()
    if stored.dtype.kind == "f":
        return stored
    scales, zero_points, _ = _quantization(tensor)
    if scales.size not in (1, stored.size):
        raise FormatError(
            f"{shown(tensor.name)} has {scales.size} scales; it must have 1 or {stored.size}"
        )
    return np.asarray((stored.astype(np.float64) - zero_points) * scales)
