"""Divides the samples into those to fit on and those to judge on."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparse8.compression.calibration.dataset import Batches, Dataset
from sparse8.errors import TensorError
from sparse8.spec.values import Array

FEWEST_SAMPLES = 16
#: A fifth is held out. More is, up to half, where the fit has no use for it.
LEAST_SHARE, MOST_SHARE = 0.2, 0.5
_RUNS = 200
#: Two samples of this many rows are enough.
_LONG_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class Split:
    fit: Batches
    held_out: Batches
    #: Without the user's samples, a result is judged on random inputs or on stand-in text.
    origin: Literal["samples", "random", "stand-in"] = "samples"


def require_samples(count: int, needed: int = FEWEST_SAMPLES) -> None:
    if count < needed:
        raise TensorError(
            f"there are {count} distinct samples; at least {needed} are needed, and a few "
            "thousand are better"
        )


def split(dataset: Dataset, rows_a_number: float, fit_rows: float, most_held_out: int) -> Split:
    """`fit_rows` is how many rows the fit can use."""
    count, batch_size = len(dataset), dataset.batch_size or 1
    rows_a_sample = rows_a_number * dataset.sizes.mean()
    are_long = rows_a_sample >= _LONG_SAMPLE_ROWS or not dataset.has_batch_axis
    require_samples(count, max(2 if are_long else FEWEST_SAMPLES, 2 * batch_size))
    spare = count - fit_rows / rows_a_sample
    wanted = np.clip(spare, LEAST_SHARE * count, MOST_SHARE * count)
    held = max(batch_size, min(math.floor(wanted), most_held_out))
    order = _shuffled(dataset)
    fit, held_out = np.random.default_rng(0).permutation(order[held:]), order[:held]
    return Split(dataset.batches(fit, rows_a_number), dataset.batches(held_out, rows_a_number))


def _shuffled(dataset: Dataset) -> Array:
    """Neighbouring rows are often alike, as a sentence's tokens are, so they stay together."""
    first, *others = dataset.samples[0].values()
    are_rows = not others and first.ndim == 1 and first.dtype.kind == "f"
    runs = min(_RUNS, len(dataset)) if are_rows else len(dataset)
    rank = np.random.default_rng(0).permutation(runs)
    return np.argsort(rank[np.arange(len(dataset)) * runs // len(dataset)], kind="stable")
