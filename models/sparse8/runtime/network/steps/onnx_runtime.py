"""Nodes that ONNX Runtime runs: for good, or for the calls that a kernel of ours can't take."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence

from sparse8.errors import Sparse8Error
from sparse8.graph import Graph, Node
from sparse8.graph.node import unfused
from sparse8.graph.subgraph_extraction import subgraph_session
from sparse8.kernels.threads import THREAD_POOL
from sparse8.onnx_runtime import Session
from sparse8.runtime.network.limits import CallBudget
from sparse8.runtime.network.steps.step import Step, Tensors
from sparse8.spec.values import Array

#: Each session has threads of its own, so only those with such operators get any.
_WORTH_THREADS = "MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN", "If", "Loop"
_OPERATORS_NAMED = 4


class OnnxRuntimeSubgraph(Step):
    kind = "onnxruntime"

    def __init__(self, graph: Graph, nodes: Sequence[Node], writes: Sequence[str]) -> None:
        self._graph, self.nodes, constants = graph, unfused(nodes), graph.constants
        made = {name for node in self.nodes for name in node.writes}
        reads = [
            name
            for node in self.nodes
            for name in node.reads
            # ONNX Runtime copies its constants, but reads an input where it lies.
            if (node.operator == "Gather" and constants.is_large(name)) or name not in constants
            if name not in made
        ]
        operators = Counter(node.operator for node in self.nodes)
        commonest = [f"{n} {name}" for name, n in operators.most_common(_OPERATORS_NAMED)]
        rest = ["..."] * (len(operators) > _OPERATORS_NAMED)
        super().__init__(", ".join(commonest + rest), reads, writes)
        self._uses_threads = any(part in name for name in operators for part in _WORTH_THREADS)
        self._session: Session | None = None

    @property
    def nbytes(self) -> int:
        """Of ONNX Runtime's copies of constants."""
        constants = self._graph.constants
        names = {name for node in self.nodes for name in node.reads}.difference(self.reads)
        return sum(constants[name].nbytes for name in filter(constants.is_large, names))

    def session(self, max_bytes: float) -> Session:
        """Loaded on first use, and again after the thread count changes."""
        session, threads = self._session, THREAD_POOL.count if self._uses_threads else 1
        if session is None or session.threads != threads:
            session = self._session = subgraph_session(
                self._graph, self.nodes, self.reads, self.writes, max_bytes, threads
            )
        return session

    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        if self._uses_threads:
            THREAD_POOL.stop_spinning()
        session = self.session(budget.max_bytes)
        inputs = {name: tensors[name] for name in self.reads}
        try:
            outputs = session.run(inputs, budget.must_stop if budget.may_stop else None)
        except Sparse8Error:
            budget.require(0)  # if the run was stopped, this says why
            raise
        tensors.update(zip(self.writes, outputs, strict=True))


class StepWithFallback(Step):
    """Runs one node our way, or on ONNX Runtime if a call's shapes or values don't suit that."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self._fallback = OnnxRuntimeSubgraph(graph, [node], node.writes)
        operands = filter(None, node.inputs)
        super().__init__(node.writes[0], [*operands, *self._fallback.reads], node.writes)

    @abstractmethod
    def compute(self, tensors: Tensors, budget: CallBudget) -> Sequence[Array] | None:
        """The node's outputs, or None to leave this call to ONNX Runtime."""

    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        outputs = self.compute(tensors, budget)
        if outputs is None:
            self._fallback.run(tensors, dynamic, budget)
        else:
            tensors.update(zip(self.writes, outputs, strict=True))
