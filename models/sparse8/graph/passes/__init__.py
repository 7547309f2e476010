"""Passes that keep what a graph computes. Each changes the graph in place."""

import math

from sparse8.graph.graph import Graph
from sparse8.graph.passes.constant_folding import fold_constants, fold_constants_lazily
from sparse8.graph.passes.elimination import eliminate_common_subexpressions, eliminate_dead_nodes
from sparse8.graph.passes.type_inference import infer_types, propagate_dtypes

__all__ = [
    "eliminate_common_subexpressions",
    "eliminate_dead_nodes",
    "fold_constants",
    "fold_constants_lazily",
    "infer_types",
    "propagate_dtypes",
    "simplify",
]


def simplify(graph: Graph, max_bytes: float = math.inf) -> None:
    """Check and type a detached graph, and remove the work that no call needs to do."""
    infer_types(graph)
    fold_constants(graph, max_bytes)
    eliminate_common_subexpressions(graph)
    eliminate_dead_nodes(graph)
