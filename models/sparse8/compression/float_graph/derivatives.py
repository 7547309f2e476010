"""For each operator, the gradient at one of its inputs from that at its outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparse8.compression.float_graph.gelu import gelu
from sparse8.runtime.network.nodes import Node
from sparse8.spec.values import Array

#: Before this opset, Softmax works on all axes from its own on, and that is 1 by default.
_ONE_AXIS_OPSET = 13


class Call(NamedTuple):
    """A node as it ran."""

    node: Node
    opset: int
    #: None for one that is absent.
    inputs: Sequence[Any]
    y: Array
    #: One for each output.
    gradients: Sequence[Array]
    #: Which input the gradient is wanted at.
    at: int

    @property
    def x(self) -> Array:
        return np.asarray(self.inputs[self.at])

    @property
    def g(self) -> Array:
        return self.gradients[0]

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """What early opsets have as an attribute, and later ones as an input."""
        given = self.inputs[position] if position < len(self.inputs) else None
        return self.node.attribute(name, default) if given is None else given


def gradient(call: Call) -> Array:
    """Summed over the axes along which the input was broadcast."""
    found, shape = RULES[call.node.operator](call), call.x.shape
    if found.shape != shape:
        found = found.sum(axis=tuple(range(found.ndim - len(shape))))
        found = found.sum(tuple(at for at, size in enumerate(shape) if size == 1), keepdims=True)
    return np.asarray(found, np.float32)


def is_known(node: Node, varying: Sequence[bool]) -> bool:
    """Whether there is a rule for each input that varies."""
    return node.operator in RULES and not (node.operator in _FIRST_ONLY and any(varying[1:]))


def _product(call: Call) -> Array:
    left, right, g = *call.inputs, call.g
    if right.ndim == 1:
        right, g = right[:, None], g[..., None]
    if left.ndim == 1:
        left, g = left[None], g[..., None, :]
    if call.at == 0:
        return np.asarray(g @ right.swapaxes(-1, -2))
    found: Array = left.swapaxes(-1, -2) @ g
    return found[..., 0] if call.x.ndim == 1 else found


def _softmax_axes(call: Call) -> tuple[int, ...]:
    if call.opset >= _ONE_AXIS_OPSET:
        return (call.node.attribute("axis", -1),)
    return tuple(range(call.y.ndim))[call.node.attribute("axis", 1) :]


def _softmax(call: Call) -> Array:
    weights = np.nan_to_num(call.y) if np.isnan(call.y.sum()) else call.y
    weighted: Array = call.g * weights
    weighted -= weights * weighted.sum(_softmax_axes(call), keepdims=True)
    return weighted


def _layer_norm(call: Call) -> Array:
    width = math.prod(call.x.shape[call.node.attribute("axis", -1) :])
    x, g = call.x.reshape(-1, width), (call.g * call.inputs[1]).reshape(-1, width)
    x = x - x.mean(axis=1, keepdims=True)
    variance = np.vecdot(x, x)[:, None] / width + call.node.attribute("epsilon", 1e-5)
    x *= np.vecdot(g, x)[:, None] / (width * variance)
    g -= g.mean(axis=1, keepdims=True)
    g -= x
    g /= np.sqrt(variance)
    return np.asarray(g.reshape(call.x.shape))


def _batch_norm(call: Call) -> Array:
    gain = call.inputs[1] / np.sqrt(call.inputs[4] + call.node.attribute("epsilon", 1e-5))
    return np.asarray(call.g * gain.reshape(-1, *[1] * (call.x.ndim - 2)))


def _unreduced(call: Call, reduced: Array) -> Array:
    axes = call.setting("axes", 1)
    if axes is None or not len(axes):
        axes = () if call.node.attribute("noop_with_empty_axes") else range(call.x.ndim)
    shape = np.array(call.x.shape)
    shape[list(axes)] = 1
    return np.broadcast_to(reduced.reshape(shape), call.x.shape)


def _gather(call: Call) -> Array:
    found = np.zeros(call.x.shape, np.float32)
    before = (slice(None),) * (call.node.attribute("axis", 0) % found.ndim)
    np.add.at(found, (*before, call.inputs[1]), call.g)
    return found


def _slice(call: Call) -> Array:
    starts, ends = call.setting("starts", 1), call.setting("ends", 2)
    axes, steps = call.setting("axes", 3, range(len(starts))), call.setting("steps", 4)
    index = [slice(None)] * call.x.ndim
    for at, axis in enumerate(axes):
        index[axis] = slice(starts[at], ends[at], 1 if steps is None else steps[at])
    found = np.zeros(call.x.shape, np.float32)
    found[tuple(index)] = call.g
    return found


def _concat(call: Call) -> Array:
    axis = call.node.attribute("axis")
    ends = np.cumsum([each.shape[axis] for each in call.inputs])
    return np.split(call.g, ends, axis)[call.at]


def _transpose(call: Call) -> Array:
    order = call.node.attribute("perm")
    return call.g.transpose(None if order is None else np.argsort(order))


def _reshaped(call: Call) -> Array:
    return call.g.reshape(call.x.shape)


def _where_unchanged(call: Call) -> Array:
    return np.asarray(call.g * (call.x == call.y))


RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(("Add", "Sum", "Expand", "Identity", "Cast", "Dropout"), lambda c: c.g),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshaped),
    **dict.fromkeys(("Relu", "Clip", "Max", "Min"), _where_unchanged),
    "Sub": lambda c: -c.g if c.at else c.g,
    "Neg": lambda c: -c.g,
    "Mul": lambda c: c.g * c.inputs[1 - c.at],
    "Div": lambda c: -c.g * c.y / c.x if c.at else c.g / c.inputs[1],
    "Reciprocal": lambda c: -c.g * c.y**2,
    "Pow": lambda c: c.g * c.inputs[1] * c.x ** (c.inputs[1] - 1),
    "Sqrt": lambda c: c.g / (2 * c.y),
    "Abs": lambda c: c.g * np.sign(c.x),
    "Exp": lambda c: c.g * c.y,
    "Log": lambda c: c.g / c.x,
    "Erf": lambda c: c.g * np.exp(-(c.x**2)) * (2 / math.sqrt(math.pi)),
    "Tanh": lambda c: c.g * (1 - c.y**2),
    "Sigmoid": lambda c: c.g * c.y * (1 - c.y),
    "LeakyRelu": lambda c: np.where(c.x < 0, c.g * c.node.attribute("alpha", 0.01), c.g),
    # The slope of the tanh form is within 0.001 of this.
    "Gelu": lambda c: c.g * gelu(c.x)[1],
    "Where": lambda c: c.g * (c.inputs[0] == (c.at == 1)),
    "MatMul": _product,
    "Softmax": _softmax,
    "LogSoftmax": lambda c: c.g - np.exp(c.y) * c.g.sum(_softmax_axes(c), keepdims=True),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "ReduceSum": lambda c: _unreduced(c, c.g),
    "ReduceMean": lambda c: _unreduced(c, c.g * (c.y.size / c.x.size)),
    "ReduceMax": lambda c: _unreduced(c, c.g) * (c.x == _unreduced(c, c.y)),
    "ReduceL2": lambda c: _unreduced(c, c.g / c.y) * c.x,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Split": lambda c: np.concatenate(c.gradients, c.node.attribute("axis", 0)),
    "Transpose": _transpose,
}
_FIRST_ONLY = "Pow", "LayerNormalization", "BatchNormalization"
