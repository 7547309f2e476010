"""Prunes the layers in turn. Each is fitted from what the pruned layers before it give to what
the float model gives, so it also makes up for their errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.calibration.moments import Moments
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.distill.preconditioned_sgd import KroneckerFactor, Preconditioner
from sparse8.compression.float_graph.executor import FloatExecutor, LayerSite, Tensors, linear
from sparse8.compression.float_graph.graph import Layers
from sparse8.compression.prune.admm import Metric, nearest_sparse
from sparse8.compression.prune.allocation import Choice
from sparse8.compression.prune.blocks import has_blocks_to_lose
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array


@dataclass(frozen=True)
class Fitted:
    layers: Layers
    preconditioners: dict[str, Preconditioner]


def fit(
    program: FloatExecutor,
    layers: Layers,
    sensitivities: Mapping[str, Sensitivity],
    choices: Mapping[str, Choice],
    batches: Sequence[Tensors],
    on_layer: Callable[[], None],
) -> Fitted:
    exact, ours = [dict(batch) for batch in batches], [dict(batch) for batch in batches]
    fitted, has_changed = Fitted({}, {}), False
    for site in program.walk(exact + ours):
        if len(program.uses[site.name]) > 1:  # no one fit would suit all of its uses
            fitted.layers[site.name] = layer = layers[site.name]
            for run in exact + ours:
                site.finish(linear(layer, run[site.input]), run)
            continue
        choice, sensitivity = choices[site.name], sensitivities[site.name]
        layer = choice.part_of(layers[site.name])
        gaps = []
        for exact_run, run in zip(exact, ours, strict=True):
            y = linear(layers[site.name], exact_run[site.input])
            gaps.append(_gap(site, layer, choice, y, exact_run, run))
            site.finish(y, exact_run)
        moments = Moments(site.name, [run[site.input] for run in ours], sensitivity)
        sizes, correlations = sensitivity.channels(choice.channels)
        metric = Metric(moments, correlations)
        # Until a layer loses something, those before it have no error to make up for.
        has_changed |= choice.changes(layers[site.name])
        if has_changed:
            layer = _refitted(layer, choice, moments, sizes, metric, gaps)
        elif layer.bias is None:
            layer = replace(layer, bias=np.zeros(layer.out_features, np.float32))
        fitted.layers[site.name] = layer
        factors = (
            KroneckerFactor.of(moments.spread, moments.eigen),
            KroneckerFactor.of(sizes, metric.output_eigen),
        )
        fitted.preconditioners[site.name] = Preconditioner(
            moments.mean, *factors, sensitivity.total
        )
        del gaps, moments, metric
        for run in ours:
            site.finish(linear(layer, run[site.input]), run)
        on_layer()
    return fitted


def _gap(
    site: LayerSite, layer: FloatLayer, choice: Choice, y: Array, exact: Tensors, ours: Tensors
) -> Array:
    """What the unpruned layer falls short of its target by, now that its input has changed."""
    gap = (y if choice.channels is None else y[..., choice.channels]) - linear(
        layer, ours[site.input]
    )
    if site.residual and exact[site.residual].shape == y.shape:
        gap += exact[site.residual] - ours[site.residual]
    return np.asarray(gap)


def _refitted(
    layer: FloatLayer,
    choice: Choice,
    moments: Moments,
    sizes: Array,
    metric: Metric,
    gaps: list[Array],
) -> FloatLayer:
    values, vectors = moments.eigen
    correction = moments.covariance_with(gaps) @ vectors / values @ vectors.T
    scaled = (layer.weight * moments.spread + correction) * sizes[:, None]
    allowed = layer.weight != 0
    if has_blocks_to_lose(layer.weight, choice.block, choice.sparsity) or not allowed.all():
        scaled = nearest_sparse(scaled, allowed, metric, choice.block, choice.sparsity)
    weight = scaled / sizes[:, None] / moments.spread
    bias = moments.mean_of(gaps) + (layer.weight - weight) @ moments.mean
    return replace(layer, weight=weight, bias=bias if layer.bias is None else layer.bias + bias)
