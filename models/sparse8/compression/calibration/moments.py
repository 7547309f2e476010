"""What a layer's inputs look like: their weighted mean and covariance."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph.executor import as_rows
from sparse8.errors import TensorError, shown
from sparse8.spec.values import SMALLEST_NORMAL, Array

#: Products of this many rows run at full speed.
_CHUNK_ROWS = 2048
#: A feature that is quiet in the samples may speak later, so it keeps this much usual variance.
_VARIANCE_FLOOR = 0.05
_DAMPING = 0.01
#: More damping, times the features for each row that counts: few rows are trusted less. A
#: sequence's tokens are alike, so each says less than an independent row does.
_DAMPING_FOR_ROWS, _DAMPING_FOR_TOKENS = 0.2, 0.8


class Moments:
    """Of a layer's input in each batch. `hessian` is A, damped, for features over `spread`."""

    def __init__(self, name: str, inputs: Sequence[Array], sensitivity: Sensitivity) -> None:
        self._inputs = inputs
        total = sum(float(each.sum()) for each in sensitivity.row_weights) + SMALLEST_NORMAL
        self._weights = [each / total for each in sensitivity.row_weights]
        self.mean = self.mean_of(inputs)
        features = len(self.mean)
        hessian = np.zeros((features, features), np.float32)
        # In this unit, squares stay inside float32.
        self._unit = max(float(np.abs(x).max()) for x in inputs) or 1
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in self._chunks(inputs, self.mean, self._unit):
                hessian += rows.T @ rows
        variance = hessian.diagonal().copy()
        if not np.isfinite(variance).all():
            raise TensorError(f"the input of the layer {shown(name)} is not finite on the samples")
        usual = np.median(variance[variance > 0]) if variance.any() else 1
        spread = np.sqrt(variance + _VARIANCE_FLOOR * usual + SMALLEST_NORMAL)
        hessian /= spread
        hessian /= spread[:, None]
        self.spread: Array = np.maximum(spread * self._unit, SMALLEST_NORMAL)
        concentration = sum(float(np.vdot(each, each)) for each in self._weights)
        damping = _DAMPING_FOR_TOKENS if inputs[0].ndim > 2 else _DAMPING_FOR_ROWS
        hessian[np.diag_indices(features)] += _DAMPING + damping * features * concentration
        self.hessian = hessian

    def mean_of(self, tensors: Sequence[Array]) -> Array:
        both = zip(self._weights, tensors, strict=True)
        return np.asarray(sum(weights.ravel() @ as_rows(x) for weights, x in both), np.float32)

    def covariance_with(self, tensors: Sequence[Array]) -> Array:
        """Of another tensor's channels with the scaled features."""
        theirs = self._chunks(tensors, self.mean_of(tensors))
        both = zip(theirs, self._chunks(self._inputs, self.mean, self._unit), strict=True)
        return np.asarray(sum(y.T @ x for y, x in both) / (self.spread / self._unit))

    @cached_property
    def eigen(self) -> tuple[Array, Array]:
        return np.linalg.eigh(self.hessian)

    def _chunks(self, tensors: Sequence[Array], mean: Array, unit: float = 1) -> Iterator[Array]:
        """Centred rows, times the roots of their weights."""
        held: list[Array] = []
        for weights, x in zip(self._weights, tensors, strict=True):
            held.append(as_rows((x - mean) * (np.sqrt(weights) / unit)[..., None]))
            if sum(map(len, held)) >= _CHUNK_ROWS:
                yield np.concatenate(held)
                held = []
        if held:
            yield np.concatenate(held)
