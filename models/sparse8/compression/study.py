"""What compression cost and what it bought: error on held-out rows, size and speed."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparse8.advice import option, warn
from sparse8.compression.chain import DEFAULT_SPARSITY, Compressed, Compressor, quantize_weights
from sparse8.compression.prune.blocks import sparsity_of
from sparse8.errors import ParameterError, shown
from sparse8.runtime.csr import CsrMatrix
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.model import Model
from sparse8.runtime.quantization import dequantize
from sparse8.spec.float_layer import (
    FloatLayer,
    calibration_rows,
    distinct_rows,
    require_rows,
    rows_needed,
)
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

BATCHES = (1, 64)
RANDOM_ROWS = 256
RUNS, HELD_OUT_EVERY = 20, 5
TIMING_SECONDS = 0.1
MOSTLY_ERROR = 0.5
ALREADY_PRUNED = 0.25  # a few dead channels leave fewer empty blocks than this


@dataclass(frozen=True)
class Errors:
    """Distances between outputs, each as a share of the float output's norm."""

    pruning: float
    quantizing: float
    total: float


@dataclass(frozen=True)
class Timing:
    batch: int
    seconds: float
    unpruned_seconds: float


@dataclass(frozen=True, eq=False)
class Trial:
    """A compressed chain, and its errors up to and including each layer."""

    states: list[LayerState]
    model: Model
    errors: list[Errors]


