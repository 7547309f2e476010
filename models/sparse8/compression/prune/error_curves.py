"""The ways to prune each layer, with the error and the time that each is expected to have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.calibration.moments import Moments
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph.executor import FloatExecutor, LayerSite, Tensors, linear
from sparse8.compression.float_graph.graph import Layers
from sparse8.compression.prune.cost_model import SPARSITIES, Block, seconds_a_row
from sparse8.spec.dense import as_blocks
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

BLOCKS = (1, 4), (4, 1), (2, 1), (1, 1)
#: A layer stays dense if it is narrower than this, or has less of the busiest layer's work.
_NARROWEST, _LEAST_WORK = 16, 0.02
_NEURON_STEPS, _NEURON_MULTIPLE = 16, 16
#: Neurons that stand in for each other all look cheap, so few may go in one round.
_ROUNDS_A_STEP = 4
_SAMPLED_WEIGHTS = 2**17
_CAME_PRUNED = 0.1
_FEWEST_ROWS, _FEATURES_A_ROW = 16, 4


@dataclass(frozen=True, eq=False)
class Curves:
    """One layer at one shape. The arrays have a row for each block, and follow `SPARSITIES`."""

    name: str
    blocks: Sequence[Block]
    errors: Array
    seconds: Array
    weights: int
    #: The output channels and input features that remain, in their new order. None is all.
    channels: Array | None = None
    features: Array | None = None


@dataclass(frozen=True, eq=False)
class Variant:
    """A lone layer, or two with some of the neurons between them removed, at this error."""

    layers: list[Curves]
    error: float = 0.0


@dataclass(frozen=True, eq=False)
class _Scaled:
    """A layer's weights in units in which G and A have about 1 on their diagonals."""

    site: LayerSite
    rows: int
    weight: Array
    correlations: Array | None
    #: How much of each channel's, and each feature's, error the others cannot make up for.
    own_channels: Array
    own_features: Array

    def curves(
        self, blocks: Sequence[Block], channels: Array | None = None, features: Array | None = None
    ) -> Curves:
        rows = np.arange(len(self.weight)) if channels is None else channels
        # Whole bands, spread through the layer, stand for it.
        band, every = (
            max(h for h, _ in blocks),
            1 + len(rows) * self.weight.shape[1] // _SAMPLED_WEIGHTS,
        )
        sampled = rows[np.arange(len(rows)) // band % every == 0]
        # Removed alone, a weight costs only its own share. Removed with all others, it costs all.
        # The geometric mean of the two came within a factor of 1.7 of real fits.
        costs = (
            self.weight[sampled] ** 2
            * np.outer(self.own_channels[sampled], self.own_features) ** 0.5
        )
        errors, seconds = [], []
        shape = len(rows), costs.shape[1]
        for block in blocks:
            sums = np.sort(np.einsum("rchw->rc", as_blocks(costs, block)), axis=None)
            totals = np.append(0, np.cumsum(sums, dtype=np.float64)) * len(rows) / len(sampled)
            errors.append(totals[np.rint(SPARSITIES * len(sums)).astype(int)])
            seconds.append(self.rows * seconds_a_row(shape, self.site.activation, block))
        arrays = np.array(errors), np.array(seconds)
        return Curves(self.site.name, blocks, *arrays, shape[0] * shape[1], channels, features)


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


def survey(
    program: FloatExecutor,
    layers: Layers,
    sensitivities: Mapping[str, Sensitivity],
    names: Sequence[str],
    blocks: Sequence[Block],
    batches: Sequence[Tensors],
    on_layer: Callable[[], None],
) -> list[list[Variant]]:
    """For each of the named layers, or two in a row, its variants. The first removes no neuron."""
    runs, found = [dict(batch) for batch in batches], []
    waiting: dict[str, _Scaled] = {}
    for site in program.walk(runs):
        layer, sensitivity = layers[site.name], sensitivities[site.name]
        if site.name in names:
            moments = Moments(site.name, [run[site.input] for run in runs], sensitivity)
            inverse = np.linalg.inv(moments.hessian)
            scaled = _scaled(site, layer, sensitivity, moments.spread, inverse)
            if site.name in waiting:
                found.append(
                    list(_with_fewer_neurons(waiting.pop(site.name), scaled, inverse, blocks))
                )
            elif (follower := _follower(program, layers, site)) in names:
                waiting[follower] = scaled
            else:
                found.append([Variant([scaled.curves(blocks)])])
        for run in runs:
            site.finish(linear(layer, run[site.input]), run)
        on_layer()
    return found


def _scaled(
    site: LayerSite, layer: FloatLayer, sensitivity: Sensitivity, spread: Array, inverse: Array
) -> _Scaled:
    sizes, correlations = sensitivity.channels()
    weight = layer.weight * spread * (sizes * sensitivity.worth**0.5)[:, None]
    own = (
        np.ones_like(sizes) if correlations is None else 1 / np.linalg.inv(correlations).diagonal()
    )
    return _Scaled(site, sensitivity.rows, weight, correlations, own, 1 / inverse.diagonal())


def _follower(program: FloatExecutor, layers: Layers, site: LayerSite) -> str:
    """The layer that alone reads this one's neurons, if they are free to be reordered."""
    if not (follower := program.follower(site)):
        return ""
    came_pruned = (np.mean(layers[x].weight == 0) >= _CAME_PRUNED for x in (site.name, follower))
    return "" if any(came_pruned) else follower


def _with_fewer_neurons(
    first: _Scaled, second: _Scaled, inverse: Array, blocks: Sequence[Block]
) -> Iterator[Variant]:
    """Removes, a few at a time, the neurons that the others can best stand in for.

    This is Optimal Brain Surgeon on whole columns, as in ZipLM (https://arxiv.org/abs/2302.04089).
    Those that stay are sorted by worth, so that weights of like worth share a block.
    """
    weight, neurons, error = second.weight, np.arange(len(inverse)), 0.0
    felt = weight if second.correlations is None else second.correlations @ weight
    step = -(-len(neurons) // (_NEURON_STEPS * _NEURON_MULTIPLE)) * _NEURON_MULTIPLE
    at_once = step // _ROUNDS_A_STEP
    while True:
        order = np.argsort(-np.einsum("cn,cn->n", weight, felt) / inverse.diagonal())
        if len(neurons) % step == 0 or len(neurons) == len(first.weight):
            own, kept = 1 / inverse.diagonal()[order], neurons[order]
            rest = replace(second, weight=weight[:, order], own_features=own)
            yield Variant([first.curves(blocks, kept), rest.curves(blocks, features=kept)], error)
        if len(neurons) <= step:
            return
        stay, go = map(np.sort, np.split(order, [(len(neurons) - 1) // at_once * at_once]))
        among, across = np.linalg.inv(inverse[np.ix_(go, go)]), inverse[np.ix_(go, stay)]
        error += float(np.vdot(weight[:, go] @ among, felt[:, go]))
        stand_ins = among @ across
        weight, felt = (x.take(stay, 1) - x[:, go] @ stand_ins for x in (weight, felt))
        inverse = inverse[stay].take(stay, 1)
        inverse -= across.T @ stand_ins
        neurons = neurons[stay]
