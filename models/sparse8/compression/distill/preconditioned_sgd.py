"""Gradient descent for one layer, in the metric that it was pruned in.

Plain gradients point mostly along a few directions of G and A, in which only tiny steps are safe.
Shrinking those lets the layer take large steps in all the others.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.float_graph.executor import as_rows
from sparse8.compression.prune.linear_algebra import Spectrum
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import SMALLEST_NORMAL, Array

_STIFF_DIRECTIONS = 96
_MOMENTUM = 0.9
#: A gradient is cut to this many times the size of recent ones.
_OUTLYING = 2
#: No step is more than this share of the weights, however little the layer seems to matter.
_LARGEST_STEP = 0.02


@dataclass(frozen=True, eq=False)
class KroneckerFactor:
    """G or A, as the size of each channel or feature, and the stiffest directions among them."""

    sizes: Array
    directions: Array
    #: What share of a step along each direction is taken away.
    cuts: Array

    @classmethod
    def of(cls, sizes: Array, spectrum: Spectrum | None) -> "KroneckerFactor":
        flat = Spectrum(np.ones(1, np.float32), np.zeros((len(sizes), 1), np.float32))
        values, vectors, _ = spectrum or flat
        count = min(_STIFF_DIRECTIONS, max(1, len(values) // 2))
        cuts = 1 - values[-count] / values[-count:]
        return cls(sizes, vectors[:, -count:].copy(), cuts)

    def stiff_part_of_rows(self, x: Array) -> Array:
        return np.asarray((x @ self.directions * self.cuts) @ self.directions.T)

    def stiff_part_of_columns(self, x: Array) -> Array:
        return np.asarray((self.directions * self.cuts) @ (self.directions.T @ x))


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """What the fit learned of the objective around one layer."""

    mean: Array
    features: KroneckerFactor
    channels: KroneckerFactor
    #: The objective's rise for a squared step of 1, in the units of the two factors.
    total: float


class LayerOptimizer:
    """Its zeros stay zero. The bias is learned as one more column, for centred features."""

    def __init__(self, layer: FloatLayer, preconditioner: Preconditioner) -> None:
        assert layer.bias is not None
        self.layer = replace(layer, weight=layer.weight.copy(), bias=layer.bias.copy())
        self._preconditioner, self._offset = (
            preconditioner,
            layer.bias + layer.weight @ preconditioner.mean,
        )
        units = np.outer(preconditioner.channels.sizes, preconditioner.features.sizes)
        self._scale = (layer.weight != 0) / units
        self._largest = _LARGEST_STEP * _size(layer.weight * units)
        self._velocity, self._offset_velocity = np.zeros_like(units), np.zeros_like(self._offset)
        self._usual = np.inf
        self.weights = int(np.count_nonzero(layer.weight)) + layer.out_features

    def step(self, x: Array, gradient: Array, effect: float) -> None:
        """Takes a step that would, alone, change the objective by about `effect`."""
        preconditioner, rows = self._preconditioner, as_rows(gradient)
        if not 0 < (size := _size(rows)) < np.inf:
            return
        counted = min(size, _OUTLYING * self._usual)
        self._usual = counted if self._usual == np.inf else 0.9 * self._usual + 0.1 * counted
        rows = rows * (counted / size / self._usual)

        slope = rows.T @ (as_rows(x) - preconditioner.mean)
        slope *= self._scale
        self._velocity *= _MOMENTUM
        self._velocity += slope
        self._offset_velocity *= _MOMENTUM
        self._offset_velocity += rows.sum(axis=0) / preconditioner.channels.sizes

        step = self._velocity - preconditioner.features.stiff_part_of_rows(self._velocity)
        step -= preconditioner.channels.stiff_part_of_columns(step)
        offset_step = self._offset_velocity - preconditioner.channels.stiff_part_of_rows(
            self._offset_velocity
        )
        wanted = min((effect / (preconditioner.total + SMALLEST_NORMAL)) ** 0.5, self._largest)
        length = wanted / (float(np.hypot(_size(step), _size(offset_step))) + SMALLEST_NORMAL)
        step *= self._scale
        step *= length
        np.subtract(self.layer.weight, step, out=self.layer.weight)
        self._offset -= length * offset_step / preconditioner.channels.sizes
        np.subtract(self._offset, self.layer.weight @ preconditioner.mean, out=self.layer.bias)


def _size(x: Array) -> float:
    return float(np.linalg.norm(x))
