"""Turns a model's own cost estimate into seconds on this machine, under its present load."""

from collections import deque
from statistics import median_low
from weakref import WeakKeyDictionary

from sparse8_service.registry.models.interface import PackedModel

_SAMPLES = 7


class Slowdown:
    """Measured time over estimated cost. It is a median, so one pause does not move it."""

    def __init__(self, guess: float) -> None:
        self.factor = guess
        #: The lowest so far, as on an idle machine.
        self.lowest = guess
        self._ratios = deque([guess], _SAMPLES)

    def observe(self, seconds: float, cost: float) -> None:
        if cost > 0 and seconds > 0:
            self._ratios.append(seconds / cost)
            self.lowest = min(self.lowest, seconds / cost)
            self.factor = median_low(self._ratios)


class Slowdowns:
    """A slowdown for each model and size of request: small calls are mostly overhead."""

    def __init__(self) -> None:
        self._slowdowns: WeakKeyDictionary[PackedModel, dict[int, Slowdown]] = WeakKeyDictionary()

    def of(self, model: PackedModel, size_class: int) -> Slowdown:
        known = self._slowdowns.setdefault(model, {})
        if size_class not in known:
            nearest = min(known, key=lambda each: abs(each - size_class), default=None)
            known[size_class] = Slowdown(1.0 if nearest is None else known[nearest].factor)
        return known[size_class]
