"""Sample inputs in batches: some to fit on, and others to judge on."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from sparse8.errors import TensorError, shown
from sparse8.spec import values
from sparse8.spec.network import TensorSpec
from sparse8.spec.values import Array

Batch = dict[str, Array]

FEWEST_SAMPLES = 20
_HELD_OUT_EVERY, _MOST_HELD_OUT, _MOST_HELD_OUT_ROWS = 5, 1000, 32_768
_BATCH_ROWS, _BATCH_SAMPLES = 512, 64
#: This many samples at a time are sorted by length, so that batches need little padding.
_POOL = 1024
_MASK = re.compile(r"(.*attention_|input_|attn_)?mask(:0)?", re.I)


def is_mask(name: str) -> bool:
    return bool(_MASK.fullmatch(name))


def mask_of(batch: Mapping[str, Array]) -> Array | None:
    """Which tokens are real, if an input says so."""
    masks = (x for name, x in batch.items() if is_mask(name) and x.ndim == 2)
    return next((x != 0 for x in masks if (x[:, 0] == 1).any() or (x[:, -1] == 1).any()), None)


def without_padding(x: Array, batch: Mapping[str, Array]) -> Array:
    """`x` with zeros for padding tokens, if it has a vector for each token."""
    mask = mask_of(batch)
    return x * mask[..., None] if mask is not None and x.shape[:-1] == mask.shape else x


@dataclass(frozen=True)
class Samples:
    fit: Sequence[Batch]
    held_out: Sequence[Batch]
    fit_count: int
    held_out_count: int


class _Batches(Sequence[Batch]):
    """Cut from the arrays when asked for, so that there is no second copy of them."""

    def __init__(
        self, arrays: Batch, specs: Sequence[TensorSpec], picks: list[Array], trimmed: Sequence[str]
    ) -> None:
        self._arrays, self._specs, self._picks, self._trimmed = arrays, specs, picks, trimmed

    def __len__(self) -> int:
        return len(self._picks)

    @overload
    def __getitem__(self, at: int) -> Batch: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Batch]: ...
    def __getitem__(self, at: int | slice) -> Batch | Sequence[Batch]:
        if isinstance(at, slice):
            return _Batches(self._arrays, self._specs, self._picks[at], self._trimmed)
        batch = {x.name: self._arrays[x.name][self._picks[at]].astype(x.dtype) for x in self._specs}
        return trim(batch, self._trimmed)


def trim(batch: Batch, names: Sequence[str]) -> Batch:
    """These inputs, without the last tokens that are padding in every sample."""
    mask = mask_of(batch)
    if mask is None:
        return batch
    end = int(_lengths(mask).max())
    return batch | {name: np.ascontiguousarray(batch[name][:, :end]) for name in names}


def trimmable(
    arrays: Batch, specs: Sequence[TensorSpec], run: Callable[[Batch], Sequence[Array]]
) -> list[str]:
    """The inputs that have the mask's length, if the model gives the same without the padding."""
    mask = mask_of(arrays)
    if mask is None:
        return []
    alike = [spec for spec in specs if arrays[spec.name].shape[:2] == mask.shape]
    if any(spec.shape and spec.shape[1] for spec in alike):
        return []
    names, shortest = [spec.name for spec in alike], int(_lengths(mask).argmin())
    batch = _Batches(arrays, specs, [np.full(fixed_batch(specs) or 1, shortest)], [])[0]
    try:
        outputs = list(zip(run(batch), run(trim(batch, names)), strict=True))
    except TensorError:
        return []
    for padded, short in outputs:
        part = padded[tuple(map(slice, short.shape))].astype(np.float64)
        if part.shape != short.shape or np.linalg.norm(part - short) > 1e-3 * np.linalg.norm(part):
            return []
    return names


def fixed_batch(specs: Sequence[TensorSpec]) -> int | None:
    """The only batch size that the graph takes, if it has one."""
    return next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)


def distinct(arrays: Batch, fewest: int) -> Array:
    """The first place of each sample, in a random order. Repeats would leak into the judging."""
    counts = {name: len(x) if x.ndim else 0 for name, x in arrays.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{shown(name)} has {count}" for name, count in counts.items())
        raise TensorError(f"each input needs the same number of samples, on axis 0; {listed}")
    for name, x in arrays.items():
        if x.dtype.kind == "f":
            values.require(np.isfinite(x), x, name, "finite", TensorError)
    places: dict[bytes, int] = {}
    for at in range(max(counts.values())):
        digest = hashlib.blake2b(b"".join(x[at].tobytes() for x in arrays.values()), digest_size=12)
        places.setdefault(digest.digest(), at)
    if len(places) < fewest:
        raise TensorError(
            f"there are {len(places)} distinct samples; at least {fewest} are needed, and several "
            "hundred are better"
        )
    return np.random.default_rng(0).permutation(list(places.values()))


def split(
    arrays: Batch,
    specs: Sequence[TensorSpec],
    order: Array,
    rows_a_sample: int,
    trimmed: Sequence[str],
) -> Samples:
    mask, size = mask_of(arrays), fixed_batch(specs)
    rows = (
        _lengths(mask) if mask is not None and trimmed else np.full(order.max() + 1, rows_a_sample)
    )
    affordable = max(FEWEST_SAMPLES, int(_MOST_HELD_OUT_ROWS / rows[order].mean()))
    held = max(size or 1, min(len(order) // _HELD_OUT_EVERY, _MOST_HELD_OUT, affordable))
    parts = [list(_grouped(part, rows, size)) for part in (order[held:], order[:held])]
    fit, held_out = (_Batches(arrays, specs, picks, trimmed) for picks in parts)
    fit_count, held_out_count = (sum(map(len, picks)) for picks in parts)
    return Samples(fit, held_out, fit_count, held_out_count)


def split_batches(batches: Sequence[Batch]) -> Samples:
    """For batches that must stay as they are. It counts batches."""
    order = np.random.default_rng(0).permutation(len(batches))
    held = min(max(1, len(batches) // _HELD_OUT_EVERY), _BATCH_SAMPLES)
    shuffled = [batches[at] for at in order]
    return Samples(shuffled[held:], shuffled[:held], len(batches) - held, held)


def _lengths(mask: Array) -> Array:
    return np.asarray(mask.shape[1] - mask[:, ::-1].argmax(axis=1))


def _grouped(order: Array, rows: Array, size: int | None) -> Iterator[Array]:
    random = np.random.default_rng(0)
    step = _POOL * (size or 1)
    for start in range(0, len(order), step):
        pool = order[start : start + step]
        pool, picks = pool[np.argsort(-rows[pool], kind="stable")], []
        while len(pool) >= (size or 1):
            count = size or int(np.clip(_BATCH_ROWS // rows[pool[0]], 1, _BATCH_SAMPLES))
            picks.append(pool[:count])
            pool = pool[count:]
        yield from (picks[at] for at in random.permutation(len(picks)))
