"""A float graph with its samples, to be pruned at any sparsity and then recovered."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from sparse8.advice import option
from sparse8.compression.calibration import sensitivity
from sparse8.compression.calibration.objective import Objective
from sparse8.compression.calibration.samples import Samples
from sparse8.compression.chain import DEFAULT_SPARSITY
from sparse8.compression.distill.distillation import Distillation, Recovered
from sparse8.compression.float_graph.graph import FloatGraph, Layers
from sparse8.compression.float_graph.program import Program, Tensors, as_rows
from sparse8.compression.prune import options
from sparse8.compression.prune.allocation import Allocation, Choice, allocate
from sparse8.compression.prune.blocks import sparsity_of
from sparse8.compression.prune.fitting import Fitted, fit
from sparse8.compression.prune.speeds import Block
from sparse8.compression.quantize import quantizing
from sparse8.compression.quantize.quantizing import Quantized
from sparse8.compression.study import ALREADY_PRUNED
from sparse8.errors import LimitError, ParameterError, TensorError, shown
from sparse8.spec import values
from sparse8.spec.float_layer import rows_needed

#: Hears what is being done, and the share of it that is finished.
Progress = Callable[[str, float], None]

#: The fit takes no more rows than these, so its memory does not grow with the samples.
_ROWS_A_FEATURE, _FEWEST_FIT_ROWS, _MOST_FIT_ROWS = 8, 8192, 32_768
_QUANTIZING_ROWS, _CHECKING_ROWS = 2048, 6144
#: Beyond this, the covariance of one layer's inputs would take gigabytes.
_MOST_FEATURES = 16_384
_MOST_MINUTES = 7 * 24 * 60


@dataclass(frozen=True, eq=False)
class Pruned:
    sparsity: float
    choices: dict[str, Choice]
    fitted: Fitted
    recovery: Recovered | None = None


def check_minutes(minutes: object) -> float:
    found = float(values.single(minutes, option("recover"), ParameterError))
    if not 0 <= found <= _MOST_MINUTES:
        raise ParameterError(
            f"{option('recover')} is {shown(minutes)}; it must be 0 to {_MOST_MINUTES} minutes"
        )
    return found


def usual_sparsity(layers: Layers) -> float:
    """A model that came pruned loses nothing more."""
    empty = sum(sparsity_of(x.weight, (1, 1)) * x.weight.size for x in layers.values())
    came_pruned = empty >= ALREADY_PRUNED * sum(x.weight.size for x in layers.values())
    return 0 if came_pruned else DEFAULT_SPARSITY


def rows_in(program: Program, layers: Layers, batch: Tensors) -> int:
    """The most rows that a layer gets from this batch."""
    inputs = {site.input for site in program.sites.values()}
    tensors = program.run(layers, batch, inputs)
    return max(1, *(len(as_rows(tensors[name])) for name in inputs))


class Pruner:
    """With `prunes` off it can only quantize, and spares the time that pruning needs."""

    def __init__(
        self,
        graph: FloatGraph,
        program: Program,
        samples: Samples,
        block: Block | None,
        progress: Progress,
        prunes: bool = True,
    ) -> None:
        self._layers, self._program, self._samples = graph.layers, program, samples
        self._blocks, self._progress = [block] if block else options.BLOCKS, progress
        widest = max(graph.layers.values(), key=lambda layer: layer.in_features)
        if prunes and widest.in_features > _MOST_FEATURES:
            raise LimitError(
                f"the layer {shown(widest.name)} has {widest.in_features:,} input features; "
                f"pruning takes at most {_MOST_FEATURES:,}. {option('sparsity')} 0 only quantizes"
            )
        self._batch_rows = max(rows_in(program, graph.layers, batch) for batch in samples.fit[:3])
        rows = min(max(_FEWEST_FIT_ROWS, _ROWS_A_FEATURE * widest.in_features), _MOST_FIT_ROWS)
        self._batches = self._first(samples.fit, rows if prunes else _QUANTIZING_ROWS)
        self._objective = Objective(program, graph.layers, self._batches)
        tick = self._ticker("Measuring each layer's effect", len(self._batches))
        self._sensitivities = sensitivity.measure(
            program, graph.layers, self._objective, self._batches, tick
        )
        self.rows = max(each.rows for each in self._sensitivities.values())
        if prunes and self.rows < (needed := rows_needed(widest.in_features)):
            raise TensorError(
                f"the samples to fit on give {self.rows:,} rows, such as tokens, that affect the "
                f"output; pruning {widest.in_features:,} input features needs at least {needed:,}, "
                f"and gains from up to {rows:,}"
            )
        #: The layers that the sparsity is a share of.
        self.prunable = options.prunable(graph.layers, self._sensitivities) if prunes else []

    def allocation(self, sparsity: float) -> Allocation:
        return allocate(self._variants, sparsity)

    def at(self, sparsity: float) -> Pruned:
        choices = dict.fromkeys(self._layers, Choice())
        if not sparsity:
            return Pruned(0, choices, Fitted(self._layers, {}))
        choices |= self.allocation(sparsity).choices
        tick = self._ticker(f"Pruning to {sparsity:.0%}", len(self._layers))
        fitted = fit(self._program, self._layers, self._sensitivities, choices, self._batches, tick)
        return Pruned(sparsity, choices, fitted)

    def recovered(self, pruned: Pruned, minutes: float) -> Pruned:
        if not pruned.sparsity or not minutes:
            return pruned
        start = time.monotonic()

        def show(share: float, so_far: Recovered) -> None:
            best, before = math.sqrt(so_far.best), math.sqrt(so_far.before)
            self._progress(
                f"Recovering (Ctrl-C ends it): error {best:.3f}, from {before:.3f}", share
            )

        distillation = Distillation(
            self._program, self._layers, self._objective, self._sensitivities
        )
        result = distillation.run(
            pruned.fitted,
            self._samples.fit,
            self._first(self._samples.held_out, _CHECKING_ROWS),
            lambda: (time.monotonic() - start) / (60 * minutes),
            show,
        )
        return replace(pruned, fitted=replace(pruned.fitted, layers=result.layers), recovery=result)

    def quantized(self, pruned: Pruned, may_level: bool = True) -> dict[str, Quantized]:
        self._progress("Quantizing", 0)
        blocks = {name: each.block for name, each in pruned.choices.items() if each.sparsity}
        batches = self._first(self._batches, _QUANTIZING_ROWS)
        return quantizing.on_samples(
            self._program, pruned.fitted.layers, self._sensitivities, blocks, batches, may_level
        )

    @cached_property
    def _variants(self) -> list[list[options.Variant]]:
        given = self._program, self._layers, self._sensitivities, self.prunable, self._blocks
        tick = self._ticker("Weighing the ways to prune", len(self._layers))
        return options.survey(*given, self._batches, tick)

    def _first(self, batches: Sequence[Tensors], rows: int) -> list[Tensors]:
        return list(batches[: -(-rows // self._batch_rows)])

    def _ticker(self, doing: str, steps: int) -> Callable[[], None]:
        done = count(1)
        self._progress(doing, 0)
        return lambda: self._progress(doing, next(done) / steps)
