"""How often a model answers as a reference does, in its task's own terms, and how sure that is."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from sparse8.compression.calibration.padding import Batch, Runner
from sparse8.compression.evaluate.tasks import SPAN_OUTPUTS, Task
from sparse8.errors import TensorError, shown
from sparse8.spec.values import SMALLEST_NORMAL, Array

#: By output, each sample's part of it, without padding.
Outputs = Mapping[str, Sequence[Array]]

#: The uncertainty is half of a confidence interval at this level.
CONFIDENCE = 0.99
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_TOP = 10
#: Among fewer candidates than this for each place, the top ten would stay whatever the model did.
_CANDIDATES_A_PLACE = 4


@dataclass(frozen=True)
class Agreement:
    measure: str
    agreement: float
    uncertainty: float
    #: The largest relative error of a float output: its distance from the reference, over the norm.
    error: float = 0.0
    #: For a ranking: `top` of `among` candidates and, for a reranker, `queries` and `score_shift`.
    #: For the relative error: `centred_error`.
    details: Mapping[str, float] = field(default_factory=dict)

    @property
    def standard_error(self) -> float:
        return self.uncertainty / _Z


def collect(run: Runner, batches: Iterable[Batch], on_batch: Callable[[], None]) -> Outputs:
    """In the order of the samples' dataset, however they were batched."""
    found: dict[str, dict[int, Array]] = defaultdict(dict)
    for batch in batches:
        for name, y in run(batch).items():
            if y.shape[:1] != (len(batch.places),):
                found[name][batch.places[0]] = y
                continue
            is_by_token = batch.real is not None and y.shape[:2] == batch.real.shape
            is_by_token &= y.ndim > 2 or name in SPAN_OUTPUTS or y.dtype.kind != "f"
            for row, place in enumerate(batch.places):
                real = batch.real[row] if batch.real is not None and is_by_token else ...
                found[name][place] = y[row][real]
        on_batch()
    return {name: [parts[at] for at in sorted(parts)] for name, parts in found.items()}


def measure(task: Task, ours: Outputs, reference: Outputs) -> Agreement:
    """That of the output that agrees least."""
    for name, kind in task.kinds.items():
        if kind != "embed":  # neighbours can be compared between vectors of any two widths
            _check_shapes(name, ours[name], reference[name])
    worst = min(
        (_MEASURES[kind](task, name, ours, reference) for name, kind in task.kinds.items()),
        key=lambda each: each.agreement,
    )
    errors = [
        _relative_error(ours[name], reference[name])[0]
        for name in task.kinds
        if reference[name][0].dtype.kind == "f" and ours[name][0].shape == reference[name][0].shape
    ]
    error = max(errors, default=1 - worst.agreement)
    return Agreement(worst.measure, worst.agreement, worst.uncertainty, error, worst.details)


def _check_shapes(name: str, ours: Sequence[Array], reference: Sequence[Array]) -> None:
    for a, b in zip(reference, ours, strict=True):
        if a.shape != b.shape:
            raise TensorError(
                f"for one sample, the output {shown(name)} has the shapes {list(a.shape)} and "
                f"{list(b.shape)} in the two models, so it cannot be compared"
            )


def _same_label(task: Task, name: str, ours: Outputs, reference: Outputs) -> Agreement:
    are_probabilities = all(((y >= 0) & (y <= 1)).all() for y in reference[name])
    threshold = 0.5 if are_probabilities else 0

    def labels(y: Array) -> Array:
        if y.dtype.kind != "f":
            return y.reshape(1, -1)
        rows = np.atleast_2d(y)
        is_a_set = task.kinds[name] == "multi-label" or rows.shape[-1] == 1
        return np.asarray(rows > threshold if is_a_set else rows.argmax(axis=-1)[..., None])

    both = zip(ours[name], reference[name], strict=True)
    same = [(labels(a) == labels(b)).all(axis=-1) for a, b in both]
    named = "same_label_set" if task.kinds[name] == "multi-label" else "same_label"
    return _share(named, [x.sum() for x in same], [x.size for x in same])


def _same_tag(task: Task, name: str, ours: Outputs, reference: Outputs) -> Agreement:
    found, expected = (
        [(y.argmax(axis=-1) if y.dtype.kind == "f" else y).ravel() for y in side[name]]
        for side in (ours, reference)
    )
    tags, counts = np.unique(np.concatenate(expected), return_counts=True)
    outside = tags[counts.argmax()] if task.outside is None else task.outside
    both = zip(found, expected, strict=True)
    same = [(a == b)[(a != outside) | (b != outside)] for a, b in both]
    return _share("same_tag", [x.sum() for x in same], [x.size for x in same])


