"""What a user can ask of compression. The command and both Python functions share these."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sparse8.advice import option
from sparse8.compression.evaluate.tasks import STATED_TASKS
from sparse8.compression.prune.cost_model import PRICED_AS
from sparse8.errors import ParameterError, shown
from sparse8.spec import values
from sparse8.spec.dense import block_shape

#: The agreement that a result must reach when no target is given.
DEFAULT_FLOOR = 0.9
_MOST_MINUTES = 7 * 24 * 60


@dataclass(frozen=True)
class Options:
    #: One share for the model, or one for each layer.
    sparsity: tuple[float, ...] = ()
    max_error: float | None = None
    min_agreement: float | None = None
    #: Minutes of distillation.
    recover: float = 0
    #: None chooses one for each layer.
    block: tuple[int, int] | None = None
    static: bool = False
    #: Patterns of the layers to leave dense.
    exclude: tuple[str, ...] = ()
    task: str | None = None
    #: The CPU path whose times guide the pruning. None is this machine's.
    target: str | None = None
    #: Keeps a search from sending close calls to the unpruned model.
    no_cascade: bool = False

    @classmethod
    def parse(
        cls,
        sparsity: Any = None,
        max_error: Any = None,
        min_agreement: Any = None,
        recover: Any = 0,
        block: Any = None,
        static: Any = False,
        exclude: Sequence[str] | str = (),
        task: str | None = None,
        target: str | None = None,
        no_cascade: bool = False,
    ) -> "Options":
        is_several = isinstance(sparsity, list | tuple) or np.ndim(sparsity) > 0
        shares = sparsity if is_several else [] if sparsity is None else [sparsity]
        if len(shares) and max_error is not None:
            raise ParameterError(
                f"{option('sparsity')} and {option('max_error')} each set the sparsity; "
                "give only one"
            )
        if task is not None:
            values.choice(task, option("task"), STATED_TASKS, ParameterError)
        if target is not None:
            values.choice(target, option("target"), PRICED_AS, ParameterError)
        return cls(
            sparsity=tuple(map(_sparsity, shares)),
            max_error=_proper_fraction(max_error, "max_error", 0.1),
            min_agreement=_proper_fraction(min_agreement, "min_agreement", 0.97),
            recover=_minutes(recover),
            block=None if block is None else block_shape(block),
            static=values.boolean(static, option("static"), ParameterError),
            exclude=(exclude,) if isinstance(exclude, str) else tuple(map(str, exclude)),
            task=task,
            target=target,
            no_cascade=no_cascade,
        )

    @property
    def searches(self) -> bool:
        return not self.sparsity and (self.max_error, self.min_agreement) != (None, None)

    @property
    def prunes(self) -> bool:
        return self.searches or any(self.sparsity)

    @property
    def floor(self) -> float | None:
        """The agreement below which there is no result."""
        has_target = self.searches or self.sparsity
        return self.min_agreement if has_target else DEFAULT_FLOOR

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults, as JSON values."""
        given = {name: value for name, value in asdict(self).items() if value}
        if len(self.sparsity) == 1:
            given["sparsity"] = self.sparsity[0]
        return {name: list(x) if isinstance(x, tuple) else x for name, x in given.items()}


def _number(value: Any, name: str) -> float:
    return float(values.single(value, option(name), ParameterError))


def _sparsity(value: Any) -> float:
    if not 0 <= (share := _number(value, "sparsity")) < 1:
        raise ParameterError(
            f"{option('sparsity')} is {shown(value)}; it must be at least 0 and below 1, "
            "such as 0.8"
        )
    return share


def _proper_fraction(value: Any, name: str, example: float) -> float | None:
    if value is None:
        return None
    if not 0 < (share := _number(value, name)) < 1:
        raise ParameterError(
            f"{option(name)} is {shown(value)}; it must be above 0 and below 1, such as {example}"
        )
    return share


def _minutes(value: Any) -> float:
    if not 0 <= (minutes := _number(value, "recover")) <= _MOST_MINUTES:
        raise ParameterError(
            f"{option('recover')} is {shown(value)}; it must be 0 to {_MOST_MINUTES} minutes"
        )
    return minutes
