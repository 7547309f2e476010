"""Steps that move no data: they reshape, transpose or pick parts of a tensor as NumPy views."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

from numpy.lib.array_utils import normalize_axis_index

from sparse8.errors import TensorError, shown
from sparse8.graph import Graph, Node
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.steps.onnx_runtime import StepWithFallback
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.spec.values import Array

#: It raises ValueError or IndexError for a shape that it does not take.
Picker = Callable[[Array], list[Array]]
#: NumPy's limit.
_MAX_RANK = 64


def view_step(graph: Graph, node: Node) -> Callable[[], Step] | None:
    """What builds the node's step, if its outputs can be views of its first input."""
    if node.operator == "Reshape" and len(node.inputs) == 2:
        return partial(ReshapeStep, node)
    if node.operator == "Transpose":
        return partial(TransposeStep, node)
    pick = _picker(graph, node)
    return partial(PartsStep, graph, node, pick) if pick else None


class ReshapeStep(Step):
    kind = "reshape"

    def __init__(self, node: Node) -> None:
        super().__init__(node.writes[0], node.inputs, node.writes)
        self._data, self._target = node.inputs
        self._copies_zeros = not node.attribute("allowzero", 0)

    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        x, target = tensors[self._data], tensors[self._target]
        try:
            if target.ndim != 1 or len(target) > _MAX_RANK:
                raise ValueError
            shape = target.tolist()
            if self._copies_zeros and 0 in shape:
                shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
            if shape and min(shape) < -1:
                raise ValueError
            tensors[self.name] = x.reshape(shape)
        except (ValueError, IndexError):
            raise TensorError(
                f"{shown(self._data)} has shape {list(x.shape)}, and cannot be reshaped to "
                f"{shown(target.ravel()[:_MAX_RANK].tolist())}"
            ) from None


class TransposeStep(Step):
    kind = "reshape"

    def __init__(self, node: Node) -> None:
        super().__init__(node.writes[0], node.inputs, node.writes)
        self._data, self._order = node.inputs[0], node.attribute("perm")

    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        x = tensors[self._data]
        try:
            tensors[self.name] = x.transpose(self._order)
        except ValueError:
            raise TensorError(
                f"{shown(self._data)} has shape {list(x.shape)}, and cannot be transposed by "
                f"{shown(self._order)}"
            ) from None


class PartsStep(StepWithFallback):
    kind = "reshape"

    def __init__(self, graph: Graph, node: Node, pick: Picker) -> None:
        super().__init__(graph, node)
        self._pick = pick

    def compute(self, tensors: Tensors, budget: CallBudget) -> list[Array] | None:
        try:
            return self._pick(tensors[self.reads[0]])
        except (ValueError, IndexError, OverflowError):
            return None


def _picker(graph: Graph, node: Node) -> Picker | None:
    """For a Gather of one constant index, and a Split or Squeeze by constants."""
    if node.operator not in ("Gather", "Split", "Squeeze") or not all(node.outputs):
        return None
    if not all(name in graph.constants.arrays for name in node.reads[1:]):
        return None
    given = graph.constants.arrays[node.reads[1]] if len(node.reads) > 1 else None
    axis = node.attribute("axis", 0)
    if given is not None and given.ndim != (node.operator != "Gather"):
        return None
    # Before opset 13, they were attributes.
    numbers = node.attribute("split", node.attribute("axes")) if given is None else given.tolist()
    if node.operator == "Gather":
        return lambda x: [_along(x, axis, numbers)]
    if node.operator == "Squeeze":
        return (lambda x: [x.squeeze(tuple(numbers))]) if numbers else None
    if node.attribute("num_outputs", len(node.writes)) != len(node.writes):
        return None
    return partial(_split, axis, numbers, len(node.writes))


def _along(x: Array, axis: int, index: int | slice) -> Array:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), index, ...)]


def _split(axis: int, sizes: list[int] | None, count: int, x: Array) -> list[Array]:
    sizes = sizes or [x.shape[axis] // count] * count
    if len(sizes) != count or sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError
    return [_along(x, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]
