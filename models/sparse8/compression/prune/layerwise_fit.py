"""Prunes the layers in turn. Each is fitted from what the pruned layers before it give to what
the float model gives, so it also makes up for their errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sparse8.compression import parallel
from sparse8.compression.calibration.moments import Moments
from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.distill.preconditioned_sgd import KroneckerFactor, Preconditioner
from sparse8.compression.float_graph.attention_blocks import AttentionBlock, HeadShape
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
    #: Runs the graph that these layers fit, which has these attention blocks resized.
    program: FloatExecutor
    heads: Mapping[AttentionBlock, HeadShape] = field(default_factory=dict)
    preconditioners: dict[str, Preconditioner] = field(default_factory=dict)


def fit(
    teacher: Fitted,
    student: Fitted,
    sensitivities: Mapping[str, Sensitivity],
    choices: Mapping[str, Choice],
    batches: Sequence[Tensors],
    on_layer: Callable[[], None],
) -> None:
    """Fills in the student's layers and preconditioners."""
    exact, ours = [dict(batch) for batch in batches], [dict(batch) for batch in batches]
    has_changed = False
    for site, _ in zip(teacher.program.walk(exact), student.program.walk(ours), strict=True):
        layer = teacher.layers[site.name]
        if len(teacher.program.uses[site.name]) > 1:  # no one fit would suit all of its uses
            site.apply_to_all(layer, exact)
        else:
            choice, sensitivity = choices[site.name], sensitivities[site.name]
            # Until a layer loses something, those before it have no error to make up for.
            has_changed |= choice.changes(layer)
            runs = list(zip(exact, ours, strict=True))
            targets = parallel.each(partial(_target, site, layer, choice), runs)
            moments = Moments(site.name, [run[site.input] for run in ours], sensitivity, targets)
            del targets
            layer, student.preconditioners[site.name] = _fitted(
                layer.part(choice.channels, choice.features),
                choice,
                moments,
                sensitivity,
                has_changed,
            )
        student.layers[site.name] = layer
        site.apply_to_all(layer, ours)
        on_layer()


def _target(
    site: LayerSite, layer: FloatLayer, choice: Choice, runs: tuple[Tensors, Tensors]
) -> Array:
    """Runs the float layer. The pruned one should give the same, less its residual's error."""
    exact, ours = runs
    y = linear(layer, exact[site.input])
    site.finish(y, exact)
    if choice.channels is not None:
        return y.take(choice.channels, axis=-1)
    if site.residual and exact[site.residual].shape == y.shape:
        return np.asarray(y + (exact[site.residual] - ours[site.residual]))
    return y


def _fitted(
    layer: FloatLayer, choice: Choice, moments: Moments, sensitivity: Sensitivity, refits: bool
) -> tuple[FloatLayer, Preconditioner]:
    sizes, correlations = sensitivity.channels(choice.channels)
    metric = Metric(moments.hessian, correlations)
    if refits and sensitivity.rows:
        weight = _refitted(layer.weight, choice, moments, sizes, metric)
        layer = replace(layer, weight=weight, bias=moments.target_mean - weight @ moments.mean)
    elif layer.bias is None:
        layer = replace(layer, bias=np.zeros(layer.out_features, np.float32))
    features = KroneckerFactor.of(moments.spread, metric.of_inputs)
    channels = KroneckerFactor.of(sizes, metric.of_outputs)
    return layer, Preconditioner(moments.mean, features, channels, sensitivity.total)


def _refitted(
    weight: Array, choice: Choice, moments: Moments, sizes: Array, metric: Metric
) -> Array:
    """Least squares, which the damping draws toward the weights as they were, and then ADMM."""
    pulled = moments.target_covariance + moments.damping * weight * moments.spread
    scaled = np.ascontiguousarray(np.linalg.solve(moments.hessian, pulled.T).T) * sizes[:, None]
    allowed = weight != 0
    if has_blocks_to_lose(weight, choice.block, choice.sparsity) or not allowed.all():
        scaled = nearest_sparse(scaled, allowed, metric, choice.block, choice.sparsity)
    return np.asarray(scaled / sizes[:, None] / moments.spread)
