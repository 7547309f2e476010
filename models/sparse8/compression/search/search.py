"""The quickest model that keeps `min_agreement` and `max_error`: pruned, a cascade, or neither."""

from bisect import bisect_left
from collections.abc import Callable

from sparse8.advice import option
from sparse8.compression.evaluate.agreement import Agreement
from sparse8.compression.evaluate.evaluator import Evaluator
from sparse8.compression.options import Options
from sparse8.compression.prune.pruner import Pruner
from sparse8.compression.result import Cascade, Result
from sparse8.compression.search import trials
from sparse8.compression.search.cascade import can_cascade, fewest_close_calls, joined
from sparse8.errors import ParameterError, shown
from sparse8.spec.values import Array

#: A search takes up to this many trials, or more for a model whose trials are quick.
_TRIALS, _QUICK_TRIALS, _QUICK_WEIGHTS = 5, 8, 2_000_000
#: Pruning that leaves more than this share of the time is not worth any accuracy.
_WORTHWHILE = 0.97
#: A cascade is larger, and its close calls are slow, so it must be this much quicker than pruning.
_CASCADE_GAIN = 1.15
#: An output's error against its own variation may be this many times that against its norm.
_CENTRED_ERROR_ALLOWANCE = 3


class Search:
    """`trial` prunes to a percentage. Without a `pruner`, every layer loses that much.

    `sizes` are those of the evaluator's samples.
    """

    def __init__(
        self,
        options: Options,
        trial: Callable[[int], Result],
        pruner: Callable[[], Pruner] | None,
        evaluator: Evaluator,
        sizes: Array,
    ) -> None:
        self._options, self._trial, self._pruner = options, trial, pruner
        self._evaluator, self._sizes = evaluator, sizes

    def loss(self, found: Agreement) -> float:
        """1 at the target. Agreement must clear it by a standard error, as luck has a part."""
        options, losses = self._options, []
        if options.max_error is not None:
            losses.append(found.error / options.max_error)
        if options.min_agreement is not None:
            lost = 1 - found.agreement + found.standard_error
            hidden = found.details.get("centred_error", 0) / _CENTRED_ERROR_ALLOWANCE
            losses.append(max(lost, hidden) / (1 - options.min_agreement))
        return max(losses)

    def quickest(self, unpruned: Result, may_prune: bool) -> Result:
        options = self._options
        if options.max_error is not None and not unpruned.agreement.error <= options.max_error:
            raise ParameterError(
                f"{option('max_error')} is {shown(options.max_error)}; it must be at least "
                f"{unpruned.agreement.error:.3g}, the error of quantizing with no pruning"
            )
        if self._loss_of(unpruned) >= 1 or not may_prune:
            return unpruned
        if not self._pruner:
            return trials.by_bisection(unpruned, self._trial, self._loss_of)
        may_cascade = not (options.no_cascade or options.max_error)
        pruner, cascade = self._pruner(), None
        if may_cascade and can_cascade(unpruned.state, self._evaluator.task):
            cascade = self._quickest_cascade(unpruned, pruner)
        if cascade and cascade.share:
            return joined(cascade)
        best = self._sparsest(unpruned, pruner)
        if cascade and cascade.pruned.target > best.target:
            best = cascade.pruned
        gains = pruner.share_of_time(best.target) < _WORTHWHILE
        return best if gains or options.max_error else unpruned

    def cascade(self, pruned: Result, unpruned: Result) -> Cascade:
        measure = self._evaluator.measure
        return fewest_close_calls(
            pruned, unpruned, self._sizes, lambda y: self.loss(measure(y)) <= 1
        )

    def _loss_of(self, result: Result) -> float:
        return self.loss(result.agreement)

    def _quickest_cascade(self, unpruned: Result, pruner: Pruner) -> Cascade | None:
        """It may need no close calls. None if pruning alone can be about as quick."""
        failing = [100]

        def trial(percent: int) -> Cascade:
            found = self.cascade(self._trial(percent), unpruned)
            failing.append(percent if found.share else 100)
            return found

        def time(cascade: Cascade) -> float:
            return pruner.share_of_time(cascade.pruned.target) + cascade.work

        best = trials.by_descent(trial, time)
        if not best.share:
            return best
        if (allowed := _CASCADE_GAIN * time(best)) >= 1:
            return None
        rival = bisect_left(
            range(100), True, key=lambda x: pruner.share_of_time(x / 100) <= allowed
        )
        return best if min(failing) <= rival or self._loss_of(self._trial(rival)) > 1 else None

    def _sparsest(self, unpruned: Result, pruner: Pruner) -> Result:
        max_error, min_agreement = self._options.max_error, self._options.min_agreement
        weights = sum(layer.weight.size for layer in unpruned.fitted.layers.values())
        return trials.by_interpolation(
            unpruned,
            self._trial,
            self._loss_of,
            expected=lambda percent: pruner.allocation(percent / 100).error,
            # The expected error is about the relative error, and so is the share of answers lost.
            first_scale=(max_error or 2 * (1 - (min_agreement or 0))) ** -2,
            most_trials=_QUICK_TRIALS if weights < _QUICK_WEIGHTS else _TRIALS,
        )
