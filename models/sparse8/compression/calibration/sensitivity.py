"""How much an error in each layer's output matters to the scores.

With g the gradient of a random probe of the scores at a row's product, and x the row's input, a
change D to the weights costs about the sum over rows of (g' D x)^2. That is taken to be

    total * trace(G D A D')

where G and A are the weighted mean outer products of g, at unit length, and of x (K-FAC,
https://arxiv.org/abs/1503.05671).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from sparse8.compression import parallel
from sparse8.compression.calibration.objective import Objective
from sparse8.compression.calibration.padding import without_padding
from sparse8.compression.float_graph.executor import FloatExecutor, LayerSite, Tensors, as_rows
from sparse8.compression.float_graph.graph import Layers
from sparse8.spec.values import SMALLEST_NORMAL, Array

#: A wider layer keeps only the diagonal of G, so that all of them together stay small.
_WIDEST_IN_FULL = 1024
#: What the samples don't use may matter later: a share of the mean size, and less correlation.
_CHANNEL_FLOOR, _MOST_TRUST = 0.02, 0.9
#: Roughly the share of a layer's error that is alike in all of a sample's rows.
_SHARED_ERROR = 0.2


@dataclass(eq=False)
class Sensitivity:
    #: G, or its diagonal.
    outputs: Array
    total: float = 0.0
    #: The same as `total`, with each sample's gradients summed before they are squared.
    together: float = 0.0
    #: For each batch, how much each row counts. Padding has no gradient, so it counts for nothing.
    row_weights: list[Array] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(int(np.count_nonzero(each)) for each in self.row_weights)

    def sample_rows(self) -> Array:
        """How many rows of each sample count."""
        return np.concatenate(
            [np.count_nonzero(np.atleast_2d(x), axis=1) for x in self.row_weights]
        )

    def with_outputs(self, matrix: Array) -> "Sensitivity":
        """For the same layer in other channels, where G is this matrix."""
        is_full = self.outputs.ndim == 2
        before = float(self.outputs.trace() if is_full else self.outputs.sum())
        growth = float(matrix.trace()) / (before + SMALLEST_NORMAL)
        outputs = (matrix if is_full else matrix.diagonal()).astype(np.float32)
        return Sensitivity(outputs, self.total * growth, self.together * growth, self.row_weights)

    @property
    def worth(self) -> float:
        """What an error costs. The part that a sample's rows share adds up."""
        return self.total + _SHARED_ERROR * max(0, self.together - self.total)

    def channels(self, kept: Array | None = None) -> tuple[Array, Array | None]:
        """G as the size of each channel, and their correlations. Both are drawn to the mean."""
        matrix = self.outputs
        if kept is not None:
            matrix = matrix[np.ix_(kept, kept)] if matrix.ndim == 2 else matrix[kept]
        every = self.outputs.diagonal() if matrix.ndim == 2 else self.outputs
        trace = float(every.sum()) + SMALLEST_NORMAL
        own = matrix.diagonal() if matrix.ndim == 2 else matrix
        sizes = np.sqrt(own / trace + _CHANNEL_FLOOR / len(every))
        if matrix.ndim == 1:
            return sizes, None
        trust = _MOST_TRUST * self.rows / (self.rows + len(every))
        correlations = matrix * (trust / trace) / np.outer(sizes, sizes)
        np.fill_diagonal(correlations, 1)
        return sizes, correlations


def measure(
    program: FloatExecutor,
    layers: Layers,
    objective: Objective,
    batches: Sequence[Tensors],
    on_batch: Callable[[], None],
) -> dict[str, Sensitivity]:
    def empty(name: str) -> Sensitivity:
        # The scores count apart from each other, so there the correlations would be only noise.
        width, is_score = layers[name].out_features, program.sites[name].output in objective.names
        rank = 1 if is_score or width > _WIDEST_IN_FULL else 2
        return Sensitivity(np.zeros((width,) * rank, np.float32))

    def add_batch(both: tuple[dict[str, Sensitivity], int]) -> None:
        found, at = both
        batch = batches[at]
        tape = program.record(layers, batch, objective.names)
        for name, site in program.sites.items():
            found[name].row_weights.append(np.zeros(tape[site.input].shape[:-1], np.float32))
        probes = objective.probes(tape, batch, np.random.default_rng(at))
        program.backward(layers, tape, probes, partial(_add, found, batch, 1 / len(batches)))

    # Two batches at a time, each into sums of its own, so that the order of the sums is fixed.
    even, odd = ({name: empty(name) for name in layers} for _ in range(2))
    for first in range(0, len(batches), 2):
        both = list(zip((even, odd), range(first, len(batches)), strict=False))
        for _ in parallel.each(add_batch, both):
            on_batch()
    for name, into in even.items():
        other = odd.pop(name)
        into.outputs += other.outputs
        into.total, into.together = into.total + other.total, into.together + other.together
        sides = into.row_weights, other.row_weights
        into.row_weights = [sides[at % 2][at // 2] for at in range(len(batches))]
    return even


def _add(
    found: dict[str, Sensitivity], batch: Tensors, share: float, site: LayerSite, gradient: Array
) -> None:
    into, gradient = found[site.name], without_padding(gradient, batch)
    if not SMALLEST_NORMAL < (unit := float(np.abs(gradient).max())) < np.inf:
        return
    gradient = gradient / unit  # so that its squares stay inside float32
    squares = np.asarray(np.vecdot(gradient, gradient))
    into.total += share * unit**2 * float(squares.sum())
    summed = gradient.sum(axis=1) if gradient.ndim == 3 else gradient
    into.together += share * unit**2 * float(np.vdot(summed, summed))
    # A few rows have most of the gradient. By its square they would be all that the fit sees.
    weights = np.sqrt(squares)
    into.row_weights[-1] = weights * unit
    rows = as_rows(gradient * (unit**0.5 / np.sqrt(weights + SMALLEST_NORMAL))[..., None])
    into.outputs += rows.T @ rows if into.outputs.ndim == 2 else np.einsum("rc,rc->c", rows, rows)
