"""Spreads a sparsity over the layers, for the least error at the speed that results.

At a price of time in error, each layer takes the option of least `error + price * time`. The
price rises until enough is removed. A layer whose errors cost more than its time stays dense.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.prune.blocks import has_blocks_to_lose
from sparse8.compression.prune.cost_model import SPARSITIES, Block
from sparse8.compression.prune.error_curves import Curves, Variant
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

_BISECTIONS, _DECADES = 24, 15
#: The expected errors count on weights making up for each other, and a nearly empty layer has too
#: few. So where it keeps under a quarter of the model's share, its error counts a hundred times.
_NEARLY_EMPTY, _DISTRUST = 0.25, 100


@dataclass(frozen=True, eq=False)
class Choice:
    """What becomes of one layer. `sparsity` is of the channels and features that remain."""

    block: Block = (1, 4)
    sparsity: float = 0.0
    channels: Array | None = None
    features: Array | None = None

    def changes(self, layer: FloatLayer) -> bool:
        is_cut = self.channels is not None or self.features is not None
        return is_cut or has_blocks_to_lose(layer.weight, self.block, self.sparsity)

    def part_of(self, layer: FloatLayer) -> FloatLayer:
        weight, bias = layer.weight, layer.bias
        if self.channels is not None:
            weight, bias = weight[self.channels], None if bias is None else bias[self.channels]
        if self.features is not None:
            weight = np.ascontiguousarray(weight[:, self.features])
        return replace(layer, weight=weight, bias=bias)


@dataclass(frozen=True)
class Allocation:
    choices: dict[str, Choice]
    #: The expected squared error. It is good for comparing allocations, not as a figure.
    error: float
    #: The expected time of these layers, likewise.
    seconds: float


#: A layer's curves, and the row and column that it takes of them.
_Pick = tuple[Curves, int, int]


def allocate(units: Sequence[Sequence[Variant]], sparsity: float) -> Allocation:
    """`sparsity` is the share of these layers' weights to remove, as neurons or as blocks."""
    sparsity = min(sparsity, SPARSITIES[-1])
    wanted = (1 - sparsity) * sum(_weights(unit[0]) for unit in units)
    margins = np.where(_NEARLY_EMPTY * (1 - sparsity) > 1 - SPARSITIES, _DISTRUST, 1)
    picks, error = _enough(units, wanted, margins)
    if sum(curves.weights for curves, _, _ in picks) < wanted:
        # Neurons go in large steps, and they alone have removed more than was asked.
        least = [(1 - sparsity) * _weights(unit[0]) for unit in units]
        units = [
            [v for v in unit if _weights(v) >= it] for unit, it in zip(units, least, strict=True)
        ]
        picks, error = _enough(units, wanted, margins)
    # The last step may overshoot, so every layer gives some back.
    remaining = sum(curves.weights for curves, _, _ in picks)
    share = float(np.clip((remaining - wanted) / max(remaining - _kept(picks), 1), 0, 1))
    choices, seconds = {}, 0.0
    for curves, row, column in picks:
        own = float(SPARSITIES[column] * share)
        choices[curves.name] = Choice(curves.blocks[row], own, curves.channels, curves.features)
        error += float(np.interp(own, SPARSITIES, curves.errors[row]))
        seconds += float(np.interp(own, SPARSITIES, curves.seconds[row]))
    return Allocation(choices, error, seconds)


def _enough(
    units: Sequence[Sequence[Variant]], wanted: float, margins: Array
) -> tuple[list[_Pick], float]:
    """At the lowest price that leaves at most `wanted` weights."""
    whole = [curves for unit in units for curves in unit[0].layers]
    usual = (sum(c.errors.max() for c in whole) or 1) / sum(c.seconds.max() for c in whole)
    low, high = -float(_DECADES), float(_DECADES)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        picks, _ = _cheapest(units, usual * 10**middle, margins)
        low, high = (middle, high) if _kept(picks) > wanted else (low, middle)
    return _cheapest(units, usual * 10**high, margins)


def _weights(variant: Variant) -> int:
    return sum(curves.weights for curves in variant.layers)


def _kept(picks: Sequence[_Pick]) -> float:
    return float(sum(curves.weights * (1 - SPARSITIES[column]) for curves, _, column in picks))


def _cheapest(
    units: Sequence[Sequence[Variant]], price: float, margins: Array
) -> tuple[list[_Pick], float]:
    """Each layer's best option, and the error of the neurons removed. `margins` scale errors."""
    picks, error = [], 0.0
    for unit in units:
        costs = [[margins * c.errors + price * c.seconds for c in v.layers] for v in unit]
        totals = [v.error + sum(map(np.min, cost)) for v, cost in zip(unit, costs, strict=True)]
        best = int(np.argmin(totals))
        error += unit[best].error
        for curves, cost in zip(unit[best].layers, costs[best], strict=True):
            row, column = divmod(int(cost.argmin()), cost.shape[1])
            picks.append((curves, row, column))
    return picks, error
