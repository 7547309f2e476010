"""Compresses an ONNX model at any sparsity, and judges it on samples that no fit has seen."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import ModelProto

from sparse8.advice import option, warn
from sparse8.compression.calibration import samples
from sparse8.compression.calibration.samples import Batch, Samples
from sparse8.compression.chain import check_sparsity
from sparse8.compression.evaluate.agreement import Agreement, overall_error
from sparse8.compression.evaluate.judging import Judge, Runner, Speed, runner_of
from sparse8.compression.float_graph.graph import FloatGraph
from sparse8.compression.float_graph.narrowing import narrowed
from sparse8.compression.float_graph.program import Program
from sparse8.compression.float_graph.reading import float_graph
from sparse8.compression.float_graph.rewriting import folded
from sparse8.compression.float_graph.tables import with_small_tables
from sparse8.compression.prune import options
from sparse8.compression.prune.blocks import largest_blocks
from sparse8.compression.prune.speeds import Block
from sparse8.compression.pruner import (
    Progress,
    Pruned,
    Pruner,
    check_minutes,
    rows_in,
    usual_sparsity,
)
from sparse8.compression.quantize import quantizing
from sparse8.compression.quantize.assembly import Definition, assembled, is_chain, runnable
from sparse8.compression.quantize.quantizing import Quantized
from sparse8.compression.study import check_max_error
from sparse8.errors import LimitError, ParameterError, shown
from sparse8.runtime.comparison import sample_inputs
from sparse8.runtime.network.engine import Network
from sparse8.runtime.network.inputs import InputRules
from sparse8.spec.dense import block_shape
from sparse8.spec.values import Array

_MOST_TRIALS = 5
#: The search aims a little below the limit, so that a good guess is its last.
_AIM = 0.98
#: 8-bit tables may add this much error, or this share of the error that is allowed.
_TABLE_ERROR, _TABLE_SHARE, _TABLE_BATCHES = 0.02, 0.25, 4
_CHECKED_AT_ONCE = 1024


@dataclass(frozen=True)
class Request:
    sparsity: float | None = None
    max_error: float | None = None
    #: For recovery.
    minutes: float = 0
    #: None chooses one for each layer.
    block: Block | None = None
    #: Whether the output's format holds only chains.
    needs_chain: bool = False
    #: Whether other sparsities will be tried afterwards.
    sweeps: bool = False

    def __post_init__(self) -> None:
        check_minutes(self.minutes)
        if self.sparsity is not None:
            check_sparsity(self.sparsity)
        if self.max_error is not None:
            check_max_error(self.max_error)
        if self.block is not None:
            block_shape(self.block)


@dataclass(frozen=True, eq=False)
class Result:
    sparsity: float
    definition: Definition
    layers: dict[str, Quantized]
    runner: Runner
    outputs: dict[str, Agreement]
    pruned: Pruned | None = None

    @property
    def error(self) -> float:
        return overall_error(self.outputs)


class Job:
    """Making one checks the model, and `take` the samples. The long work starts after that."""

    def __init__(
        self, model: ModelProto, request: Request, progress: Progress = lambda doing, share: None
    ) -> None:
        self.float_bytes = sum(tensor.ByteSize() for tensor in model.graph.initializer)
        if self.float_bytes >= 2**31 - 2**24:
            raise LimitError(f"the model has {self.float_bytes:,} bytes; it must be under 2 GiB")
        self.judge = Judge(model)
        self.graph = narrowed(folded(float_graph(model)))
        if request.needs_chain and not is_chain(self.graph.model):
            raise ParameterError(
                "the model is no chain, so the output must be .safetensors or .onnx"
            )
        self.inputs = self.graph.outline.inputs
        self._program = Program(self.graph)
        self.request, self._progress = request, progress
        given = request.sparsity
        self._sparsity = usual_sparsity(self.graph.layers) if given is None else given
        self._trimmed: list[str] = []
        self.samples: Samples | None = None

    def take(self, arrays: Batch) -> None:
        """One array for each input, with the samples along axis 0."""
        size = samples.fixed_batch(self.inputs)
        order = samples.distinct(arrays, max(samples.FEWEST_SAMPLES, 2 * (size or 1)))
        free = [x._replace(shape=x.shape and (None, *x.shape[1:])) for x in self.inputs]
        rules = InputRules(free, self.graph.flow)
        for start in range(0, order.max() + 1, _CHECKED_AT_ONCE):
            rules.check({name: x[start : start + _CHECKED_AT_ONCE] for name, x in arrays.items()})
        first = rules.check({name: x[order[: size or 1]] for name, x in arrays.items()})
        self.judge.float_runner(first)
        rows = -(-rows_in(self._program, self.graph.layers, first) // (size or 1))
        self._trimmed = samples.trimmable(arrays, self.inputs, self.judge.float_runner)
        self.samples = samples.split(arrays, self.inputs, order, rows, self._trimmed)

    def run(self) -> Result:
        """What the request asks for."""
        sparsity, max_error, minutes = self._sparsity, self.request.max_error, self.request.minutes
        if self.samples is None and (max_error is not None or minutes):
            needs = option("recover" if minutes else "max_error")
            raise ParameterError(f"{needs} needs samples: give {option('calibration')}")
        if max_error is None and minutes and sparsity:
            return self._result(self.pruner.recovered(self.pruner.at(sparsity), minutes))
        result = self.at(sparsity) if max_error is None else self._sparsest_within(max_error)
        if minutes and not result.sparsity:
            warn(f"nothing is pruned, so there is nothing for {option('recover')} to win back")
        elif minutes:
            return min(result, self.recovered(result, minutes), key=lambda each: each.error)
        return result

    def removed(self, result: Result) -> float:
        """The share of the large layers' weights that are gone, as neurons or as blocks."""
        states = [result.layers[name].state for name in self.prunable]
        kept = sum(x.out_features * x.in_features * (1 - x.sparsity) for x in states)
        return 1 - kept / sum(self.graph.layers[name].weight.size for name in self.prunable)

    def at(self, sparsity: float) -> Result:
        if self.samples is None:
            return self._judged(sparsity, self._by_magnitude(sparsity))
        return self._result(self.pruner.at(sparsity))

    def recovered(self, result: Result, minutes: float) -> Result:
        assert result.pruned
        return self._result(self.pruner.recovered(result.pruned, minutes))

    @cached_property
    def pruner(self) -> Pruner:
        assert self.samples
        given = self.graph, self._program, self.samples, self.request.block, self._progress
        return Pruner(*given, bool(self._sparsity or self.request.max_error or self.request.sweeps))

    @property
    def prunable(self) -> list[str]:
        if self.samples and self.pruner.prunable:
            return self.pruner.prunable
        return options.large(
            {name: x.weight.size for name, x in self.graph.layers.items()}, self.graph.layers
        )

    @cached_property
    def score(self) -> Callable[[Runner], dict[str, Agreement]]:
        return self.judge.scorer(self._held_out)

    def speeds(self, runner: Runner) -> list[Speed]:
        """On one sample of the usual length, and on its batch."""
        self._progress("Timing", 0)
        by_length = sorted(self._held_out, key=lambda batch: next(iter(batch.values())).shape[1:])
        batches = [by_length[len(by_length) // 2]]
        count = len(next(iter(batches[0].values()))) if self.samples else 1
        if count > 1 and not samples.fixed_batch(self.inputs):
            one = {name: x[:1] for name, x in batches[0].items()}
            batches.insert(0, samples.trim(one, self._trimmed))
        return [self.judge.race(runner, batch) for batch in batches]

    @cached_property
    def stored_graph(self) -> FloatGraph:
        """The graph with 8-bit tables, if those cost next to nothing."""
        smaller = with_small_tables(self.graph)
        if not smaller or not self.samples:
            return self.graph
        program, names = Program(smaller), smaller.flow.outputs

        def run(batch: Batch) -> list[Array]:
            return list(map(program.run(smaller.layers, batch, names).__getitem__, names))

        error = overall_error(self.judge.scorer(self.samples.fit[:_TABLE_BATCHES])(run))
        allowed = min(_TABLE_ERROR, _TABLE_SHARE * (self.request.max_error or 1))
        # A copy, so that its constants are not held twice.
        return replace(smaller) if error <= allowed else self.graph

    @cached_property
    def _held_out(self) -> Sequence[Batch]:
        if self.samples:
            return self.samples.held_out
        network = Network(self.graph.outline)
        batch = {spec.dimension(0): 16 for spec in self.inputs if spec.shape and not spec.shape[0]}
        return [sample_inputs(network, sizes=batch)]

    def _result(self, pruned: Pruned) -> Result:
        layers = self.pruner.quantized(pruned, not self.request.needs_chain)
        return replace(self._judged(pruned.sparsity, layers), pruned=pruned)

    def _judged(self, sparsity: float, layers: dict[str, Quantized]) -> Result:
        self._progress("Comparing with the float model", 0)
        definition = assembled(self.stored_graph.model, layers, self.graph.left_out)
        runner = runner_of(runnable(definition))
        return Result(sparsity, definition, layers, runner, self.score(runner))

    def _by_magnitude(self, sparsity: float) -> dict[str, Quantized]:
        found, prunable = {}, self.prunable if sparsity else []
        for name, layer in self.graph.layers.items():
            block = self.request.block or options.BLOCKS[0] if name in prunable else None
            if block:
                layer = replace(
                    layer, weight=layer.weight * largest_blocks(layer.weight, block, sparsity)
                )
            found[name] = Quantized(quantizing.plainly(layer, block))
        return found

    def _sparsest_within(self, max_error: float) -> Result:
        """Each trial corrects the scale of the expected errors, which then give the next."""
        best = self.at(0)
        if not best.error <= max_error:
            raise ParameterError(
                f"{option('max_error')} is {shown(max_error)}; it must be at least "
                f"{best.error:.3g}, the error of quantizing with no pruning"
            )
        floor, scale, low, high = best.error**2, 1.0, 0, 100

        def expected(percent: int) -> float:
            return self.pruner.allocation(percent / 100).error

        for trial in range(_MOST_TRIALS):
            # The last trial must not miss, if all before it have.
            aim = _AIM if low or trial < _MOST_TRIALS - 1 else 0.8
            room = ((aim * max_error) ** 2 - floor) / scale
            percent = low + bisect_left(range(low + 1, high), room, key=expected)
            if percent == low:
                if trial or high - low < 2:
                    break
                percent += 1
            result = self.at(percent / 100)
            if result.error <= max_error:
                best, low = result, percent
            else:
                high = percent
            scale = max(result.error**2 - floor, floor / 100, 1e-12) / (expected(percent) or 1e-12)
        return best
