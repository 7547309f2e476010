"""What a layer would cost on this CPU, from the planner's estimates for layers like it."""

from functools import cache

import numpy as np

from sparse8.runtime import SparseLinear, Usage
from sparse8.spec.activations import NONE
from sparse8.spec.dense import state_from_dense
from sparse8.spec.values import Array

Block = tuple[int, int]
#: The sparsities that a layer may have.
SPARSITIES = np.arange(100) / 100

_TRIED = 0, 0.2, 0.27, 0.35, 0.42, 0.5, 0.65, 0.8, 0.9, 0.99
_ROWS, _CHANNELS, _FEATURES = 128, 128, 512
_WEIGHT_SPREAD = 30
#: Pruning that leaves more than this share of the time is not worth its error.
_WORTHWHILE = 0.95


def seconds_a_row(shape: tuple[int, ...], activation: str, block: Block) -> Array:
    """At each of `SPARSITIES`."""
    channels, features = shape
    a_channel, a_feature = _around(activation)
    around = channels * a_channel + features * a_feature
    return np.asarray(channels * features * _a_weight(block) + around)


def _cost(weight: Array, activation: str = NONE) -> float:
    named = None if activation == NONE else activation
    state = state_from_dense(weight.astype(np.int8), 1.0, activation=named, dynamic="row")
    layer = SparseLinear(state, _usage=Usage(on_sequences=True))  # packed for many rows
    return layer.cost(_ROWS) / _ROWS


@cache
def _around(activation: str) -> tuple[float, float]:
    """What an empty layer takes for each channel, and for each feature."""
    shapes = (_CHANNELS, _FEATURES), (2 * _CHANNELS, _FEATURES), (_CHANNELS, 2 * _FEATURES)
    plain, taller, wider = (_cost(np.zeros(shape), activation) for shape in shapes)
    return (taller - plain) / _CHANNELS, (wider - plain) / _FEATURES


@cache
def _a_weight(block: Block) -> Array:
    random = np.random.default_rng(0)
    weight = random.normal(0, _WEIGHT_SPREAD, (_CHANNELS, _FEATURES)).clip(-127, 127)
    draws = random.random(weight.shape).repeat(block[0], 0).repeat(block[1], 1)
    costs = np.array([_cost(weight * (draws[:_CHANNELS, :_FEATURES] >= s)) for s in _TRIED])
    costs = np.minimum.accumulate(costs - _cost(np.zeros_like(weight))) / weight.size
    found = np.interp(SPARSITIES, _TRIED, costs)
    found[-1] *= 0.99  # so that a high enough price of time reaches any sparsity
    found[found > _WORTHWHILE * costs[0]] = costs[0]
    return np.asarray(found)
