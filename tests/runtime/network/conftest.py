import pytest

from sparse8.runtime.network.steps.onnx_runtime import OnnxRuntimeSubgraph


@pytest.fixture
def ran(monkeypatch):
    """The operators that ONNX Runtime was given to run."""
    operators, run = set(), OnnxRuntimeSubgraph.run

    def noting(self, *arguments):
        operators.update(node.operator for node in self.nodes)
        run(self, *arguments)

    monkeypatch.setattr(OnnxRuntimeSubgraph, "run", noting)
    return operators