def _same_span(task: Task, name: str, ours: Outputs, reference: Outputs) -> Agreement:
    def span(starts: Array, ends: Array) -> tuple[int, int]:
        starts, ends = starts.ravel(), ends.ravel()
        end = int((np.maximum.accumulate(starts) + ends).argmax())
        return int(starts[: end + 1].argmax()), end

    found, expected = (map(span, *(side[x] for x in SPAN_OUTPUTS)) for side in (ours, reference))
    same = [a == b for a, b in zip(found, expected, strict=True)]
    return _share("same_span", same, [1] * len(same))


def _same_neighbours(task: Task, name: str, ours: Outputs, reference: Outputs) -> Agreement:
    def cosines(parts: Sequence[Array]) -> Array:
        vectors = np.vstack(parts).astype(np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + SMALLEST_NORMAL
        found = (vectors @ vectors.T).astype(np.float32)
        np.fill_diagonal(found, -np.inf)
        return found

    found, expected = cosines(ours[name]), cosines(reference[name])
    # Neighbours are often mutual, so two samples give about one independent observation.
    return _same_top("same_neighbours", found, expected, {"among": len(found)}, dependence=2)


def _same_ranking(task: Task, name: str, ours: Outputs, reference: Outputs) -> Agreement:
    found, expected = (np.reshape(side[name], (-1, task.documents)) for side in (ours, reference))
    shift = float(np.abs(found - expected).mean())
    details = {"among": task.documents, "queries": len(found), "score_shift": shift}
    return _same_top("same_top_documents", found, expected, details)


def _same_top(
    named: str, ours: Array, reference: Array, details: Mapping[str, float], dependence: float = 1
) -> Agreement:
    top = int(np.clip(reference.shape[1] // _CANDIDATES_A_PLACE, 1, _TOP))
    found, expected = (np.argpartition(-x, top - 1)[:, :top] for x in (ours, reference))
    kept = (found[:, :, None] == expected[:, None, :]).sum(axis=(1, 2))
    kept *= ~np.isnan(ours).any(axis=1)
    share = _share(named, kept.tolist(), [top] * len(kept))
    uncertainty = min(1, share.uncertainty * math.sqrt(dependence))
    return Agreement(named, share.agreement, uncertainty, details={"top": top, **details})


def _closeness(task: Task, name: str, ours: Outputs, reference: Outputs) -> Agreement:
    error, uncertainty = _relative_error(ours[name], reference[name])
    details = {"centred_error": _centred_error(ours[name], reference[name])}
    return Agreement("one_minus_relative_error", max(0, 1 - error), min(1, uncertainty), 0, details)


def _centred_error(ours: Sequence[Array], reference: Sequence[Array]) -> float:
    """Relative to how much the reference varies, as a large constant part hides any error."""
    if len({y.shape[-1:] for y in reference}) > 1:
        return 0
    found, expected = (
        np.concatenate([y.reshape(-1, *y.shape[-1:]) for y in side]) for side in (ours, reference)
    )
    variance = expected.var(axis=0, dtype=np.float64).mean()
    squared = np.square(found - expected, dtype=np.float64).mean()
    return float(np.sqrt(squared / variance)) if variance > 0 and np.isfinite(squared) else 0


def _relative_error(ours: Sequence[Array], reference: Sequence[Array]) -> tuple[float, float]:
    wide = [y.astype(np.float64) for y in reference]
    gaps = np.array([np.square(a - b).sum() for a, b in zip(ours, wide, strict=True)])
    sizes = np.array([np.square(y).sum() for y in wide])
    if not np.isfinite(gaps).all():
        return 1, 0
    if not sizes.any():
        return float(gaps.any()), 0
    ratio, margin = _ratio(gaps, sizes)
    return math.sqrt(ratio), math.sqrt(ratio) - math.sqrt(max(0, ratio - margin))


def _share(named: str, hits: Sequence[int], totals: Sequence[int]) -> Agreement:
    """Each sample has `totals` chances to agree."""
    if not (chances := int(sum(totals))):
        return Agreement(named, 1, 1)
    share, margin = _ratio(np.array(hits, float), np.array(totals, float))
    # Wilson's interval, as few disagreements make the samples' own variance too small.
    pull = _Z**2 / chances
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    wilson = (pull * abs(share - 0.5) + spread) / (1 + pull)
    return Agreement(named, share, min(1, max(margin, wilson)))


def _ratio(parts: Array, wholes: Array) -> tuple[float, float]:
    """The ratio of the sums, and its margin by the delta method, with samples as clusters."""
    ratio, count = float(parts.sum() / wholes.sum()), len(parts)
    if count < 2:
        return ratio, ratio
    deviation = math.sqrt(count / (count - 1)) * np.linalg.norm(parts - ratio * wholes)
    student = _Z * (1 + (_Z**2 + 1) / (4 * (count - 1)))  # the t quantile, to first order
    return ratio, float(student * deviation / wholes.sum())


_MEASURES = {
    "classify": _same_label,
    "multi-label": _same_label,
    "tag": _same_tag,
    "answer": _same_span,
    "embed": _same_neighbours,
    "rerank": _same_ranking,
    "other": _closeness,
}
