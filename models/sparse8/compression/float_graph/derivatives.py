"""For each operator, the gradient at one of its inputs from that at its outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparse8.compression.float_graph.gelu import gelu
from sparse8.graph import Node
from sparse8.spec.values import Array

#: Before this opset, Softmax works on all axes from its own on, and that is 1 by default.
_ONE_AXIS_OPSET = 13


class NodeRun(NamedTuple):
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


def gradient(run: NodeRun) -> Array:
    """Summed over the axes along which the input was broadcast."""
    found, shape = RULES[run.node.operator](run), run.x.shape
    if found.shape != shape:
        found = found.sum(axis=tuple(range(found.ndim - len(shape))))
        found = found.sum(tuple(at for at, size in enumerate(shape) if size == 1), keepdims=True)
    return np.asarray(found, np.float32)


def is_known(node: Node, varying: Sequence[bool]) -> bool:
    """Whether there is a rule for each input that varies."""
    return node.operator in RULES and not (node.operator in _FIRST_ONLY and any(varying[1:]))


def values_needed(node: Node, varying: Sequence[bool]) -> list[str]:
    """Of its other inputs and outputs that vary, its rule reads only the shapes."""
    if node.operator in _LINEAR or (node.operator in ("Mul", "Div") and not varying[1]):
        return []
    if node.operator in ("Softmax", "LogSoftmax"):
        return node.writes
    return node.reads if node.operator in _FROM_INPUTS else [*node.reads, *node.writes]


def _product(run: NodeRun) -> Array:
    left, right, g = *run.inputs, run.g
    if right.ndim == 1:
        right, g = right[:, None], g[..., None]
    if left.ndim == 1:
        left, g = left[None], g[..., None, :]
    if run.at == 0:
        return np.asarray(g @ right.swapaxes(-1, -2))
    found: Array = left.swapaxes(-1, -2) @ g
    return found[..., 0] if run.x.ndim == 1 else found


def _softmax_axes(run: NodeRun) -> tuple[int, ...]:
    if run.opset >= _ONE_AXIS_OPSET:
        return (run.node.attribute("axis", -1),)
    return tuple(range(run.y.ndim))[run.node.attribute("axis", 1) :]


def _softmax(run: NodeRun) -> Array:
    weights = np.nan_to_num(run.y) if np.isnan(run.y.sum()) else run.y
    weighted: Array = run.g * weights
    weighted -= weights * weighted.sum(_softmax_axes(run), keepdims=True)
    return weighted


def _layer_norm(run: NodeRun) -> Array:
    width = math.prod(run.x.shape[run.node.attribute("axis", -1) :])
    x, g = run.x.reshape(-1, width), (run.g * run.inputs[1]).reshape(-1, width)
    x = x - x.mean(axis=1, keepdims=True)
    variance = np.vecdot(x, x)[:, None] / width + run.node.attribute("epsilon", 1e-5)
    x *= np.vecdot(g, x)[:, None] / (width * variance)
    g -= g.mean(axis=1, keepdims=True)
    g -= x
    g /= np.sqrt(variance)
    return np.asarray(g.reshape(run.x.shape))


def _batch_norm(run: NodeRun) -> Array:
    gain = run.inputs[1] / np.sqrt(run.inputs[4] + run.node.attribute("epsilon", 1e-5))
    return np.asarray(run.g * gain.reshape(-1, *[1] * (run.x.ndim - 2)))


def _unreduced(run: NodeRun, reduced: Array) -> Array:
    axes = run.setting("axes", 1)
    if axes is None or not len(axes):
        axes = () if run.node.attribute("noop_with_empty_axes") else range(run.x.ndim)
    shape = np.array(run.x.shape)
    shape[list(axes)] = 1
    return np.broadcast_to(reduced.reshape(shape), run.x.shape)


def _gather(run: NodeRun) -> Array:
    found = np.zeros(run.x.shape, np.float32)
    before = (slice(None),) * (run.node.attribute("axis", 0) % found.ndim)
    np.add.at(found, (*before, run.inputs[1]), run.g)
    return found


def _slice(run: NodeRun) -> Array:
    starts, ends = run.setting("starts", 1), run.setting("ends", 2)
    axes, steps = run.setting("axes", 3, range(len(starts))), run.setting("steps", 4)
    index = [slice(None)] * run.x.ndim
    for at, axis in enumerate(axes):
        index[axis] = slice(starts[at], ends[at], 1 if steps is None else steps[at])
    found = np.zeros(run.x.shape, np.float32)
    found[tuple(index)] = run.g
    return found


def _concat(run: NodeRun) -> Array:
    axis = run.node.attribute("axis")
    ends = np.cumsum([each.shape[axis] for each in run.inputs])
    return np.split(run.g, ends, axis)[run.at]


def _transpose(run: NodeRun) -> Array:
    order = run.node.attribute("perm")
    return run.g.transpose(None if order is None else np.argsort(order))


def _reshaped(run: NodeRun) -> Array:
    return run.g.reshape(run.x.shape)


def _where_unchanged(run: NodeRun) -> Array:
    return np.asarray(run.g * (run.x == run.y))


RULES: dict[str, Callable[[NodeRun], Any]] = {
    **dict.fromkeys(("Add", "Sum", "Expand", "Identity", "Cast", "Dropout"), lambda r: r.g),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshaped),
    **dict.fromkeys(("Relu", "Clip", "Max", "Min"), _where_unchanged),
    "Sub": lambda r: -r.g if r.at else r.g,
    "Neg": lambda r: -r.g,
    "Mul": lambda r: r.g * r.inputs[1 - r.at],
    "Div": lambda r: -r.g * r.y / r.x if r.at else r.g / r.inputs[1],
    "Reciprocal": lambda r: -r.g * r.y**2,
    "Pow": lambda r: r.g * r.inputs[1] * r.x ** (r.inputs[1] - 1),
    "Sqrt": lambda r: r.g / (2 * r.y),
    "Abs": lambda r: r.g * np.sign(r.x),
    "Exp": lambda r: r.g * r.y,
    "Log": lambda r: r.g / r.x,
    "Erf": lambda r: r.g * np.exp(-(r.x**2)) * (2 / math.sqrt(math.pi)),
    "Tanh": lambda r: r.g * (1 - r.y**2),
    "Sigmoid": lambda r: r.g * r.y * (1 - r.y),
    "LeakyRelu": lambda r: np.where(r.x < 0, r.g * r.node.attribute("alpha", 0.01), r.g),
    # The slope of the tanh form is within 0.001 of this.
    "Gelu": lambda r: r.g * gelu(r.x)[1],
    "Where": lambda r: r.g * (r.inputs[0] == (r.at == 1)),
    "MatMul": _product,
    "Softmax": _softmax,
    "LogSoftmax": lambda r: r.g - np.exp(r.y) * r.g.sum(_softmax_axes(r), keepdims=True),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "ReduceSum": lambda r: _unreduced(r, r.g),
    "ReduceMean": lambda r: _unreduced(r, r.g * (r.y.size / r.x.size)),
    "ReduceMax": lambda r: _unreduced(r, r.g) * (r.x == _unreduced(r, r.y)),
    "ReduceL2": lambda r: _unreduced(r, r.g / r.y) * r.x,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Split": lambda r: np.concatenate(r.gradients, r.node.attribute("axis", 0)),
    "Transpose": _transpose,
}
_LINEAR = (
    *("Add", "Sum", "Sub", "Neg", "Expand", "Identity", "Cast", "Dropout", "Transpose", "Concat"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Split", "Slice", "Gather"),
)
_FROM_INPUTS = "MatMul", "Mul", "LayerNormalization"
_FIRST_ONLY = "Pow", "LayerNormalization", "BatchNormalization"
