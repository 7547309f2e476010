"""A model cascade: a cheap model answers, and a second one takes the close calls.

Both are in one graph, whose output is `where(margin < least, second, first)`. The margin is the
first model's best score less its next best, and for a tagger the least of those over a sample's
tokens. Any ONNX runtime gives the same answers, but computes both models for every sample.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from sparse8.graph.graph import Graph
from sparse8.graph.matcher import Pattern, alias, matches, op
from sparse8.graph.node import Node
from sparse8.graph.passes import eliminate_dead_nodes
from sparse8.spec.values import Array

#: From this one on, TopK can find the least.
LEAST_OPSET = 11

_CHOICE = Pattern(
    op("two order", "TopK", "first", 2),
    op("best", "Gather", "two", 0, axis=-1),
    op("next", "Gather", "two", 1, axis=-1),
    op("gap", "Sub", "best", "next"),
    op("is_real", "Cast", "mask", to=TensorProto.BOOL),
    op("real_gap", "Where", "is_real", "gap", np.inf),
    op("margin place", "TopK", "real_gap", 1, largest=0),
    alias("margin", "gap"),
    op("is_close", "Less", "margin", "least"),
    op("by_sample", "Reshape", "is_close", "shape"),
    op("y", "Where", "by_sample", "second", "first"),
)


@dataclass(frozen=True)
class Cascade:
    #: Each model as a graph of its own, with the cascade's inputs and output.
    first: Graph
    second: Graph
    least_margin: float


def margins(scores: Array, mask: Array) -> Array:
    """For each sample, from scores that are `[sample, label]` or `[sample, token, label]`."""
    two = np.partition(scores, -2)[..., -2:]
    gaps: Array = two[..., 1] - two[..., 0]
    return gaps if gaps.ndim == 1 else gaps.min(axis=1, initial=np.inf, where=mask != 0)


def add_choice(graph: Graph, first: str, second: str, mask: str, least_margin: float) -> None:
    """Makes the graph's one output from these two tensors."""
    (output,), nodes, rank = graph.outputs, list(graph.nodes), _output_rank(graph)

    def constant(name: str, value: object, dtype: type = np.int64) -> str:
        graph.constants.arrays[f"{output}:{name}"] = np.array(value, dtype)
        return f"{output}:{name}"

    def add(name: str, operator: str, *inputs: str, **attributes: int) -> str:
        proto = Node.new(operator, inputs, f"{output}:{name}", **attributes).proto
        if operator == "TopK":
            proto.output.append(f"{output}:{name}:places")
        nodes.append(Node(proto))
        return f"{output}:{name}"

    two = add("two best", "TopK", first, constant("two", [2]))
    best = add("best", "Gather", two, constant("zero", 0), axis=-1)
    margin = add("gap", "Sub", best, add("next", "Gather", two, constant("one", 1), axis=-1))
    if rank == 3:
        is_real = add("is real", "Cast", mask, to=TensorProto.BOOL)
        real_gap = add("real gap", "Where", is_real, margin, constant("sure", np.inf, np.float32))
        margin = add("least gap", "TopK", real_gap, constant("single", [1]), largest=0)
    is_close = add("is close", "Less", margin, constant("least margin", least_margin, np.float32))
    by_sample = add("by sample", "Reshape", is_close, constant("shape", _by_sample(rank)))
    graph.set_nodes([*nodes, Node.new("Where", [by_sample, second, first], output)])


def find_cascade(graph: Graph, mask: str | None) -> Cascade | None:
    if mask is None or len(graph.outputs) != 1 or graph.opset < LEAST_OPSET:
        return None
    (output,), rank = graph.outputs, _output_rank(graph)
    declared = graph.header.graph.output[0].type.tensor_type
    if rank not in (2, 3) or declared.shape.dim[-1].dim_value < 2:
        return None
    for names, _ in matches(_CHOICE, graph, output):
        least = graph.constants.scalar(names["least"])
        is_by_sample = np.array_equal(
            graph.constants.arrays.get(names["shape"], ()), _by_sample(rank)
        )
        if (
            least is not None
            and is_by_sample
            and names.get("mask") == (mask if rank == 3 else None)
        ):
            first, second = (_branch(graph, names[side]) for side in ("first", "second"))
            return Cascade(first, second, least)
    return None


def _output_rank(graph: Graph) -> int:
    return len(graph.header.graph.output[0].type.tensor_type.shape.dim)


def _by_sample(rank: int) -> list[int]:
    return [-1, *[1] * (rank - 1)]


def _branch(graph: Graph, scores: str) -> Graph:
    (output,), branch = graph.outputs, graph.copy()
    branch.replace_nodes({graph.producers[output]: [Node.new("Identity", [scores], output)]})
    eliminate_dead_nodes(branch)
    return branch
