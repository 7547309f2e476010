"""Nodes that ONNX Runtime runs as one session."""

from collections import Counter
from collections.abc import Sequence

from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime.network.dataflow import Dataflow
from sparse8.runtime.network.limits import Allowance
from sparse8.runtime.network.nodes import Node
from sparse8.runtime.network.sessions import Session
from sparse8.runtime.network.steps.step import Step, Tensors

#: Each session has threads of its own, so only those with such operators get any.
_WORTH_THREADS = "MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN", "If", "Loop"
_OPERATORS_NAMED = 4


class Stretch(Step):
    kind = "onnxruntime"

    def __init__(self, flow: Dataflow, nodes: Sequence[Node], writes: Sequence[str]) -> None:
        made = {name for node in nodes for name in node.writes}
        reads = [
            name
            for node in nodes
            for name in node.reads
            # ONNX Runtime copies its constants, but reads an input where it lies.
            if (node.operator == "Gather" and flow.is_large(name)) or not flow.is_constant(name)
            if name not in made
        ]
        operators = Counter(node.operator for node in nodes)
        commonest = [f"{n} {name}" for name, n in operators.most_common(_OPERATORS_NAMED)]
        rest = ["..."] * (len(operators) > _OPERATORS_NAMED)
        super().__init__(", ".join(commonest + rest), reads, writes)
        self._flow, self._nodes = flow, nodes
        self._uses_threads = any(part in name for name in operators for part in _WORTH_THREADS)
        self._session: Session | None = None

    @property
    def nbytes(self) -> int:
        """Of ONNX Runtime's copies of constants."""
        names = {name for node in self._nodes for name in node.reads}.difference(self.reads)
        return sum(self._flow.constants[name].nbytes for name in filter(self._flow.is_large, names))

    def session(self) -> Session:
        """Loaded on first use, and again after the thread count changes."""
        session, threads = self._session, THREAD_POOL.count if self._uses_threads else 1
        if session is None or session.threads != threads:
            session = self._flow.session(self._nodes, self.reads, self.writes, threads)
            self._session = session
        return session

    def run(self, tensors: Tensors, dynamic: str, allowance: Allowance) -> None:
        if self._uses_threads:
            THREAD_POOL.stop_spinning()
        outputs = self.session().run({name: tensors[name] for name in self.reads}, allowance)
        tensors.update(zip(self.writes, outputs, strict=True))
