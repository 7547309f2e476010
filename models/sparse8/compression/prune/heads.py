"""Shrinks attention itself: fewer heads, narrower queries and keys, and narrower values.

Scores stay the same if a head's keys are multiplied by a matrix T and its queries by the inverse.
So does the output, with the values and the layer that reads them. T is chosen to make both the
channels' covariance C and their curvature G diagonal (balanced truncation). Then the channels are
in order of worth, and the best narrower head is the first of them.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from sparse8.compression.calibration.sensitivity import Sensitivity
from sparse8.compression.float_graph import LayerSite
from sparse8.compression.float_graph.attention_blocks import AttentionBlock, HeadShape, channels_of
from sparse8.compression.prune.error_curves import Menu, Scaled, Variant
from sparse8.compression.prune.linear_algebra import inverse_of
from sparse8.compression.prune.neurons import Surgeon
from sparse8.spec.float_layer import FloatLayer
from sparse8.spec.values import Array

#: 8-bit attention needs a multiple of this.
_WIDTH_UNIT = 16
_MOST_HEAD_COUNTS, _MOST_WIDTHS = 6, 4
#: Of a head's mean variance. It keeps T invertible.
_RIDGE = 1e-4


@dataclass(frozen=True, eq=False)
class Surveyed:
    """A layer, with G and A. `hessian` is for its features over `spread`."""

    site: LayerSite
    layer: FloatLayer
    sensitivity: Sensitivity
    spread: Array
    hessian: Array

    def scaled(self) -> tuple[Scaled, Array]:
        """And the inverse of A."""
        inverse = inverse_of(self.hessian)
        return Scaled.of(self.site, self.layer, self.sensitivity, self.spread, inverse), inverse

    def curvature(self) -> Array:
        sizes, correlations = self.sensitivity.channels()
        return np.diag(sizes**2) if correlations is None else np.outer(sizes, sizes) * correlations

    def covariance(self) -> Array:
        spread = self.spread.astype(np.float64)
        return np.asarray(self.hessian * spread * spread[:, None])

    def with_outputs_times(self, matrices: Array) -> "Surveyed":
        weight, bias = _by_head(matrices, self.layer.weight), self.layer.bias
        bias = (
            None if bias is None else _by_head(matrices, bias[:, None]).astype(np.float32).ravel()
        )
        layer = replace(self.layer, weight=weight.astype(np.float32), bias=bias)
        for_gradients, outputs = np.linalg.inv(matrices).mT, self.sensitivity.outputs
        curvature = _on_both_sides(
            for_gradients, outputs if outputs.ndim == 2 else np.diag(outputs)
        )
        return replace(self, layer=layer, sensitivity=self.sensitivity.with_outputs(curvature))

    def with_inputs_times(self, matrices: Array) -> "Surveyed":
        weight = _by_head(np.linalg.inv(matrices).mT, self.layer.weight.T).T
        covariance = _on_both_sides(matrices, self.covariance())
        spread = np.sqrt(covariance.diagonal() / self.hessian.diagonal().mean())
        return replace(
            self,
            layer=replace(self.layer, weight=np.ascontiguousarray(weight, np.float32)),
            spread=spread.astype(np.float32),
            hessian=(covariance / spread / spread[:, None]).astype(np.float32),
        )


def balanced(block: AttentionBlock, four: Sequence[Surveyed]) -> tuple[list[Surveyed], Array]:
    """The same block, with each head's channels in order of worth; and each key channel's worth."""
    (queries, keys, values, output), heads = four, block.shape.heads
    covariance = keys.layer.weight @ keys.covariance() @ keys.layer.weight.T
    for_keys, worths = _balancing(covariance, keys.curvature(), heads)
    curvature = output.layer.weight.T @ output.curvature().astype(np.float64) @ output.layer.weight
    for_values, _ = _balancing(output.covariance(), curvature, heads)
    return [
        queries.with_outputs_times(np.linalg.inv(for_keys).mT),
        keys.with_outputs_times(for_keys),
        values.with_outputs_times(for_values),
        output.with_inputs_times(for_values),
    ], worths * keys.sensitivity.worth


def with_smaller_heads(
    block: AttentionBlock, four: Sequence[Surveyed], key_worths: Array, menu: Menu
) -> Iterator[Variant]:
    """Of a block that is `balanced`. The first variant is the whole block."""
    (queries, _), (keys, _), (values, _), (output, inverse) = (each.scaled() for each in four)
    count, key_width, value_width = block.shape
    lengths = four[1].sensitivity.sample_rows()
    keys_a_query = float(lengths @ lengths / lengths.sum())
    surgeon, heads = Surgeon(output, inverse), np.arange(count)
    at_once = -(-count // _MOST_HEAD_COUNTS)
    while True:
        for_keys = {}
        for width in _widths(key_width):
            kept = channels_of(heads, width, key_width)
            for_keys[width] = queries.curves(menu, kept), keys.curves(menu, kept)
        narrowing, wider = deepcopy(surgeon, {id(output): output}), value_width
        for width in _widths(value_width):
            if width < wider:
                narrowing.remove(channels_of(heads, wider - width, value_width) + width)
            kept, wider = channels_of(heads, width, value_width), width
            for_values = values.curves(menu, kept), narrowing.rest(kept).curves(menu, features=kept)
            for narrow, both in for_keys.items():
                shape = HeadShape(len(heads), narrow, width)
                error = narrowing.error + float(key_worths[heads, narrow:].sum())
                time = output.rows * menu.costs.attention(shape, keys_a_query)
                yield Variant([*both, *for_values], error, {block: shape}, time)
        if len(heads) <= at_once or not block.may_lose_heads:
            return
        for _ in range(at_once):
            each = channels_of(heads, value_width, value_width).reshape(len(heads), -1)
            cheapest = int(np.argmin([surgeon.error_together(features) for features in each]))
            surgeon.remove(each[cheapest])
            heads = np.delete(heads, cheapest)


def _widths(full: int) -> list[int]:
    step = -(-full // (_MOST_WIDTHS * _WIDTH_UNIT)) * _WIDTH_UNIT
    return [full, *range((full - 1) // step * step, 0, -step)]


def _balancing(covariance: Array, curvature: Array, heads: int) -> tuple[Array, Array]:
    """For each head: T, which keeps its total variance, and each new channel's worth."""
    (covariances, spreads), (curvatures, sizes) = (
        _of_each_head(x, heads) for x in (covariance, curvature)
    )
    roots = np.linalg.cholesky(curvatures)
    worths, vectors = (x[..., ::-1] for x in np.linalg.eigh(roots.mT @ covariances @ roots))
    variances = np.sqrt(worths)
    gains = np.sqrt(variances * variances.mean(axis=1, keepdims=True))
    return (roots @ vectors).mT / gains[..., None], worths * (spreads * sizes)[:, None]


def _of_each_head(matrix: Array, heads: int) -> tuple[Array, Array]:
    """The blocks on its diagonal, each over the mean of its own diagonal; and those means."""
    width = len(matrix) // heads
    blocks = np.einsum("hihj->hij", matrix.reshape(heads, width, heads, width)).astype(np.float64)
    means = np.einsum("hii->h", blocks) / width
    return blocks / np.where(means > 0, means, 1)[:, None, None] + _RIDGE * np.eye(width), means


def _by_head(matrices: Array, x: Array) -> Array:
    """Each head's rows of `x`, times its matrix."""
    return np.asarray(matrices @ x.reshape(*matrices.shape[:2], -1)).reshape(x.shape)


def _on_both_sides(matrices: Array, symmetric: Array) -> Array:
    return _by_head(matrices, _by_head(matrices, symmetric).T)
