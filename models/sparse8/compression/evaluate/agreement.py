"""How near a model's outputs are to the float model's, in the terms of its task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sparse8.compression.calibration.samples import mask_of
from sparse8.spec.values import SMALLEST_NORMAL, Array

_SCORES = re.compile("logit|prob|score|label|class", re.I)
_VECTORS = re.compile("embed|hidden|pool|feature|variable", re.I)
#: An output whose name says nothing is taken for scores if it has at most this many columns.
_MOST_UNNAMED_CLASSES = 32
_POOR_AGREEMENT, _POOR_ERROR = 0.95, 0.5


@dataclass(frozen=True)
class Agreement:
    """Of one output. What does not apply to it is None."""

    #: The distance from the float output, over that output's norm.
    error: float | None = None
    same_label: float | None = None
    cosine: float | None = None
    #: Spearman's, for an output of one number a sample.
    rank_correlation: float | None = None

    @property
    def measure(self) -> tuple[str, float]:
        """The task's own measure, which is 1 at best."""
        found = (it for it in vars(self).items() if it[0] != "error" and it[1] is not None)
        return next(found)

    def __str__(self) -> str:
        name, figure = self.measure
        own = (
            f"the same label {figure:.1%} of the time"
            if name == "same_label"
            else f"a {name.replace('_', ' ')} of {figure:.3f}"
        )
        return own if self.error is None else f"{own}, and a relative error of {self.error:.3f}"

    @property
    def is_poor(self) -> bool:
        return not (self.measure[1] >= _POOR_AGREEMENT and (self.error or 0) < _POOR_ERROR)


def agreement(
    name: str,
    found: Sequence[Array],
    exact: Sequence[Array],
    batches: Sequence[Mapping[str, Array]],
) -> Agreement:
    """Padding tokens don't count."""
    pairs = [
        (_rows(a, batch), _rows(b, batch))
        for a, b, batch in zip(found, exact, batches, strict=True)
    ]
    if exact[0].dtype.kind != "f":
        return Agreement(same_label=_mean([a == b for a, b in pairs]))
    gap = sum(np.square(a - b, dtype=np.float64).sum() for a, b in pairs)
    size = sum(np.square(b, dtype=np.float64).sum() for _, b in pairs)
    error, width = float(np.sqrt(gap / (size or 1))), pairs[0][1].shape[1]
    if width == 1:
        ours, theirs = (
            _ranks(np.concatenate(side, axis=None)) for side in zip(*pairs, strict=True)
        )
        return Agreement(error, rank_correlation=float(_cosines(ours, theirs)))
    if _SCORES.search(name) or (width <= _MOST_UNNAMED_CLASSES and not _VECTORS.search(name)):
        return Agreement(error, same_label=_mean([_labels(a) == _labels(b) for a, b in pairs]))
    return Agreement(error, cosine=_mean([_cosines(a, b) for a, b in pairs]))


def overall_error(outputs: Mapping[str, Agreement]) -> float:
    """The largest among the float outputs or, if there is none, the share of labels that differ."""
    errors = [each.error for each in outputs.values() if each.error is not None]
    return float(np.max(errors or [1 - each.measure[1] for each in outputs.values()]))


def _rows(output: Array, batch: Mapping[str, Array]) -> Array:
    mask = mask_of(batch)
    if mask is not None and output.shape[:-1] == mask.shape:
        return np.asarray(output[mask])
    return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)


def _labels(scores: Array) -> Array:
    return np.asarray(scores.argmax(axis=1))


def _cosines(a: Array, b: Array) -> Array:
    a, b = a.astype(np.float64), b.astype(np.float64)
    sizes = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return np.asarray(
        (np.vecdot(a, b) + SMALLEST_NORMAL * (a == b).all(-1)) / (sizes + SMALLEST_NORMAL)
    )


def _ranks(x: Array) -> Array:
    """Centred, with equal values at one rank."""
    ordered = np.sort(x)
    return np.asarray(ordered.searchsorted(x) + ordered.searchsorted(x, "right") - len(x))


def _mean(parts: Sequence[Array]) -> float:
    return float(np.concatenate(parts, axis=None).mean())
