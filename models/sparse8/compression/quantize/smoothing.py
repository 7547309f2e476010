"""Quantizes layers with their inputs in view. Where features differ too much in size for 8 bits,
part of the difference moves into the weights, as in SmoothQuant (https://arxiv.org/abs/2211.10438).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.calibration.calibration import QUANTIZING_ROWS, Calibration
from sparse8.compression.calibration.padding import Batch
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph import as_rows
from sparse8.compression.prune.layerwise_fit import Fitted
from sparse8.compression.quantize.weights import quantize_layer
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.state import LayerState
from sparse8.spec.values import SMALLEST_NORMAL, Array

#: A shift and a gain: the layer takes `(x - shift) * gain`.
Smoothing = tuple[Array, Array]

#: Smoothing costs a step at run time, so rounding must cost this much, and fall by this factor.
_HARMFUL_ERROR, _WORTHWHILE_GAIN = 0.03, 2
#: The same after a layer norm, where outliers are usual and the step is nearly free.
_HARMFUL_AFTER_NORM, _WORTHWHILE_AFTER_NORM = 0.002, 1.15
#: Of a feature's mean. The gain of a nearly constant one would blow up its rounding noise.
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True, eq=False)
class Quantized:
    state: LayerState
    smoothing: Smoothing | None = None
    #: What its rounding is expected to add to the scores' relative error.
    error: float = 0.0


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A layer, with the input rows that affect the scores and the weight of each channel there."""

    layer: FloatLayer
    x: Array
    sizes: Array
    smoothing: Smoothing | None = None

    def smoothed(self, smoothing: Smoothing) -> "_Candidate":
        shift, gain = smoothing
        layer = replace(self.layer.preceded_by(1 / gain, shift), input_qparams=None)
        return _Candidate(layer, (self.x - shift) * gain, self.sizes, smoothing)

    def error(self) -> float:
        x, weight = self.x, self.layer.weight
        ranges = x.max(axis=1, initial=0) - x.min(axis=1, initial=0)
        row_steps = ranges.astype(np.float64) / 255
        weight_steps = np.abs(weight).max(axis=1).astype(np.float64) / 127
        from_rows = np.mean(row_steps**2) * np.einsum("ck,ck->c", weight, weight, dtype=np.float64)
        from_weights = weight_steps**2 * ((weight != 0) @ x.var(axis=0, dtype=np.float64))
        return float(np.sqrt(self.sizes**2 @ (from_rows + from_weights) / 12))


def quantize_on_samples(
    calibration: Calibration,
    fitted: Fitted,
    blocks: Mapping[str, tuple[int, int]],
    may_smooth: bool,
    on_layer: Callable[[], None],
) -> dict[str, Quantized]:
    program, layers = fitted.program, fitted.layers
    batches = calibration.first(calibration.batches, QUANTIZING_ROWS)
    runs, found = [dict(batch) for batch in batches], {}
    for site in program.walk(runs):
        if site.name not in found:
            # Layers that read one tensor are smoothed alike, so that it is quantized once.
            inputs, candidates = [run[site.input] for run in runs], {}
            for name in (name for name, it in program.sites.items() if it.input == site.input):
                candidate = _candidate(fitted, name, inputs, calibration.sensitivities[name])
                if len(candidate.x) and len(program.uses[name]) == 1:
                    candidates[name] = candidate
                else:
                    found[name] = Quantized(quantize_layer(layers[name], blocks.get(name)))
                on_layer()
            if may_smooth and site.input in program.normalized:
                candidates = _without_outliers(candidates, _real_rows(inputs, batches))
            for name, candidate in candidates.items():
                best = _balanced(candidate) if may_smooth and not candidate.smoothing else candidate
                state = quantize_layer(best.layer, blocks.get(name), best.x.mean(axis=0))
                found[name] = Quantized(state, best.smoothing, best.error())
        site.apply_to_all(layers[site.name], runs)
    return {name: found[name] for name in layers}


def _candidate(
    fitted: Fitted, name: str, inputs: Sequence[Array], sensitivity: Sensitivity
) -> _Candidate:
    counted = zip(inputs, sensitivity.row_weights, strict=False)
    x = np.concatenate([as_rows(each)[weights.ravel() > 0] for each, weights in counted])
    sizes, total = sensitivity.channels()[0], sensitivity.total
    if learned := fitted.preconditioners.get(name):  # the fit may have changed its channels
        sizes, total = learned.channels.sizes, learned.total
    return _Candidate(fitted.layers[name], x, sizes.astype(np.float64) * total**0.5)


def _real_rows(inputs: Sequence[Array], batches: Sequence[Batch]) -> Array:
    return np.concatenate(
        [
            as_rows(x) if batch.real is None or batch.real.shape != x.shape[:-1] else x[batch.real]
            for x, batch in zip(inputs, batches, strict=True)
        ]
    )


def _without_outliers(candidates: dict[str, _Candidate], x: Array) -> dict[str, _Candidate]:
    """Centres each feature, and moves half of a large one's size, in logarithms, to the weights."""
    shift = x.mean(axis=0)
    peaks = np.abs(x - shift).max(axis=0) + SMALLEST_NORMAL
    smoothing = shift, np.sqrt(np.minimum(np.median(peaks) / peaks, 1))
    smoothed = {name: each.smoothed(smoothing) for name, each in candidates.items()}
    before, after = (
        math.hypot(*(each.error() for each in side.values())) for side in (candidates, smoothed)
    )
    pays = before >= max(_HARMFUL_AFTER_NORM, _WORTHWHILE_AFTER_NORM * after)
    return smoothed if pays else candidates


def _balanced(plain: _Candidate) -> _Candidate:
    """Halfway between features of one size and weights of one size, if the layer needs that."""
    if (error := plain.error()) < _HARMFUL_ERROR:
        return plain
    shift = plain.x.mean(axis=0)
    spread = np.maximum(plain.x.std(axis=0, dtype=np.float64), _LEAST_SPREAD * np.abs(shift))
    effect = np.linalg.norm(plain.layer.weight * plain.sizes[:, None], axis=0) * spread
    share = effect / (effect.max() + SMALLEST_NORMAL)
    gain = (np.sqrt(share + 0.01) / np.where(spread, spread, 1)).astype(np.float32)
    smoothed = plain.smoothed((shift, gain))
    return smoothed if _WORTHWHILE_GAIN * smoothed.error() <= error else plain
