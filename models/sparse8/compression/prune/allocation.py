"""Spreads a sparsity over the layers, for the least error at the speed that results.

At a price of time in error, each layer takes the option of least `error + price * time`. The
price rises until enough is removed. A layer whose errors cost more than its time stays dense.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparse8.compression.float_graph.attention_blocks import AttentionBlock, HeadShape
from sparse8.compression.prune.blocks import has_blocks_to_lose
from sparse8.compression.prune.cost_model import SPARSITIES, Block
from sparse8.compression.prune.error_curves import Curves, Variant
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

_BISECTIONS, _DECADES = 20, 15
#: The expected errors count on weights making up for each other, and a nearly empty layer has too
#: few. So where it keeps under a quarter of the model's share, its error counts a hundred times.
_NEARLY_EMPTY, _DISTRUST = 0.25, 100
#: Real fits lose about this share of the error that is expected from removing neurons or heads.
_LASTING = 1 / 3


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


@dataclass(frozen=True)
class Allocation:
    choices: dict[str, Choice]
    heads: dict[AttentionBlock, HeadShape]
    #: The expected squared error. It is good for comparing allocations, not as a figure.
    error: float
    #: The expected time of these layers and their attention, likewise.
    time: float


#: A layer's curves, and the row and column that it takes of them.
_Pick = tuple[Curves, int, int]


class _Unit:
    """A group's variants as arrays. Variants share curves, which are priced once."""

    def __init__(self, variants: Sequence[Variant], margins: Array) -> None:
        self.variants = variants
        places = {x: at for at, x in enumerate({x: 0 for it in variants for x in it.layers})}
        self._members = np.array([[places[x] for x in it.layers] for it in variants])
        self._errors = np.array([(margins * x.errors).ravel() for x in places])
        self._times = np.array([x.times.ravel() for x in places])
        self._own = np.array([(_LASTING * it.error, it.time) for it in variants])

    def cheapest(self, price: float) -> tuple[Variant, list[_Pick]]:
        costs = self._errors + price * self._times
        best = int((self._own @ [1, price] + costs.min(axis=1)[self._members].sum(axis=1)).argmin())
        options = costs[self._members[best]].argmin(axis=1).tolist()
        both = zip(self.variants[best].layers, options, strict=True)
        count = len(SPARSITIES)
        return self.variants[best], [(x, option // count, option % count) for x, option in both]


def allocate(units: Sequence[Sequence[Variant]], sparsity: float) -> Allocation:
    """`sparsity` is the share of these layers' weights to remove, as heads, neurons or blocks."""
    sparsity = min(sparsity, SPARSITIES[-1])
    wanted = (1 - sparsity) * sum(_weights(unit[0]) for unit in units)
    margins = np.where(_NEARLY_EMPTY * (1 - sparsity) > 1 - SPARSITIES, _DISTRUST, 1)
    before, variants, picks = _enough([_Unit(unit, margins) for unit in units], wanted)
    if (lacking := wanted - sum(map(_weights, variants))) > 0:
        # Neurons and heads go in large steps, and the last of those alone has removed too much.
        before = before if sum(map(_weights, before)) > wanted else [unit[0] for unit in units]
        large, small = (np.array([*map(_weights, side)]) for side in (before, variants))
        least = small + (large - small) * lacking / (large - small).sum()
        both = zip(units, least.tolist(), strict=True)
        allowed = [[v for v in unit if _weights(v) >= int(it)] for unit, it in both]
        _, variants, picks = _enough([_Unit(unit, margins) for unit in allowed], wanted)
    # The last step may overshoot, so every layer gives some back.
    remaining = sum(map(_weights, variants))
    share = float(np.clip((remaining - wanted) / max(remaining - _kept(picks), 1), 0, 1))
    error, time = _LASTING * sum(x.error for x in variants), sum(x.time for x in variants)
    choices = {}
    for curves, row, column in picks:
        own = float(SPARSITIES[column] * share)
        choices[curves.name] = Choice(curves.blocks[row], own, curves.channels, curves.features)
        error += float(np.interp(own, SPARSITIES, curves.errors[row]))
        time += float(np.interp(own, SPARSITIES, curves.times[row]))
    heads = {block: x for it in variants for block, x in it.heads.items() if x != block.shape}
    return Allocation(choices, heads, error, time)


def _enough(
    units: Sequence[_Unit], wanted: float
) -> tuple[list[Variant], list[Variant], list[_Pick]]:
    """The variants just below the lowest price that leaves at most `wanted` weights, and at it."""
    whole = [curves for unit in units for curves in unit.variants[0].layers]
    usual = (sum(c.errors.max() for c in whole) or 1) / sum(c.times.max() for c in whole)

    def at(decades: float) -> tuple[list[Variant], list[_Pick]]:
        found = [unit.cheapest(usual * 10**decades) for unit in units]
        return [variant for variant, _ in found], [pick for _, picks in found for pick in picks]

    low, high = -float(_DECADES), float(_DECADES)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _kept(at(middle)[1]) > wanted else (low, middle)
    return at(low)[0], *at(high)


def _weights(variant: Variant) -> int:
    return sum(curves.weights for curves in variant.layers)


def _kept(picks: Sequence[_Pick]) -> float:
    return float(sum(curves.weights * (1 - SPARSITIES[column]) for curves, _, column in picks))
