"""The stages of compression, in order. docs/reference/compression.md gives the method.

1. Hold out samples, and calibrate on the rest.       calibration/
2. Prune, if a target asks for it.                    prune/, search/
3. Distil, if there is time for it.                   distill/
4. Quantize.                                          quantize/
5. Judge against the float model and the floor.       evaluate/
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property, partial

from sparse8.advice import option, warn
from sparse8.compression.calibration import calibration
from sparse8.compression.calibration.calibration import Calibration
from sparse8.compression.calibration.made_up import made_up_split
from sparse8.compression.calibration.padding import Runner
from sparse8.compression.calibration.samples import Samples, prepare
from sparse8.compression.distill.distillation import Distillation, Distilled
from sparse8.compression.evaluate.agreement import Agreement, Outputs
from sparse8.compression.evaluate.evaluator import Evaluator, runner_of
from sparse8.compression.evaluate.wording import sentence
from sparse8.compression.float_model import FloatModel
from sparse8.compression.options import Options
from sparse8.compression.progress import Progress, silent
from sparse8.compression.prune import error_curves, pruner
from sparse8.compression.prune.allocation import Choice
from sparse8.compression.prune.cost_model import BLOCKS, CostModel
from sparse8.compression.prune.layerwise_fit import Fitted
from sparse8.compression.quantize.quantizer import Precision, Quantizer
from sparse8.compression.quantize.smoothing import Quantized
from sparse8.compression.result import Result
from sparse8.compression.search.cascade import joined
from sparse8.compression.search.search import Search
from sparse8.errors import ParameterError, Sparse8Error, shown
from sparse8.runtime import build, cpu_path
from sparse8.spec.model import ModelState

_DISTILLATION_CHECK_ROWS = 6144


class AgreementError(Sparse8Error):
    """No result is as close to the float model as it must be."""

    code = "low_agreement"


class Pipeline:
    """Making one checks the model, the samples and the options. `run` does the long work.

    `needs_chain` says that the result must be a plain chain of layers. `layers_only` says that
    only its layers will be used, so nothing else is changed.
    """

    def __init__(
        self,
        model: FloatModel,
        samples: Samples | None,
        options: Options,
        progress: Progress = silent,
        *,
        needs_chain: bool = False,
        layers_only: bool = False,
        sweeps: bool = False,
    ) -> None:
        self.model, self.samples, self.options, self.progress = model, samples, options, progress
        self._layers, self._needs_chain = model.graph.layers, needs_chain
        self._layers_only = layers_only
        self._prunes = options.prunes or sweeps
        #: Whether one sparsity is spread over the layers by their sensitivity.
        self._spreads = len(self._layers) > 1 and len(options.sparsity) < 2 and bool(samples)
        self._spreads &= not model.is_picked or (options.searches and not options.max_error)
        self._excluded = _matching(options.exclude, list(self._layers))
        self._check_options()

        if samples:
            rows_in = partial(calibration.rows_in, model.program, self._layers)
            fit_rows = math.inf if options.recover else self._fit_rows
            self.split, self.task = prepare(
                model.interface, samples, options.task, rows_in, fit_rows
            )
        else:
            self.split, self.task = made_up_split(model, options.task)
        self.evaluator = Evaluator(model.run, self.split.held_out, self.task, progress)
        smooths = not (needs_chain or model.is_picked or options.static)
        self._quantizer = Quantizer(
            model,
            self.split,
            options,
            Precision(smooths, beyond_layers=not layers_only),
            packs=not layers_only,
            calibration=lambda: self._calibration,
            progress=progress,
        )

    def run(self) -> Result:
        options = self.options
        if options.sparsity:
            result = self.at(options.sparsity)
        else:
            result = self._unpruned_above_the_floor()
            if options.searches:
                result = self._search.quickest(result, may_prune=bool(self._candidates))
        if options.recover and (before := result.cascade):
            trained = self.distilled(before.pruned, options.recover)
            result = joined(self._search.cascade(trained, before.unpruned))
        elif options.recover and result.is_pruned:
            result = self.distilled(result, options.recover)
        elif options.recover:
            warn(f"nothing is pruned, so there is nothing for {option('recover')} to win back")
        if not self._meets_the_floor(result):
            raise self._below_the_floor(result)
        return result

    def at(self, sparsity: Sequence[float]) -> Result:
        """Pruned to one sparsity, or to one for each layer, and quantized."""
        spreads = self._spreads and sparsity[0]
        allocation = self._pruner.allocation(sparsity[0]) if spreads else None
        choices = self._choices(sparsity) | (allocation.choices if allocation else {})
        if not any(sparsity):
            fitted = Fitted(self._layers, self.model.program)
        elif self.samples:
            self.model.free_memory()
            fitted = self._pruner.fit(choices, f"Pruning to {max(sparsity):.0%}", allocation)
            self.model.free_memory()
        else:
            fitted = Fitted(pruner.by_magnitude(self._layers, choices), self.model.program)
        return replace(self._quantized(choices, fitted), target=max(sparsity))

    def distilled(self, result: Result, minutes: float) -> Result:
        given, start = self._calibration, time.monotonic()

        def show(share: float, so_far: Distilled) -> None:
            self.progress("Recovering by distillation (Ctrl-C ends it early)", share)

        outcome = Distillation(
            given.program, given.layers, given.objective, given.sensitivities
        ).run(
            result.fitted,
            self.split.fit,
            given.first(self.split.held_out, _DISTILLATION_CHECK_ROWS),
            lambda: (time.monotonic() - start) / (60 * minutes),
            show,
        )
        trained = self._quantized(result.choices, replace(result.fitted, layers=outcome.layers))
        trained = replace(trained, distilled=outcome)
        # Training lowers the error, but a count of labels may still move the other way by chance.
        loss = self._search.loss
        is_lost = self.options.searches and loss(trained.agreement) > max(1, loss(result.agreement))
        return (
            replace(result, distilled=replace(outcome, best=outcome.before)) if is_lost else trained
        )

    def runner(self, state: ModelState) -> Runner:
        return runner_of(build(state), self.model.graph.outputs[0])

    @property
    def counted(self) -> list[str]:
        """The layers that a sparsity is a share of."""
        candidates = self._candidates
        if self._spreads and self._prunes:
            return self._pruner.prunable
        if self.model.is_picked or len(self.options.sparsity) > 1:
            return candidates
        sizes = {name: self._layers[name].weight.size for name in candidates}
        return error_curves.large(sizes, self._layers)

    # Pruning

    def _choices(self, sparsity: Sequence[float]) -> dict[str, Choice]:
        block = self.options.block or BLOCKS[0]
        choices = dict.fromkeys(self._layers, Choice(block))
        if len(sparsity) > 1:
            shares = dict(zip(self._layers, sparsity, strict=True))
            return choices | {name: Choice(block, shares[name]) for name in self._candidates}
        if self._spreads:  # the allocation sets them
            return choices
        return choices | dict.fromkeys(self.counted, Choice(block, sparsity[0]))

    @cached_property
    def _search(self) -> Search:
        return Search(
            self.options,
            lambda percent: self.at([percent / 100]),
            (lambda: self._pruner) if self._spreads else None,
            self.evaluator,
            self.split.held_out.sizes,
        )

    @property
    def _candidates(self) -> list[str]:
        """The layers that may be pruned."""
        floats = self._quantizer.precision.float_layers
        return [name for name in self._unshared if name not in floats]

    @property
    def _unshared(self) -> list[str]:
        """Those that are not excluded and run once. One that runs more is only quantized."""
        uses = self.model.program.uses
        return [x for x in self._layers if x not in self._excluded and len(uses[x]) == 1]

    @property
    def _fit_rows(self) -> int:
        return (
            calibration.pruning_rows(self._layers) if self._prunes else calibration.QUANTIZING_ROWS
        )

    @cached_property
    def _calibration(self) -> Calibration:
        self.model.free_memory()
        # A classifier has one row of scores for each sample: too few to favour some of them.
        is_tagger = set(self.task.kinds.values()) == {"tag"}
        keeps_labels = self._prunes and is_tagger and not self.options.max_error
        model = self.model.program, self._layers
        return Calibration(*model, self.split.fit, self._fit_rows, self.progress, keeps_labels)

    @cached_property
    def _pruner(self) -> pruner.Pruner:
        fit, held_out = self.split.fit.sample_count, self.split.held_out.sample_count
        share = 0 if self.task.documents else held_out / (fit + held_out)
        blocks = [self.options.block] if self.options.block else BLOCKS
        menu = error_curves.Menu(blocks, CostModel(self.options.target or cpu_path()))
        graph = None if self._layers_only else self.model.graph
        return pruner.Pruner(self._calibration, self._candidates, menu, graph, share, self.progress)

    # Quantizing

    def _quantized(self, choices: Mapping[str, Choice], fitted: Fitted) -> Result:
        keeps_block = self.model.is_picked or len(self._layers) == 1
        blocks = {name: it.block for name, it in choices.items() if it.sparsity or keeps_block}
        state, layers = self._quantizer.quantize(fitted, blocks)
        precision = self._quantizer.precision
        return Result(state, layers, precision, choices, fitted, self._removed(layers), self._judge)

    def _removed(self, layers: Mapping[str, Quantized]) -> float:
        """Of the counted layers, and of those that were kept from pruning."""
        spared = self._layers.keys() - self._candidates
        sizes = {n: x.weight.size for n, x in self._layers.items() if n in {*self.counted, *spared}}
        states = {name: layers[name].state for name in sizes if name in layers}
        kept = {n: x.out_features * x.in_features * (1 - x.sparsity) for n, x in states.items()}
        return max(0, 1 - sum((sizes | kept).values()) / sum(sizes.values()))

    def _unpruned_above_the_floor(self) -> Result:
        """Plain int8 if that is close enough. Else the layers that lose most stay in float."""
        result = self.at([0])
        if self._meets_the_floor(result) or self._needs_chain or self.options.static:
            return result
        for precision in self._quantizer.higher_precisions():
            self._quantizer.precision = precision
            if self._meets_the_floor(result := self.at([0])):
                break
        return result

    # Judging

    def _judge(self, state: ModelState) -> tuple[Outputs, Agreement]:
        return self.evaluator.judged(self.runner(state), "Comparing with the float model")

    def _meets_the_floor(self, result: Result) -> bool:
        if (floor := self.options.floor) is None:
            return True
        if result.is_pruned and result.agreement.uncertainty >= 1:
            return False  # nothing was measured, as when a tagger marks no token
        # Inputs that are not the user's can only show that a result is clearly below it.
        benefit = 0 if self.samples else result.agreement.uncertainty
        return result.agreement.agreement + benefit >= floor

    def _below_the_floor(self, result: Result) -> AgreementError:
        if result.is_pruned:
            advice = f"Leave out {option('sparsity')}, to find the most that this model can lose"
        elif self.options.static:
            advice = (
                f"Leave out {option('static')}, as one fixed scale for each layer is too coarse"
            )
        elif self._needs_chain:
            advice = "8 bits are too few for a plain chain; only a network can keep layers in float"
        else:
            advice = "8 bits are too few for this model"
        if not self.options.sparsity:
            advice += f". To take the result as it is, give {option('sparsity')} 0"
        return AgreementError(
            f"the agreement is below the floor of {self.options.floor:g}: "
            f"{sentence(result.agreement)}. {advice}"
        )

    def _check_options(self) -> None:
        options, count = self.options, len(self._layers)
        if self._needs_chain and not self.model.graph.is_chain:
            raise ParameterError(
                "the model is no chain, so the output must be .safetensors or .onnx"
            )
        if len(options.sparsity) not in (0, 1, count):
            raise ParameterError(
                f"{option('sparsity')} is given {len(options.sparsity)} times for {count} "
                f"layer{'s' * (count > 1)}; give it once, or once for each layer"
            )
        if self._prunes and not self._unshared:
            raise ParameterError(
                "every layer is excluded or runs more than once; none can be pruned"
            )
        if self.samples:
            if self._prunes:
                pruner.check_widths(self._layers)
            return
        needs = {
            "min_agreement": options.min_agreement,
            "recover": options.recover,
            "static": options.static,
            "max_error": options.max_error and not self.model.is_picked,
            "sparsity": any(options.sparsity) and self.model.tokenize,
        }
        if name := next((name for name, given in needs.items() if given), None):
            source = option("text" if self.model.tokenize else "calibration")
            raise ParameterError(f"{option(name)} needs samples: give {source}")


def _matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    """A pattern matches whole dotted parts of a name, and may have `*` and `?`."""
    found = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ParameterError(
                f"{option('exclude')} is {shown(pattern)}, which matches no layer; "
                f"they have names such as {shown(names[0])}"
            )
        found |= matches
    return found
