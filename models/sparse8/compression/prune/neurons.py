"""Removes whole input features of a layer, and lets the others stand in for them.

This is Optimal Brain Surgeon on whole columns, as in ZipLM (https://arxiv.org/abs/2302.04089).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sparse8.compression.prune.error_curves import Menu, Scaled, Variant
from sparse8.spec.values import Array

_NEURON_STEPS, _NEURON_MULTIPLE = 16, 16
#: Neurons that stand in for each other all look cheap, so few may go in one round.
_ROUNDS_A_STEP = 4


class Surgeon:
    """The inverse of A among the features that remain is `inverse - taken.T @ taken`.

    Only the rows that are needed are ever worked out, as rewriting all of it is slow.
    """

    def __init__(self, layer: Scaled, inverse: Array) -> None:
        self._layer, self._inverse, self._diagonal = layer, inverse, inverse.diagonal().copy()
        self._weight, self._felt = layer.weight.T.copy(), layer.felt.T.copy()
        self._taken, self._count = np.empty_like(inverse), 0
        #: No eigenvalue of the inverse is below this, but for rounding.
        self._least = float(self._diagonal.min()) / len(inverse)
        #: Of all that has been removed.
        self.error = 0.0

    def errors_alone(self, features: Array) -> Array:
        return np.asarray(np.vecdot(self._weight, self._felt)[features] / self._diagonal[features])

    def error_together(self, features: Array) -> float:
        taken = self._taken[: self._count, features]
        among = self._inverse[np.ix_(features, features)] - taken.T @ taken
        return float(np.vdot(np.linalg.inv(among) @ self._weight[features], self._felt[features]))

    def remove(self, features: Array) -> None:
        taken = self._taken[: self._count]
        rows = self._inverse[features] - taken[:, features].T @ taken
        values, vectors = np.linalg.eigh(rows[:, features])
        whitening = vectors.T / np.sqrt(np.maximum(values, self._least))[:, None]
        rows = whitening @ rows
        weight, felt = whitening @ self._weight[features], whitening @ self._felt[features]
        self.error += float(np.vdot(weight, felt))
        self._weight -= rows.T @ weight
        self._felt -= rows.T @ felt
        self._diagonal = np.maximum(self._diagonal - np.square(rows).sum(axis=0), self._least)
        self._taken[self._count : self._count + len(rows)] = rows
        self._count += len(rows)

    def rest(self, features: Array) -> Scaled:
        """The layer with only these features, which have made up for the others."""
        own = 1 / self._diagonal[features]
        return replace(self._layer, weight=self._weight[features].T, own_features=own)


def with_fewer_neurons(
    first: Scaled, second: Scaled, inverse: Array, menu: Menu
) -> Iterator[Variant]:
    """Of two layers in a row. The neurons are sorted by worth, so that like ones share a block."""
    surgeon, neurons = Surgeon(second, inverse), np.arange(len(inverse))
    step = -(-len(neurons) // (_NEURON_STEPS * _NEURON_MULTIPLE)) * _NEURON_MULTIPLE
    at_once = step // _ROUNDS_A_STEP
    while True:
        neurons = neurons[np.argsort(-surgeon.errors_alone(neurons))]
        if len(neurons) % step == 0 or len(neurons) == len(inverse):
            both = first.curves(menu, neurons), surgeon.rest(neurons).curves(menu, features=neurons)
            yield Variant(list(both), surgeon.error)
        if len(neurons) <= step:
            return
        neurons, going = np.split(neurons, [(len(neurons) - 1) // at_once * at_once])
        surgeon.remove(going)
