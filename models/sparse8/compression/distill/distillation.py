"""Knowledge distillation (https://arxiv.org/abs/1503.02531): the weights that remain are trained
to imitate the float model.

Beside the scores, each residual sum is drawn to the float model's, in the directions that matter
to the scores. That gives every token something to learn, where a classifier has two numbers.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from sparse8.compression.calibration.objective import Objective
from sparse8.compression.calibration.padding import without_padding
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.distill.preconditioned_sgd import LayerOptimizer
from sparse8.compression.float_graph.executor import FloatExecutor, LayerSite, Tensors, as_rows
from sparse8.compression.float_graph.graph import Layers
from sparse8.compression.prune.layerwise_fit import Fitted
from sparse8.spec.values import Array

#: A step moves the scores by a share of their error: this times the root of a batch's rows for
#: each weight, as that is how much of the error one batch can see.
_LEARNING_RATE, _MOST_OF_THE_ERROR = 0.5, 0.2
#: Of all residual sums together, beside the scores.
_SUMS_WEIGHT = 1.0
_WARM_UP_STEPS = 10
#: When the held-out loss is checked, as shares of the budget, and at its end.
_CHECKS = 0.04, 0.12, 0.3, 0.5, 0.75
#: A held-out loss of this many times the best means that the steps are too large.
_DIVERGED = 1.08


@dataclass
class Distilled:
    layers: Layers
    #: The objective on held-out samples: at the start, and the best that was seen.
    before: float
    best: float
    steps: int = 0
    interrupted: bool = False


class Distillation:
    def __init__(
        self,
        program: FloatExecutor,
        teacher: Layers,
        objective: Objective,
        sensitivities: Mapping[str, Sensitivity],
    ) -> None:
        self._program, self._teacher, self._objective = program, teacher, objective
        self._batch_rows = max(x.rows / len(x.row_weights) for x in sensitivities.values())
        self._sums: dict[str, Array] = {}
        for name, site in program.sites.items():
            if site.residual_sum and sensitivities[name].rows:
                self._sums[site.residual_sum] = _curvature(sensitivities[name])

    def run(
        self,
        fitted: Fitted,
        batches: Sequence[Tensors],
        held_out: Sequence[Tensors],
        elapsed: Callable[[], float],
        progress: Callable[[float, Distilled], None],
    ) -> Distilled:
        """Trains until `elapsed`, the share of the budget spent, is 1, or until Ctrl-C."""
        names = self._objective.names
        targets = [self._program.run(self._teacher, batch, names) for batch in held_out]

        def loss(layers: Layers) -> float:
            runs = (fitted.program.run(fitted.layers | layers, batch, names) for batch in held_out)
            return fmean(each[0] for each in map(self._objective.compare, runs, targets, held_out))

        before = loss(fitted.layers)
        result = Distilled(fitted.layers, before, before)
        optimizers = _optimizers(fitted, result.layers)

        def check() -> bool:
            """Keeps the state if it is the best. Returns whether training is on course."""
            found = loss(_layers(optimizers))
            if found < result.best:
                copies = _layers(_optimizers(fitted, _layers(optimizers)))
                result.layers, result.best = fitted.layers | copies, found
            return found <= _DIVERGED * result.best

        seen = self._batch_rows / sum(each.weights for each in optimizers.values())
        rate, checks = min(_LEARNING_RATE * seen**0.5, _MOST_OF_THE_ERROR) * before**0.5, 0
        try:
            for batch in _endless(batches):
                if (spent := elapsed()) >= 1:
                    break
                if (due := bisect_right(_CHECKS, spent)) > checks:
                    checks = due
                    if not check():
                        optimizers, rate = _optimizers(fitted, result.layers), rate / 2.5
                progress(spent, result)
                result.steps += 1
                warmth = min(1, result.steps / _WARM_UP_STEPS)
                self._step(fitted.program, optimizers, batch, rate * warmth * (1 - spent))
        except KeyboardInterrupt:
            result.interrupted = True
        with suppress(KeyboardInterrupt):
            check()
        return result

    def _step(
        self,
        student: FloatExecutor,
        optimizers: Mapping[str, LayerOptimizer],
        batch: Tensors,
        rate: float,
    ) -> None:
        layers, compared = (
            self._teacher | _layers(optimizers),
            [*self._objective.names, *self._sums],
        )
        exact = self._program.run(self._teacher, batch, compared)
        tape = student.record(
            layers, batch, [*compared, *(x.input for x in student.sites.values())]
        )
        _, seeds = self._objective.compare(tape, exact, batch)
        for name, curvature in self._sums.items():
            gap = without_padding(tape[name] - exact[name], batch)
            if gap.shape[-1] == len(curvature):
                pull = as_rows(gap) @ curvature if curvature.ndim == 2 else gap * curvature
                pull = pull.reshape(gap.shape) * (_SUMS_WEIGHT / len(self._sums))
                seeds[name] = seeds.get(name, 0) + pull
        effect_a_weight = rate**2 / sum(each.weights for each in optimizers.values())
        student.backward(layers, tape, seeds, partial(_update, optimizers, tape, effect_a_weight))


def _update(
    optimizers: Mapping[str, LayerOptimizer],
    tape: Tensors,
    effect_a_weight: float,
    site: LayerSite,
    gradient: Array,
) -> None:
    if optimizer := optimizers.get(site.name):
        optimizer.step(tape[site.input], gradient, effect_a_weight * optimizer.weights)


def _curvature(sensitivity: Sensitivity) -> Array:
    """Of the objective, for an error in one row of a layer's output."""
    sizes, correlations = sensitivity.channels()
    a_row = sensitivity.total * len(sensitivity.row_weights) / sensitivity.rows
    shape = sizes**2 if correlations is None else correlations * np.outer(sizes, sizes)
    return np.asarray(a_row * shape)


def _optimizers(fitted: Fitted, layers: Layers) -> dict[str, LayerOptimizer]:
    """For the layers that were fitted. One that runs several times stays as it is."""
    return {name: LayerOptimizer(layers[name], it) for name, it in fitted.preconditioners.items()}


def _layers(optimizers: Mapping[str, LayerOptimizer]) -> Layers:
    return {name: optimizer.layer for name, optimizer in optimizers.items()}


def _endless(batches: Sequence[Tensors]) -> Iterator[Tensors]:
    """The first batches have been fitted on already, so the first pass starts from the end."""
    random = np.random.default_rng(0)
    yield from reversed(batches)
    while True:
        yield from (batches[at] for at in random.permutation(len(batches)).tolist())