class Study:
    """Compress a chain at any sparsity, and judge it on rows that the fit never saw.

    With no samples it is judged on random normal rows. `progress` hears the sparsities being
    tried and the share of that work done.
    """

    def __init__(
        self,
        layers: Sequence[FloatLayer],
        block: Any,
        samples: Any = None,
        static: bool = False,
        progress: Callable[[Sequence[float], float], None] = lambda sparsities, share: None,
    ) -> None:
        if samples is None:
            shape = RANDOM_ROWS, layers[0].in_features
            fit, held_out = None, np.random.default_rng(0).standard_normal(shape, np.float32)
        else:
            widest = max(layer.in_features for layer in layers)
            fit, held_out = hold_out(calibration_rows(samples, layers[0]), widest)
        self.compressor = Compressor(layers, block, fit, static)
        self.held_out = held_out
        self._progress = progress

    def choose(self, sparsities: Sequence[float], max_error: float | None) -> Trial:
        """One sparsity, or one a layer. With none, layers that came pruned lose nothing more."""
        trial = self._chosen(sparsities, max_error)
        if (error := trial.errors[-1].total) >= MOSTLY_ERROR:
            samples = f", or give {option('calibration')}" * (self.compressor.rows is None)
            warn(
                f"the result is mostly error: its output is {error:.0%} off the float model's. "
                f"Lower {option('sparsity')}{samples}"
            )
        return trial

    def _chosen(self, sparsities: Sequence[float], max_error: float | None) -> Trial:
        layers = len(self.compressor.layers)
        if max_error is not None:
            return self.sparsest_within(max_error)
        if len(sparsities) not in (0, 1, layers):
            raise ParameterError(
                f"{option('sparsity')} is given {len(sparsities)} times for {layers} "
                f"layer{'s' * (layers > 1)}; give it once, or once for each layer"
            )
        if sparsities:
            return self.trial([*sparsities] * (layers // len(sparsities)))
        found = (
            sparsity_of(layer.weight, self.compressor.block) for layer in self.compressor.layers
        )
        return self.trial([0 if share >= ALREADY_PRUNED else DEFAULT_SPARSITY for share in found])

    def trial(self, sparsities: Sequence[float]) -> Trial:
        done = self.compressor.compress(sparsities, lambda share: self._progress(sparsities, share))
        model = Model(map(SparseLinear, done.states))
        return Trial(done.states, model, self._errors(done, model))

    def uniform_trial(self, sparsity: float) -> Trial:
        return self.trial([sparsity] * len(self.compressor.layers))

    def sparsest_within(self, max_error: float) -> Trial:
        """Bisect the whole percentages for the last one whose error is at most `max_error`."""
        check_max_error(max_error)
        best = self.uniform_trial(0)
        if best.errors[-1].total > max_error:
            raise ParameterError(
                f"{option('max_error')} is {shown(max_error)}; it must be at least "
                f"{best.errors[-1].total:.3g}, the error of quantizing with no pruning"
            )

        def too_sparse(percent: int) -> bool:
            nonlocal best
            trial = self.uniform_trial(percent / 100)
            if trial.errors[-1].total > max_error:
                return True
            best = trial
            return False

        bisect_left(range(1, 100), True, key=too_sparse)
        return best

    def times(self, model: Model) -> list[list[Timing]]:
        """Each layer's speed at each of `BATCHES`."""
        x = np.resize(self.held_out, (max(BATCHES), model.in_features))
        times = []
        for original, layer in zip(self.compressor.layers, model.layers, strict=True):
            pair = layer, _unpruned(original, layer)
            times.append([_race(pair, x[:batch]) for batch in BATCHES])
            x = layer(x)
        return times

    def _errors(self, done: Compressed, model: Model) -> list[Errors]:
        exact = pruned = self.held_out
        errors = []
        for index, layer in enumerate(done.pruned):
            exact = self.compressor.layers[index](exact)
            product = CsrMatrix.from_dense(layer.weight).matmul(np.ascontiguousarray(pruned.T))
            pruned = layer.finish(product.T)
            served = _served(Model(model.layers[: index + 1]), self.held_out)
            gaps = pruned - exact, served - pruned, served - exact
            errors.append(Errors(*(_norm(gap) / (_norm(exact) or 1) for gap in gaps)))
        return errors


def check_max_error(max_error: float) -> None:
    if not 0 < max_error < 1:
        raise ParameterError(
            f"{option('max_error')} is {shown(max_error)}; "
            "it must be above 0 and below 1, such as 0.1"
        )


def hold_out(rows: Array, widest: int) -> tuple[Array, Array]:
    """Split the distinct rows, four to one, into those to fit and those to judge on.

    Neighbours are often alike (tokens of a sentence), so whole runs are held out. Files are
    often sorted, so the runs are spread through them.
    """
    distinct = distinct_rows(rows)
    spare = HELD_OUT_EVERY / (HELD_OUT_EVERY - 1)
    needed = RUNS * math.ceil(rows_needed(widest) * spare / RUNS)
    require_rows(len(distinct), needed, widest)
    run = np.arange(len(distinct)) * RUNS // len(distinct)
    held = run % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
    return rows[distinct[~held]], rows[distinct[held]]


def _served(model: Model, x: Array) -> Array:
    """The model's output, rounded to 8 bits where it stores an output pair."""
    pair = model.layers[-1].defaults.qparams("output")
    return dequantize(model(x, output_datatype="UINT8"), *pair) if pair else model(x)


def _norm(array: Array) -> float:
    return math.sqrt(np.einsum("rk,rk->", array, array, dtype=np.float64))


def _unpruned(original: FloatLayer, like: SparseLinear) -> SparseLinear:
    """The int8 layer with every block present, even if it came already pruned."""
    weight, scales = quantize_weights(original.weight)
    weight[weight == 0] = 1
    return SparseLinear.from_dense(
        weight, scales, bias=original.bias, block=like.block, **like.defaults._asdict()
    )


def _race(pair: tuple[SparseLinear, SparseLinear], x: Array) -> Timing:
    """Each layer's best time. They take turns, so that a busy machine slows both alike."""
    for layer in pair:
        layer(x)  # the first call may compile
    best = [math.inf, math.inf]
    deadline = time.perf_counter() + TIMING_SECONDS
    while math.inf in best or time.perf_counter() < deadline:
        for index in (0, 0, 0, 1, 1, 1):  # in threes, so that each finds its weights in cache
            start = time.perf_counter()
            pair[index](x)
            best[index] = min(best[index], time.perf_counter() - start)
    return Timing(len(x), *best)
