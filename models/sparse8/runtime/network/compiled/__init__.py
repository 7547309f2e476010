"""Compiles a graph into one program of our kernels, which runs on packed rows with no Python.

The graph is traced for a single sample with no padding, whose length is a symbol. Reshapes and
masks leave nothing behind. A graph with anything that no rule covers is not compiled.

tensors      what a tensor is during the trace
trace        the instructions and formulas so far, and how rules add to them
rules/       one rule for each operator
memory_plan  cuts the instructions into phases, and gives each buffer its memory
program      runs them on a piece of a batch
"""

from collections.abc import Mapping

import numpy as np

from sparse8.graph import Graph
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.network.compiled.program import Piece, Program
from sparse8.runtime.network.compiled.rules import apply_rule
from sparse8.runtime.network.compiled.tensors import UnsupportedError
from sparse8.runtime.network.compiled.trace import Trace
from sparse8.spec.network import NetworkState

__all__ = ["Piece", "Program", "compile_graph"]


def compile_graph(
    graph: Graph, state: NetworkState, layers: Mapping[str, SparseLinear], mask: str | None
) -> Program | None:
    """With a `mask`, every input is `[batch, tokens]`. Without, each sample is one row."""
    try:
        trace = Trace(graph, state, layers, mask)
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                apply_rule(trace, node)
        return Program(trace, {spec.name: trace.output(spec) for spec in state.outputs})
    # NumPy refuses the shapes and axes that ONNX Runtime would refuse in a call.
    except (UnsupportedError, ValueError, LookupError, TypeError, ArithmeticError):
        return None
