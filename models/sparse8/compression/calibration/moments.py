"""What a layer's inputs look like: their weighted mean and covariance."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparse8.compression import parallel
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
    """Of a layer's input in the first batches. `hessian` is A, damped, for features over `spread`.

    With `targets`, the outputs that are wanted, it also has their mean and their covariance with
    those scaled features.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Array],
        sensitivity: Sensitivity,
        targets: Sequence[Array] = (),
    ) -> None:
        self._inputs, self._targets = inputs, targets
        row_weights = sensitivity.row_weights[: len(inputs)]
        total = sum(float(each.sum()) for each in row_weights) + SMALLEST_NORMAL
        self._weights = [each / total for each in row_weights]
        self.mean, self.target_mean = self._mean_of(inputs), self._mean_of(targets)
        features = len(self.mean)
        # In this unit, squares stay inside float32.
        self._unit = max(max(float(x.max()), -float(x.min())) for x in inputs) or 1
        (hessian, covariance), *rest = parallel.each(self._products, parallel.halves(len(inputs)))
        for more_hessian, more_covariance in rest:
            hessian += more_hessian
            covariance += more_covariance
        variance = hessian.diagonal().copy()
        if not np.isfinite(variance).all():
            raise TensorError(f"the input of the layer {shown(name)} is not finite on the samples")
        usual = np.median(variance[variance > 0]) if variance.any() else 1
        spread = np.sqrt(variance + _VARIANCE_FLOOR * usual + SMALLEST_NORMAL)
        hessian /= spread
        hessian /= spread[:, None]
        self.spread: Array = np.maximum(spread * self._unit, SMALLEST_NORMAL)
        concentration = sum(float(np.vdot(each, each)) for each in self._weights)
        for_few_rows = _DAMPING_FOR_TOKENS if inputs[0].ndim > 2 else _DAMPING_FOR_ROWS
        self.damping = _DAMPING + for_few_rows * features * concentration
        hessian[np.diag_indices(features)] += self.damping
        self.hessian: Array = hessian
        self.target_covariance: Array = covariance / spread
        del self._inputs, self._targets

    def _mean_of(self, tensors: Sequence[Array]) -> Array:
        both = zip(self._weights, tensors, strict=False)
        return np.asarray(sum(weights.ravel() @ as_rows(x) for weights, x in both), np.float32)

    def _products(self, batches: range) -> tuple[Array, Array]:
        features = len(self.mean)
        hessian = np.zeros((features, features), np.float32)
        covariance = np.zeros((self.target_mean.size, features), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for chunk in self._chunks(batches):
                x = self._centred(self._inputs, chunk, self.mean, self._unit)
                hessian += x.T @ x
                if self._targets:
                    covariance += self._centred(self._targets, chunk, self.target_mean).T @ x
        return hessian, covariance

    def _chunks(self, batches: range) -> Iterator[range]:
        step = -(-_CHUNK_ROWS // self._weights[batches[0]].size)
        return (batches[first : first + step] for first in range(0, len(batches), step))

    def _centred(
        self, tensors: Sequence[Array], chunk: range, mean: Array, unit: float = 1
    ) -> Array:
        """Rows, times the roots of their weights."""
        rows = np.concatenate([as_rows(tensors[at]) for at in chunk])
        rows -= mean
        rows *= np.sqrt(np.concatenate([self._weights[at].ravel() for at in chunk]))[:, None] / unit
        return rows
