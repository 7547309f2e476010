import pytest

from sparse8.runtime.network.steps.stretch import Stretch


@pytest.fixture
def ran(monkeypatch):
    """The operators that ONNX Runtime was given to run."""
    operators, run = set(), Stretch.run

    def noting(self, *arguments):
        operators.update(node.operator for node in self._nodes)
        run(self, *arguments)

    monkeypatch.setattr(Stretch, "run", noting)
    return operators
