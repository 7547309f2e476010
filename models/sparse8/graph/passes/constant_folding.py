"""Constant folding: a node that depends on no input runs once, and not at each call."""

import math
import re

from sparse8.errors import StateError, TensorError
from sparse8.graph import numpy_operators
from sparse8.graph.graph import Graph
from sparse8.graph.node import Node
from sparse8.graph.subgraph_extraction import subgraph_session
from sparse8.spec.network import ELEMENT_TYPES

#: Weights stay 8-bit, for ONNX Runtime to fuse with their readers. The rest are not functions.
_NEVER_FOLDED = re.compile("DequantizeLinear|Random|Multinomial|Bernoulli|Dropout")
_ARRAY_DTYPES = {dtype.name for dtype in ELEMENT_TYPES.values()}
#: The most operands, at any depth, that one constant is lazily computed from.
_MAX_OPERANDS = 48


def is_foldable(node: Node) -> bool:
    """Whether it is a standard operator that may run once for several uses."""
    is_special = "." in node.operator or _NEVER_FOLDED.match(node.operator)
    return not is_special and not node.has_subgraphs


def fold_constants(graph: Graph, max_bytes: float = math.inf) -> None:
    """Run those nodes now, on ONNX Runtime, and remove them. The graph must have its types."""
    known, folded, others = set(graph.constants.arrays), [], []
    for node in graph.nodes:
        if (
            known.issuperset(node.reads)
            and is_foldable(node)
            and all(graph.dtype(name) in _ARRAY_DTYPES for name in node.writes)
        ):
            known.update(node.writes)
            folded.append(node)
        else:
            others.append(node)
    read = {*graph.outputs, *(name for node in others for name in node.reads)}
    if wanted := [name for node in folded for name in node.writes if name in read]:
        try:
            arrays = subgraph_session(graph, folded, (), wanted, max_bytes).run({})
        except TensorError as error:
            raise StateError(f"the graph's constants cannot be computed: {error}") from None
        graph.constants.arrays.update(zip(wanted, arrays, strict=True))
    graph.set_nodes(others)


def fold_constants_lazily(graph: Graph) -> None:
    """For readers, whose graph may not run as a whole: mark what NumPy can compute on demand.

    The nodes stay, since they show how a weight was quantized.
    """
    counts = dict.fromkeys(graph.constants.stored(), 1)
    for node in graph.nodes:
        is_whole = len(node.outputs) == 1 and node.writes and node.operands(1)[0]
        if node.operator in numpy_operators.OPERATORS and is_whole:
            count = sum(counts.get(name, _MAX_OPERANDS) for name in node.reads)
            if count < _MAX_OPERANDS:
                counts[node.writes[0]] = count + 1
                graph.constants.deferred[node.writes[0]] = node
