"""Steps that pick parts of a tensor without copying them."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

from numpy.lib.array_utils import normalize_axis_index

from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.steps.fused import Fused
from sparse8.runtime.network.steps.step import Tensors
from sparse8.spec.values import Array

#: It raises ValueError or IndexError for a shape that it does not take.
Picker = Callable[[Array], list[Array]]


class Parts(Fused):
    kind = "reshape"

    def __init__(self, flow: Dataflow, node: Node, pick: Picker) -> None:
        super().__init__(flow, [node], node.inputs[:1], node.writes)
        self._pick = pick

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        try:
            parts = self._pick(tensors[self.reads[0]])
        except (ValueError, IndexError, OverflowError):
            self._original.run(tensors, dynamic, allowance)
        else:
            tensors.update(zip(self.writes, parts, strict=True))


def picker_of(flow: Dataflow, node: Node) -> Picker | None:
    """For a Gather of one constant index, and a Split or Squeeze by constants."""
    if node.operator not in ("Gather", "Split", "Squeeze") or not all(node.proto.output):
        return None
    if not all(name in flow.constants for name in node.reads[1:]):
        return None
    given = flow.constants[node.reads[1]] if len(node.reads) > 1 else None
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
