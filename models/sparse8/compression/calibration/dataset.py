"""Distinct samples, and batches of them that need little padding."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import overload

import numpy as np

from sparse8.compression.calibration.padding import Arrays, Batch, Padding, Runner, find_padding
from sparse8.errors import TensorError, shown
from sparse8.spec import values
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array

#: More samples than these are never needed, so a random choice of them is used.
MOST_SAMPLES = 100_000
_BATCH_ROWS, _BATCH_SAMPLES = 512, 64
#: This many samples at a time are sorted by length.
_POOL = 1024


@dataclass(frozen=True, eq=False)
class Dataset:
    """Each sample is its inputs by name, without the batch axis and without padding at its end."""

    samples: Sequence[Arrays]
    specs: Sequence[TensorSpec]
    padding: Padding | None = None
    #: False if each sample is a whole call, because its tensors have no batch axis in common.
    has_batch_axis: bool = True

    @classmethod
    def of_arrays(
        cls,
        groups: Sequence[Arrays],
        specs: Sequence[TensorSpec],
        check: Callable[[Arrays], object],
        run: Runner,
    ) -> "Dataset":
        """Each group has an array for each input, with the samples along axis 0."""
        groups = [group for group in map(_counted, groups) if _count(group)]
        for group in groups:
            for start in range(0, _count(group), _POOL):
                check({name: x[start : start + _POOL] for name, x in group.items()})
        heads = [_typed({n: x[:_POOL] for n, x in group.items()}, specs) for group in groups]
        padding = find_padding(heads, specs, run, fixed_batch_size(specs)) if groups else None
        if (total := sum(map(_count, groups))) > MOST_SAMPLES:
            random = np.random.default_rng(0)
            kept = [random.random(_count(group)) < MOST_SAMPLES / total for group in groups]
            groups = [
                {name: x[keep] for name, x in group.items()}
                for group, keep in zip(groups, kept, strict=True)
            ]
        return cls(_distinct(separated(groups, padding)), specs, padding)

    @classmethod
    def of_calls(cls, calls: Iterable[Arrays], specs: Sequence[TensorSpec]) -> "Dataset":
        return cls(_distinct(calls), specs, has_batch_axis=False)

    def distinct(self) -> "Dataset":
        return replace(self, samples=_distinct(self.samples))

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def sizes(self) -> Array:
        """Each sample's count of numbers, which grows as its count of tokens does."""
        return np.array([sum(x.size for x in each.values()) or 1 for each in self.samples])

    @property
    def batch_size(self) -> int | None:
        return fixed_batch_size(self.specs) if self.has_batch_axis else 1

    def example(self, place: int = 0) -> Batch:
        """The smallest batch that holds one sample."""
        return self.batch([place] * (self.batch_size or 1))

    def batch(self, places: Sequence[int]) -> Batch:
        samples = [self.samples[place] for place in places]
        if not self.has_batch_axis:
            batch = Batch(samples[0])
        else:
            batch = Batch({spec.name: self._stacked(samples, spec) for spec in self.specs})
        batch.places = places
        batch.real = self.padding.real(batch) if self.padding else None
        return batch

    def batches(self, places: Array, rows_a_number: float) -> "Batches":
        """Of about equal rows, in a random order. Repeats fill a batch of a fixed size."""
        random, picks = np.random.default_rng(0), []
        step = _POOL * (self.batch_size or 1)
        for start in range(0, len(places), step):
            pools = self._stackable(places[start : start + step])
            some = [pick for pool in pools for pick in self._cut(pool, rows_a_number)]
            picks += [some[at] for at in random.permutation(len(some))]
        return Batches(self, picks)

    def _stackable(self, places: Array) -> Iterator[Array]:
        pads = self.padding.removable if self.padding and self.padding.is_harmless else ()
        by_shape = defaultdict(list)
        for place in places.tolist():
            shapes = (x.shape[name in pads :] for name, x in self.samples[place].items())
            by_shape[tuple(shapes)].append(place)
        return map(np.array, by_shape.values())

    def _cut(self, pool: Array, rows_a_number: float) -> Iterator[list[int]]:
        pool = pool[np.argsort(-self.sizes[pool], kind="stable")]
        while len(pool):
            fitting = _BATCH_ROWS / (rows_a_number * self.sizes[pool[0]])
            count = self.batch_size or int(np.clip(fitting, 1, _BATCH_SAMPLES))
            yield (np.resize(pool, count) if self.batch_size else pool[:count]).tolist()
            pool = pool[count:]

    def _stacked(self, samples: Sequence[Arrays], spec: TensorSpec) -> Array:
        parts = [sample[spec.name] for sample in samples]
        if not self.padding or spec.name not in self.padding.removable:
            return np.array(parts, spec.dtype)
        filler = self.padding.value if spec.name == self.padding.input else 0
        shape = len(parts), max(map(len, parts)), *parts[0].shape[1:]
        stacked = np.full(shape, filler, spec.dtype)
        for row, part in zip(stacked, parts, strict=True):
            row[: len(part)] = part
        return stacked


class Batches(Sequence[Batch]):
    """Stacked when asked for, so that there is no second copy of the samples."""

    def __init__(self, dataset: Dataset, picks: Sequence[Sequence[int]]) -> None:
        self.dataset, self._picks = dataset, picks

    @property
    def sample_count(self) -> int:
        return sum(len(set(pick)) for pick in self._picks)

    @property
    def sizes(self) -> Array:
        """Of its samples, in the order of their dataset."""
        return self.dataset.sizes[sorted({place for pick in self._picks for place in pick})]

    def __len__(self) -> int:
        return len(self._picks)

    @overload
    def __getitem__(self, at: int) -> Batch: ...
    @overload
    def __getitem__(self, at: slice) -> "Batches": ...
    def __getitem__(self, at: int | slice) -> "Batch | Batches":
        if isinstance(at, slice):
            return Batches(self.dataset, self._picks[at])
        return self.dataset.batch(self._picks[at])


def fixed_batch_size(specs: Sequence[TensorSpec]) -> int | None:
    """The only batch size that the graph takes, if it has one."""
    return next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)


def separated(groups: Iterable[Arrays], padding: Padding | None) -> Iterator[Arrays]:
    for group in groups:
        ends = padding.lengths(group) if padding else ()
        for at in range(_count(group)):
            sample = {name: x[at] for name, x in group.items()}
            for name in padding.removable if padding else ():
                sample[name] = sample[name][: ends[at]].copy()  # so that the padded array can go
            yield sample


def _distinct(samples: Iterable[Arrays]) -> list[Arrays]:
    """A repeat that is both fitted on and held out would flatter the result."""
    found: dict[bytes, Arrays] = {}
    for sample in samples:
        content = b"".join(x.tobytes() for x in sample.values())
        found.setdefault(hashlib.blake2b(content, digest_size=12).digest(), sample)
    return list(found.values())


def _count(group: Arrays) -> int:
    return len(next(iter(group.values())))


def _counted(group: Arrays) -> Arrays:
    counts = {name: len(x) if x.ndim else None for name, x in group.items()}
    if len(set(counts.values())) > 1 or None in counts.values():
        listed = ", ".join(f"{shown(name)} has {count or 0}" for name, count in counts.items())
        raise TensorError(f"each input needs the same number of samples, on axis 0; {listed}")
    for name, x in group.items():
        if x.dtype.kind == "f":
            values.require(np.isfinite(x), x, name, "finite", TensorError)
    return group


def _typed(group: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    return {spec.name: group[spec.name].astype(spec.dtype, copy=False) for spec in specs}
