"""For one layer at one shape: the error and the time that each block and sparsity should give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph.attention_blocks import AttentionBlock, HeadShape
from sparse8.compression.float_graph.executor import LayerSite
from sparse8.compression.float_graph.graph import Layers
from sparse8.compression.prune.cost_model import SPARSITIES, Block, CostModel
from sparse8.compression.prune.linear_algebra import inverse_of
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

#: A layer stays dense if it is narrower than this, or has less of the busiest layer's work.
_NARROWEST, _LEAST_WORK = 16, 0.02
_SAMPLED_WEIGHTS = 2**15
_FEWEST_ROWS, _FEATURES_A_ROW = 16, 4


@dataclass(frozen=True, eq=False)
class Curves:
    """The arrays have a row for each block, and follow `SPARSITIES`."""

    name: str
    blocks: Sequence[Block]
    errors: Array
    times: Array
    weights: int
    #: The output channels and input features that remain, in their new order. None is all.
    channels: Array | None = None
    features: Array | None = None


@dataclass(frozen=True, eq=False)
class Variant:
    """A lone layer, or some with neurons or heads removed between them, at this error."""

    layers: list[Curves]
    error: float = 0.0
    #: The attention between them, and its time.
    heads: Mapping[AttentionBlock, HeadShape] = field(default_factory=dict)
    time: float = 0.0


@dataclass(frozen=True)
class Menu:
    """The blocks that a layer may have, and their prices."""

    blocks: Sequence[Block]
    costs: CostModel


@dataclass(frozen=True, eq=False)
class Scaled:
    """A layer's weights in units in which G and A have about 1 on their diagonals."""

    site: LayerSite
    rows: int
    weight: Array
    correlations: Array | None
    #: How much of each channel's, and each feature's, error the others cannot make up for.
    own_channels: Array
    own_features: Array

    @classmethod
    def of(
        cls,
        site: LayerSite,
        layer: FloatLayer,
        sensitivity: Sensitivity,
        spread: Array,
        inverse: Array,
    ) -> "Scaled":
        """`inverse` is that of A."""
        sizes, correlations = sensitivity.channels()
        weight = layer.weight * spread * (sizes * sensitivity.worth**0.5)[:, None]
        own = np.ones_like(sizes)
        if correlations is not None:
            own /= inverse_of(correlations).diagonal()
        return cls(site, sensitivity.rows, weight, correlations, own, 1 / inverse.diagonal())

    @property
    def felt(self) -> Array:
        """G times the weights."""
        return self.weight if self.correlations is None else self.correlations @ self.weight

    def curves(
        self, menu: Menu, channels: Array | None = None, features: Array | None = None
    ) -> Curves:
        """`features` only names the columns: `weight` has no others."""
        rows = np.arange(len(self.weight)) if channels is None else channels
        shape = len(rows), self.weight.shape[1]
        costs, share = self._sampled_costs(rows, np.lcm.reduce(menu.blocks))
        errors, times = [], []
        for height, width in menu.blocks:
            blocks = costs.reshape(len(costs) // height, height, -1, width, costs.shape[2])
            sums = np.sort(blocks.sum(axis=(1, 3)), axis=None)
            totals = np.append(0, np.cumsum(sums, dtype=np.float64)) / share
            errors.append(totals[np.rint(SPARSITIES * len(sums)).astype(int)])
            times.append(self.rows * menu.costs.layer(shape, self.site.activation, (height, width)))
        arrays = np.array(errors), np.array(times)
        return Curves(self.site.name, menu.blocks, *arrays, shape[0] * shape[1], channels, features)

    def _sampled_costs(self, rows: Array, tile: Array) -> tuple[Array, float]:
        """`[height, width, tile]` for random tiles, and their share of all the tiles."""
        shape = np.array([len(rows), self.weight.shape[1]])
        grid = -(-shape // tile)
        count = min(grid.prod(), -(-_SAMPLED_WEIGHTS // tile.prod()))
        corners = np.divmod(np.random.default_rng(0).choice(grid.prod(), count, False), grid[1])
        down = corners[0] * tile[0] + np.arange(tile[0])[:, None, None]
        across = corners[1] * tile[1] + np.arange(tile[1])[:, None]
        is_inside = (down < shape[0]) & (across < shape[1])
        down, across = rows[down % shape[0]], across % shape[1]
        # Removed alone, a weight costs only its own share. Removed with all others, it costs all.
        # The geometric mean of the two came within a factor of 1.7 of real fits.
        own = np.sqrt(self.own_channels[down] * self.own_features[across])
        return self.weight[down, across] ** 2 * own * is_inside, count / grid.prod()


def rows_needed(in_features: int) -> int:
    """Below this, sample rows say too little about how the features move together."""
    return max(_FEWEST_ROWS, -(-in_features // _FEATURES_A_ROW))


def prunable(layers: Layers, sensitivities: Mapping[str, Sensitivity]) -> list[str]:
    """The layers that the samples can vouch for, without the small ones if there are others."""
    work = {
        name: sensitivities[name].rows * layer.weight.size
        for name, layer in layers.items()
        if sensitivities[name].rows >= rows_needed(layer.in_features)
    }
    return large(work, layers)


def large(work: Mapping[str, int], layers: Layers) -> list[str]:
    least = _LEAST_WORK * max(work.values(), default=0)
    found = [n for n in work if work[n] >= least and min(layers[n].weight.shape) >= _NARROWEST]
    return found if 2 * sum(work[name] for name in found) > sum(work.values()) else list(work)
