"""Prune, then quantize, each layer of a chain in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from sparse8.advice import option
from sparse8.compression import refit
from sparse8.compression.prune.blocks import has_blocks_to_lose, largest_blocks
from sparse8.errors import ParameterError, shown
from sparse8.formats.weights import qparams_fields
from sparse8.runtime.quantization import choose_qparams, min_max
from sparse8.spec import values
from sparse8.spec.activations import NONE
from sparse8.spec.dense import block_shape, state_from_dense
from sparse8.spec.float_layer import FloatLayer, distinct_rows, require_rows, rows_needed
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

DEFAULT_SPARSITY = 0.8

# Any smaller, and a nearly dead channel's scale times the input's could fall out of float32.
SMALLEST_SCALE = 2.0**-80


@dataclass(frozen=True, eq=False)
class Compressed:
    """A chain after pruning, and the same after quantizing."""

    pruned: list[FloatLayer]
    states: list[LayerState]


class Compressor:
    """A float chain with its calibration rows, to be compressed at any sparsity."""

    def __init__(
        self, layers: Sequence[FloatLayer], block: Any, rows: Array | None, static: bool
    ) -> None:
        self.layers = layers
        self.block = block_shape(block)
        self.rows = rows
        self.static = values.boolean(static, "static", ParameterError)
        if rows is not None:
            widest = max(layer.in_features for layer in layers)
            require_rows(len(distinct_rows(rows)), rows_needed(widest), widest)
        elif static:
            raise ParameterError(
                f"{option('static')} needs {option('calibration')}, to choose the pairs from"
            )

    def compress(
        self, sparsities: Sequence[float], progress: Callable[[float], None] = lambda share: None
    ) -> Compressed:
        """Compress each layer at its sparsity. `progress` hears the share of the work done."""
        sparsities = [check_sparsity(sparsity) for sparsity in sparsities]
        steps = count(1)
        progress(0)

        def on_step() -> None:
            progress(next(steps) / (refit.STEPS * len(self.layers)))

        done = Compressed([], [])
        # Each layer is fitted from what the pruned layers before it give to what the float chain
        # gives, so it also makes up for their errors.
        exact = x = self.rows
        for layer, sparsity in zip(self.layers, sparsities, strict=True):
            pruned, pairs = layer, {}
            if exact is None or x is None:
                kept = largest_blocks(layer.weight, self.block, sparsity)
                pruned = replace(layer, weight=layer.weight * kept)
            else:
                product = layer.product(exact)
                if has_blocks_to_lose(layer.weight, self.block, sparsity):
                    pruned = refit.prune_and_refit(layer, x, product, self.block, sparsity, on_step)
                if self.static or layer is not self.layers[-1]:
                    y = pruned(x)
                    pairs = _pair("input", x) | _pair("output", y) if self.static else {}
                    exact, x = layer.finish(product), y
            done.pruned.append(pruned)
            done.states.append(_quantized(pruned, self.block, pairs))
        return done


def quantize_weights(weight: Array) -> tuple[Array, Array]:
    """The int8 matrix and its scales. Each row's largest weight becomes 127 or -127."""
    peaks = np.abs(weight).max(axis=1)
    scales = np.where(peaks > 0, np.maximum(peaks / 127, SMALLEST_SCALE), 1).astype(np.float32)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def _quantized(layer: FloatLayer, block: tuple[int, int], pairs: dict[str, Any]) -> LayerState:
    weight, scales, zeros = _on_its_grid(layer) or (*quantize_weights(layer.weight), 0)
    if not pairs:
        # Apart, so that one outlier row can't coarsen the others in its batch.
        pairs = qparams_fields("input", layer.input_qparams) or {"dynamic": "row"}
    activation = None if layer.activation == NONE else layer.activation
    return state_from_dense(
        weight, scales, zeros, bias=layer.bias, block=block, activation=activation, **pairs
    )


def _on_its_grid(layer: FloatLayer) -> tuple[Array, Array, Array] | None:
    """A layer that came as int8 keeps its numbers, unless a refit or a fold has moved them."""
    if layer.grid is None or not values.is_scale(layer.grid[0]).all():
        return None
    scales, zero_points = (array[:, None].astype(np.float32) for array in layer.grid)
    weight = np.clip(np.rint(layer.weight / scales) + zero_points, -128, 127)
    is_exact = np.array_equal((weight - zero_points) * scales, layer.weight)
    return (weight.astype(np.int8), *layer.grid) if is_exact else None


def _pair(side: str, tensor: Array) -> dict[str, Any]:
    return qparams_fields(side, choose_qparams(*min_max(tensor)))


def check_sparsity(sparsity: Any) -> float:
    share = float(values.single(sparsity, "sparsity", ParameterError))
    if not 0 <= share < 1:
        raise ParameterError(
            f"{option('sparsity')} is {shown(sparsity)}; "
            "it must be at least 0 and below 1, such as 0.8"
        )
    return share
