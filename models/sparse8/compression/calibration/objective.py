"""What compression tries to keep: the scores, which are the outputs or the logits behind them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparse8.compression.calibration.padding import without_padding
from sparse8.compression.float_graph.executor import BLIND, FloatExecutor, Tensors, as_rows
from sparse8.compression.float_graph.graph import Layers
from sparse8.errors import FormatError, TensorError, shown
from sparse8.graph import Linear
from sparse8.graph.cascade import margins
from sparse8.spec.values import Array

#: Past these, a confident model's errors would not show.
_SQUASHING = "Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast"
_BATCHES_FOR_SIZE = 4
#: In units of the temperature. Much more, and a few samples would be all that the fit sees.
_USUAL_MARGIN = 5


class Objective:
    """The sum over scores of the squared error, each as a share of its usual size in a batch.

    With `keeps_labels`, its probes favour close calls, whose labels are those that errors change.
    """

    def __init__(
        self,
        program: FloatExecutor,
        layers: Layers,
        batches: Sequence[Tensors],
        keeps_labels: bool = False,
    ) -> None:
        self.names = _scores(program)
        if not self.names:
            raise FormatError("no output of the graph depends on the values of a linear layer")
        batches = batches[:_BATCHES_FOR_SIZE]
        sizes, rows = dict.fromkeys(self.names, 0.0), []
        for batch in batches:
            scores = program.run(layers, batch, self.names)
            if keeps_labels and len(self.names) == 1:
                rows.append(as_rows(without_padding(scores[self.names[0]], batch)))
            for name in self.names:
                sizes[name] += _energy(without_padding(scores[name], batch)) / len(batches)
        for name, size in sizes.items():
            if not np.isfinite(size):
                raise TensorError(f"the float model's {shown(name)} is not finite on the samples")
        self._weights = {name: 1 / (size or 1) for name, size in sizes.items()}
        self._close_calls = _CloseCalls.of(np.concatenate(rows)) if rows else None

    def probes(self, tape: Tensors, batch: Tensors, random: np.random.Generator) -> Tensors:
        """Random gradients whose outer product is, on average, the objective's curvature."""
        signs = np.array([-1, 1], np.float32)
        probes = {}
        for name, weight in self._weights.items():
            probe = random.choice(signs, tape[name].shape)
            if self._close_calls:
                probe = self._close_calls.weighted(probe, tape[name])
            probes[name] = without_padding(probe, batch) * weight**0.5
        return probes

    def compare(self, ours: Tensors, exact: Tensors, batch: Tensors) -> tuple[float, Tensors]:
        """The objective, and half its gradient."""
        loss, gradients = 0.0, {}
        for name, weight in self._weights.items():
            gap = without_padding(np.asarray(ours[name] - exact[name], np.float32), batch)
            loss += weight * _energy(gap)
            gradients[name] = gap * weight
        return loss, gradients


class _CloseCalls(NamedTuple):
    """The curvature of a softened softmax (its Fisher information), at the usual size."""

    temperature: float
    gain: float = 1

    @classmethod
    def of(cls, rows: Array) -> "_CloseCalls | None":
        rows = rows[rows.any(axis=1)]
        if not len(rows) or rows.shape[1] < 2:
            return None
        if not (usual := float(np.median(margins(rows, np.ones(1))))):
            return None
        found = cls(usual / _USUAL_MARGIN)
        trace = 1 - np.square(found._shares(rows)).sum(axis=1).mean()
        return found._replace(gain=float(np.sqrt(rows.shape[1] / trace)))

    def weighted(self, signs: Array, scores: Array) -> Array:
        shares = self._shares(scores)
        probe = np.sqrt(shares) * signs
        return np.asarray((probe - shares * probe.sum(axis=-1, keepdims=True)) * self.gain)

    def _shares(self, scores: Array) -> Array:
        powers = (scores - scores.max(axis=-1, keepdims=True)) / self.temperature
        weights = np.exp(np.maximum(powers, -2 * _USUAL_MARGIN), dtype=np.float32)
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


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
