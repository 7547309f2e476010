"""What every step is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from sparse8.runtime.network.limits import CallBudget

#: A call's live tensors, by name. No step changes an array that is in it.
Tensors = dict[str, Any]


class Step(ABC):
    #: As a profile names it.
    kind: ClassVar[str]
    #: Whether what it writes is contiguous, and shares memory with nothing else.
    writes_fresh_arrays: ClassVar[bool] = False

    def __init__(self, name: str, reads: Sequence[str], writes: Sequence[str]) -> None:
        self.name, self.reads, self.writes = name, list(dict.fromkeys(reads)), list(writes)

    @abstractmethod
    def run(self, tensors: Tensors, dynamic: str, budget: CallBudget) -> None:
        """Add what it writes to `tensors`."""
