"""From float layers to int8 ones, whose inputs are quantized a row at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.chain import quantize_weights
from sparse8.compression.float_graph.graph import Layers
from sparse8.compression.float_graph.program import Program, Tensors, as_rows, linear
from sparse8.compression.prune.blocks import sparsity_of
from sparse8.spec.dense import state_from_dense
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.state import LayerState
from sparse8.spec.values import SMALLEST_NORMAL, Array

#: Largest first. The block only sets how a layer is stored: the planner goes by its zeros.
_STORED_BLOCKS = (1, 16), (1, 4), (4, 1), (2, 1), (1, 1)
_INDEX_BYTES = 2
#: Levelling costs a step at run time, so rounding must cost this much, and fall by this factor.
_HARMFUL_ERROR, _WORTHWHILE_GAIN = 0.03, 2


@dataclass(frozen=True, eq=False)
class Quantized:
    state: LayerState
    #: If set, the layer takes `(x - shift) * gain`, as its features differ too much in size.
    levelling: tuple[Array, Array] | None = None


def plainly(
    layer: FloatLayer, block: tuple[int, int] | None, mean: Array | None = None
) -> LayerState:
    """With the inputs' `mean`, the bias makes up for the weights' rounding."""
    weight, scales = quantize_weights(layer.weight)
    bias = layer.bias
    if mean is not None and bias is not None:
        bias = bias + (layer.weight - weight * scales[:, None]) @ mean
    block = block or min(_STORED_BLOCKS, key=lambda each: _bytes_a_weight(layer.weight, each))
    return state_from_dense(weight, scales, bias=bias, block=block, dynamic="row")


def _bytes_a_weight(weight: Array, block: tuple[int, int]) -> float:
    return (1 - sparsity_of(weight, block)) * (1 + _INDEX_BYTES / (block[0] * block[1]))


def on_samples(
    program: Program,
    layers: Layers,
    sensitivities: Mapping[str, Sensitivity],
    blocks: Mapping[str, tuple[int, int]],
    batches: Sequence[Tensors],
    may_level: bool,
) -> dict[str, Quantized]:
    runs, found = [dict(batch) for batch in batches], {}
    for site in program.walk(runs):
        layer, sensitivity = layers[site.name], sensitivities[site.name]
        pairs = zip(runs, sensitivity.row_weights, strict=False)
        x = np.concatenate([as_rows(run[site.input])[counts.ravel() > 0] for run, counts in pairs])
        block, mean = blocks.get(site.name), x.mean(axis=0) if len(x) else None
        found[site.name] = (
            may_level and len(x) and _levelled(layer, x, sensitivity, block)
        ) or Quantized(plainly(layer, block, mean))
        for run in runs:
            site.finish(linear(layer, run[site.input]), run)
    return found


def _levelled(
    layer: FloatLayer, x: Array, sensitivity: Sensitivity, block: tuple[int, int] | None
) -> Quantized | None:
    sizes = sensitivity.channels()[0] * sensitivity.total**0.5
    if len(sizes) != layer.out_features:  # some neurons have gone
        sizes = np.full(layer.out_features, np.sqrt(np.mean(sizes**2)))
    plain = _rounding_error(layer.weight, x, sizes)
    if plain < _HARMFUL_ERROR:
        return None
    # Halfway between features of one size and weights of one size.
    shift, spread = x.mean(axis=0), x.std(axis=0)
    reach = np.linalg.norm(layer.weight * sizes[:, None], axis=0).astype(np.float32)
    effect = reach * spread
    gain = np.sqrt(effect / (effect.max() + SMALLEST_NORMAL) + 0.01) / np.where(spread, spread, 1)
    weight = layer.weight / gain
    if _WORTHWHILE_GAIN * _rounding_error(weight, (x - shift) * gain, sizes) > plain:
        return None
    bias = layer.weight @ shift + (0 if layer.bias is None else layer.bias)
    return Quantized(plainly(replace(layer, weight=weight, bias=bias), block), (shift, gain))


def _rounding_error(weight: Array, x: Array, sizes: Array) -> float:
    """What rounding the rows and the weights is expected to add to the scores' relative error."""
    row_steps = (x.max(axis=1, initial=0) - x.min(axis=1, initial=0)).astype(np.float64) / 255
    weight_steps = np.abs(weight).max(axis=1).astype(np.float64) / 127
    from_rows = np.mean(row_steps**2) * np.vecdot(weight, weight)
    from_weights = weight_steps**2 * ((weight != 0) @ x.var(axis=0))
    return float(np.sqrt(sizes**2 @ (from_rows + from_weights) / 12))
