"""A compressed model, and what is known of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from sparse8.compression.distill.distillation import Distilled
from sparse8.compression.evaluate.agreement import Agreement, Outputs
from sparse8.compression.prune.allocation import Choice
from sparse8.compression.prune.layerwise_fit import Fitted
from sparse8.compression.quantize.quantizer import Precision
from sparse8.compression.quantize.smoothing import Quantized
from sparse8.spec.model import ModelState


@dataclass(frozen=True, eq=False)
class Result:
    """For a cascade, all but `state` and the agreement describe its pruned model."""

    state: ModelState
    #: The layers that are quantized.
    layers: Mapping[str, Quantized]
    precision: Precision
    choices: Mapping[str, Choice]
    fitted: Fitted
    #: The share of the large layers' weights that are gone, as blocks, neurons or heads.
    sparsity: float
    judge: Callable[[ModelState], tuple[Outputs, Agreement]] = field(repr=False)
    distilled: Distilled | None = None
    #: The highest sparsity that was asked of it.
    target: float = 0
    cascade: "Cascade | None" = None

    @cached_property
    def _judged(self) -> tuple[Outputs, Agreement]:
        return self.judge(self.state)

    @property
    def outputs(self) -> Outputs:
        """On the held-out samples."""
        return self._judged[0]

    @property
    def agreement(self) -> Agreement:
        return self._judged[1]

    @property
    def is_pruned(self) -> bool:
        return any(each.sparsity or each.channels is not None for each in self.choices.values())


@dataclass(frozen=True, eq=False)
class Cascade:
    """The unpruned model answers where the pruned one's margin is under `least_margin`."""

    pruned: Result
    unpruned: Result
    least_margin: float
    #: The close calls' share of the held-out samples, and of their tokens.
    share: float
    work: float
