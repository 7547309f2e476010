"""Times the steps of one call."""

from collections.abc import Hashable
from time import perf_counter
from typing import NamedTuple


class StepTime(NamedTuple):
    kind: str
    name: str
    seconds: float


class Stopwatch:
    """A step that runs for several pieces of a batch gets the sum of their times."""

    def __init__(self) -> None:
        self.times: dict[Hashable, StepTime] = {}
        self._start = perf_counter()

    def lap(self, step: Hashable, kind: str, name: str) -> None:
        before = self.times[step].seconds if step in self.times else 0
        self.times[step] = StepTime(kind, name, before + perf_counter() - self._start)
        self._start = perf_counter()
