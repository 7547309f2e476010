"""What the service needs of a model: its signature, a plan, a cost, and a way to run plans."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparse8.errors import shown
from sparse8.runtime import Network
from sparse8.spec import Array, ModelState
from sparse8_service.errors import RequestError
from sparse8_service.registry.signature import QParams, signature_of
from sparse8_service.registry.summaries import LayerSummary

Tensors = dict[str, Array]


@dataclass(slots=True)
class CallPlan:
    """A request that its model has checked, or a slice of one."""

    inputs: Tensors
    #: The library's plan, which only the model reads.
    checked: Any
    #: The leading axes of every output that count independent rows; () if there are none.
    batch_shape: tuple[int, ...]
    rows: int
    #: Consecutive plans with equal keys may run as one batch. None merges with nothing.
    merge_key: Hashable
    #: The outputs' size as far as shapes tell, and what else the call holds while it is in flight.
    output_bytes: int = 0
    working_bytes: int = 0
    #: The largest tensor between two layers of a chain.
    hidden_bytes: int = 0
    output_qparams: dict[str, QParams] = field(default_factory=dict)


class PackedModel(ABC):
    layers: list[LayerSummary]
    nbytes: int
    #: The library's object, if this is a network.
    network: Network | None = None
    #: Whether `cost` can be trusted so far that a short call may block the event loop.
    has_exact_cost = False
    max_call_seconds = math.inf
    #: `plan` takes too long for the event loop on inputs that are larger.
    quick_plan_bytes = math.inf

    def __init__(self, state: ModelState) -> None:
        self.signature = signature_of(state)
        #: The fields of the model's metadata that the signature and the layers don't give.
        self.details: dict[str, Any] = {
            "kind": state.kind,
            "sparsity": state.sparsity,
            "card": state.metadata.card,
        }

    @abstractmethod
    def plan(
        self, inputs: Mapping[str, Array], parameters: Mapping[str, Any], outputs: Collection[str]
    ) -> CallPlan:
        """Check a request without running it. No `outputs` means all of them."""

    @abstractmethod
    def cost(self, plans: Sequence[CallPlan]) -> float:
        """Roughly how many seconds one thread needs to run these as one batch."""

    @abstractmethod
    def slice_rows(self, plan: CallPlan, share: float) -> int:
        """How many rows to run at a time, if one batch has time for this share of the plan."""

    @abstractmethod
    def slice(self, plan: CallPlan, start: int, stop: int) -> CallPlan:
        """Some of the rows, which get the bits that they would get in the whole plan."""

    @abstractmethod
    def run(
        self, plans: Sequence[CallPlan], seconds: float, cancelled: threading.Event | None
    ) -> Sequence[Tensors | Exception]:
        """What each plan gives, or raises, alone. It may stop after `seconds`, or if cancelled."""

    def _check_outputs(self, wanted: Collection[str]) -> None:
        known = [tensor.name for tensor in self.signature.outputs]
        for name in wanted:
            if name not in known:
                raise RequestError(
                    f"the output {shown(name)} is unknown; "
                    f"the model has {', '.join(map(shown, known))}"
                )
