"""Which tokens of a batch are padding. The model's behaviour tells, and never an input's name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparse8.errors import TensorError
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array

Arrays = dict[str, Array]
#: A model, from inputs by name to outputs by name.
Runner = Callable[[Arrays], Arrays]

_TRIED_SAMPLES = 4
#: Outputs that differ by less than this share of their norm are the same but for rounding.
_SAME = 1e-4


class Batch(Arrays):
    """A model's inputs for some samples."""

    #: For each sample and token, whether it is real. None if nothing is padding.
    real: Array | None = None
    #: Where each sample is in its dataset.
    places: Sequence[int] = (0,)


@dataclass(frozen=True)
class Padding:
    #: The input that marks padding, and its value there.
    input: str
    value: Any
    #: The inputs from whose ends padding can be cut without changing the answers.
    removable: tuple[str, ...] = ()
    #: False if padding changes the answers, so that only samples of one length can share a batch.
    is_harmless: bool = True

    def real(self, arrays: Mapping[str, Array]) -> Array:
        marks = arrays[self.input]
        return np.asarray(marks.reshape(len(marks), -1) != self.value)

    def lengths(self, arrays: Mapping[str, Array]) -> Array:
        """Up to each sample's last real token."""
        real = self.real(arrays)
        return np.asarray(real.shape[1] - real[:, ::-1].argmax(axis=1))


def without_padding(x: Array, batch: Mapping[str, Array]) -> Array:
    """`x` with zeros for padding tokens, if it has a vector for each token."""
    real = batch.real if isinstance(batch, Batch) else None
    return x * real[..., None] if real is not None and x.shape[:-1] == real.shape else x


def find_padding(
    groups: Sequence[Arrays], specs: Sequence[TensorSpec], run: Runner, batch_size: int | None
) -> Padding | None:
    """Padding is where a mask has one of its two values, and the content there has no effect.

    With no mask, it is a token id that ends samples and can be cut off.
    """
    for arrays, padding in _candidates(groups, batch_size):
        real = padding.real(arrays)
        alike = [spec for spec in specs if arrays[spec.name].shape[:2] == real.shape]
        is_mask = _is_mask(arrays[padding.input])
        try:
            if is_mask and not _hides_content(arrays, real, padding.input, run):
                continue
        except TensorError:
            continue
        is_free = all(not spec.shape or spec.shape[1] is None for spec in alike)
        cutting = replace(padding, removable=tuple(spec.name for spec in alike))
        if is_free and padding.input in cutting.removable and _can_cut(arrays, cutting, run):
            return cutting
        if is_mask:
            return padding
    return None


def _is_mask(x: Array) -> bool:
    return len(np.unique(x)) == 2


def _candidates(
    groups: Sequence[Arrays], batch_size: int | None
) -> Iterator[tuple[Arrays, Padding]]:
    """Each with a few samples that would have both real tokens and padding. Masks come first."""
    marks: list[tuple[Arrays, Padding]] = []
    ids: list[tuple[Arrays, Padding]] = []
    for name, first in groups[0].items():
        if first.ndim < 2 or first[0].size != first.shape[-1] or first.shape[-1] < 2:
            continue
        if group := next((each for each in groups if _is_mask(each[name])), None):
            marks += [(group, Padding(name, value)) for value in np.unique(group[name])]
        elif first.dtype.kind in "iu" and first.ndim == 2:
            group = max(groups, key=lambda each: int((np.diff(each[name][:, -2:]) == 0).sum()))
            last = group[name][:, -2:]
            if len(repeated := last[last[:, 0] == last[:, -1], 0]):
                found, counts = np.unique(repeated, return_counts=True)
                ids.append((group, Padding(name, found[counts.argmax()])))
    for group, padding in *marks, *ids:
        real = padding.real(group)
        mixed = np.flatnonzero(real.any(axis=1) & ~real.all(axis=1))
        if len(mixed):
            shortest = mixed[np.argsort(real[mixed].sum(axis=1), kind="stable")]
            rows = np.resize(shortest, batch_size or _TRIED_SAMPLES)
            yield {name: x[rows] for name, x in group.items()}, padding


def _hides_content(arrays: Arrays, real: Array, mask: str, run: Runner) -> bool:
    before = run(arrays)

    def effect(where: Array) -> tuple[bool, bool]:
        """Whether new content there changes the outputs elsewhere, and anywhere."""
        changed = dict(arrays)
        for name, x in arrays.items():
            if name != mask and x.shape[:2] == real.shape and len(np.unique(x)) > 2:
                changed[name] = x.copy()
                changed[name][where] = np.resize(x[~where][::-1], x[where].shape)
        outputs = [(y, before[name]) for name, y in run(changed).items()]
        elsewhere = [
            (y[~where], old[~where]) if y.shape[:2] == real.shape else (y, old)
            for y, old in outputs
        ]
        return not _are_same(elsewhere), not _are_same(outputs)

    (leaks, shows), (real_spreads, real_shows) = effect(~real), effect(real)
    # Where tokens never meet, only a mask that blanks its own tokens' outputs marks padding.
    return not leaks and (real_spreads or (real_shows and not shows))


def _can_cut(arrays: Arrays, padding: Padding, run: Runner) -> bool:
    end = int(padding.lengths(arrays).max())
    short = arrays | {
        name: np.ascontiguousarray(arrays[name][:, :end]) for name in padding.removable
    }
    # One more column than the longest sample needs, or the same arrays would be compared.
    longer = short | {
        name: np.pad(
            short[name],
            [(0, int(axis == 1)) for axis in range(short[name].ndim)],
            constant_values=padding.value if name == padding.input else 0,
        )
        for name in padding.removable
    }
    is_cut = end < arrays[padding.input].shape[1]
    try:
        padded, cut = run(arrays if is_cut else longer), run(short)
    except TensorError:
        return False
    parts = [(padded[name][tuple(map(slice, y.shape))], y) for name, y in cut.items()]
    return all(part.shape == y.shape for part, y in parts) and _are_same(parts)


def _are_same(outputs: Sequence[tuple[Array, Array]]) -> bool:
    wide = [(a.astype(np.float64), b.astype(np.float64)) for a, b in outputs]
    return all(np.linalg.norm(a - b) <= _SAME * np.linalg.norm(b) for a, b in wide)
