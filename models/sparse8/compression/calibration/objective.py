"""What compression tries to keep: the scores, which are the outputs or the logits behind them."""

from collections.abc import Sequence

import numpy as np

from sparse8.compression.calibration.padding import without_padding
from sparse8.compression.float_graph.executor import BLIND, FloatExecutor, Tensors
from sparse8.compression.float_graph.graph import Layers
from sparse8.errors import FormatError, TensorError, shown
from sparse8.graph import Linear
from sparse8.spec.values import Array

#: Past these, a confident model's errors would not show.
_SQUASHING = "Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast"
_BATCHES_FOR_SIZE = 4


class Objective:
    """The sum over scores of the squared error, each as a share of its usual size in a batch."""

    def __init__(self, program: FloatExecutor, layers: Layers, batches: Sequence[Tensors]) -> None:
        self.names = _scores(program)
        if not self.names:
            raise FormatError("no output of the graph depends on the values of a linear layer")
        batches = batches[:_BATCHES_FOR_SIZE]
        sizes = dict.fromkeys(self.names, 0.0)
        for batch in batches:
            scores = program.run(layers, batch, self.names)
            for name in self.names:
                sizes[name] += _energy(without_padding(scores[name], batch)) / len(batches)
        for name, size in sizes.items():
            if not np.isfinite(size):
                raise TensorError(f"the float model's {shown(name)} is not finite on the samples")
        self._weights = {name: 1 / (size or 1) for name, size in sizes.items()}

    def probes(self, tape: Tensors, batch: Tensors, random: np.random.Generator) -> Tensors:
        """Random gradients whose outer product is, on average, the objective's curvature."""
        signs = np.array([-1, 1], np.float32)
        return {
            name: without_padding(random.choice(signs, tape[name].shape), batch) * weight**0.5
            for name, weight in self._weights.items()
        }

    def compare(self, ours: Tensors, exact: Tensors, batch: Tensors) -> tuple[float, Tensors]:
        """The objective, and half its gradient."""
        loss, gradients = 0.0, {}
        for name, weight in self._weights.items():
            gap = without_padding(np.asarray(ours[name] - exact[name], np.float32), batch)
            loss += weight * _energy(gap)
            gradients[name] = gap * weight
        return loss, gradients


def _energy(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


def _scores(program: FloatExecutor) -> list[str]:
    """Where an operator has no derivative, its inputs are kept as if they were outputs."""
    graph = program.graph
    found = list(graph.outputs)
    for node in graph.nodes:
        is_open = isinstance(node, Linear) or node.operator in BLIND
        if not is_open and not program.passes_gradients(node):
            found += node.reads
    scores = (_unsquashed(program, name) for name in found if program.is_varying_float(name))
    return list(dict.fromkeys(scores))


def _unsquashed(program: FloatExecutor, name: str) -> str:
    node = program.graph.producer(name, *_SQUASHING)
    is_squashed = node and program.is_varying_float(node.inputs[0])
    return _unsquashed(program, node.inputs[0]) if node and is_squashed else name
