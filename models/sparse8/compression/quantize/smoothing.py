"""Quantizes layers with their inputs in view. Where features differ too much in size for 8 bits,
part of the difference moves into the weights, as in SmoothQuant (https://arxiv.org/abs/2211.10438).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.calibration.calibration import QUANTIZING_ROWS, Calibration
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph import Layers, as_rows, linear
from sparse8.compression.quantize.weights import quantize_layer
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.state import LayerState
from sparse8.spec.values import SMALLEST_NORMAL, Array

#: Smoothing costs a step at run time, so rounding must cost this much, and fall by this factor.
_HARMFUL_ERROR, _WORTHWHILE_GAIN = 0.03, 2
#: Of a feature's mean. The gain of a nearly constant one would blow up its rounding noise.
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True, eq=False)
class Quantized:
    state: LayerState
    #: A shift and a gain. If set, the layer takes `(x - shift) * gain`.
    smoothing: tuple[Array, Array] | None = None
    #: What its rounding is expected to add to the scores' relative error.
    error: float = 0.0


def quantize_on_samples(
    calibration: Calibration,
    layers: Layers,
    blocks: Mapping[str, tuple[int, int]],
    may_smooth: bool,
    on_layer: Callable[[], None],
) -> dict[str, Quantized]:
    batches = calibration.first(calibration.batches, QUANTIZING_ROWS)
    runs, found = [dict(batch) for batch in batches], {}
    for site in calibration.program.walk(runs):
        layer, sensitivity = layers[site.name], calibration.sensitivities[site.name]
        if site.is_first:
            counted = zip(runs, sensitivity.row_weights, strict=False)
            x = np.concatenate([as_rows(run[site.input])[w.ravel() > 0] for run, w in counted])
            block = blocks.get(site.name)
            if len(x) and len(calibration.program.uses[site.name]) == 1:
                found[site.name] = _quantized(layer, x, sensitivity, block, may_smooth)
            else:
                found[site.name] = Quantized(quantize_layer(layer, block))
            on_layer()
        for run in runs:
            site.finish(linear(layer, run[site.input]), run)
    return found


def _quantized(
    layer: FloatLayer,
    x: Array,
    sensitivity: Sensitivity,
    block: tuple[int, int] | None,
    may_smooth: bool,
) -> Quantized:
    sizes = sensitivity.channels()[0].astype(np.float64) * sensitivity.total**0.5
    if len(sizes) != layer.out_features:  # some neurons have gone
        sizes = np.full(layer.out_features, np.sqrt(np.mean(sizes**2)))
    shift, error = x.mean(axis=0), _rounding_error(layer.weight, x, sizes)
    if may_smooth and error >= _HARMFUL_ERROR:
        # Halfway between features of one size and weights of one size.
        spread = np.maximum(x.std(axis=0, dtype=np.float64), _LEAST_SPREAD * np.abs(shift))
        effect = np.linalg.norm(layer.weight * sizes[:, None], axis=0) * spread
        share = effect / (effect.max() + SMALLEST_NORMAL)
        gain = (np.sqrt(share + 0.01) / np.where(spread, spread, 1)).astype(np.float32)
        smoothed = replace(layer.preceded_by(1 / gain, shift), input_qparams=None)
        smoothed_error = _rounding_error(smoothed.weight, (x - shift) * gain, sizes)
        if _WORTHWHILE_GAIN * smoothed_error <= error:
            return Quantized(quantize_layer(smoothed, block), (shift, gain), smoothed_error)
    return Quantized(quantize_layer(layer, block, shift), error=error)


def _rounding_error(weight: Array, x: Array, sizes: Array) -> float:
    row_steps = (x.max(axis=1, initial=0) - x.min(axis=1, initial=0)).astype(np.float64) / 255
    weight_steps = np.abs(weight).max(axis=1).astype(np.float64) / 127
    from_rows = np.mean(row_steps**2) * np.einsum("ck,ck->c", weight, weight, dtype=np.float64)
    from_weights = weight_steps**2 * ((weight != 0) @ x.var(axis=0, dtype=np.float64))
    return float(np.sqrt(sizes**2 @ (from_rows + from_weights) / 12))
