"""What a checkpoint runs around the picked layers, as steps that a chain can take."""

import math
from collections.abc import Collection, Sequence

from sparse8.advice import layer_option, option, warn
from sparse8.errors import FormatError, shown
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.pytorch import links
from sparse8.formats.pytorch.modules import Module, join
from sparse8.pruning.batch_norm import is_batch_norm
from sparse8.pruning.picking import Pick
from sparse8.pruning.reading import is_ignored
from sparse8.spec.activations import NONE

Step = Module | str
"""A batch norm, or an activation."""


class Surroundings:
    def __init__(self, checkpoint: Checkpoint, picks: Sequence[Pick], ignored: Collection[str]):
        self._checkpoint = checkpoint
        self._picked = {pick.module for pick in picks if pick.module}
        insides = tuple(f"{module.path}." if module.path else "" for module in self._picked)
        self._working = [
            module
            for module in checkpoint.modules
            if module in self._picked
            or (
                links.is_working(module)
                and not module.path.startswith(insides)
                and not is_ignored(module.path, ignored)
                and module.path
            )
        ]

    def between(self, first: Pick, last: Pick, width: int) -> tuple[list[Step], bool]:
        """The steps, and whether the file leaves room for others."""
        stated = [first.activation] if first.activation else []
        if not first.module or not last.module:
            return [*stated], not stated
        start, end = self._working.index(first.module), self._working.index(last.module)
        modules = self._working[start + 1 : end]
        # With no module between, a state dict's numbers may be those of a ModuleList.
        is_shown = start < end and (modules or first.module.kind)
        if is_shown and links.in_turn(first.module, last.module):
            hidden = not first.module.kind and _parent(first.module) != _parent(last.module)
            steps = self._in_turn(modules, last.name, first.activation, hidden)
            return steps, sum(not m.kind and not m.tensor_names for m in modules) > 1
        self._refuse_suspects(first.module, last.module, last.name, width)
        if not any(map(self._has_matrix, modules)):
            weightless = [module for module in modules if not module.tensor_names]
            links.activation_among(weightless, False, last.name, first.activation)
        return [*stated], not stated or _parent(first.module) != _parent(last.module)

    def ahead(self, first: Pick, is_whole: bool) -> list[Step]:
        """Only the whole model starts before its first layer."""
        modules = self._beside(first)[0]
        if is_whole and all(map(is_batch_norm, modules)):
            return [*modules]
        for module in modules if is_whole else ():
            if module.kind or module.tensor_names:
                raise FormatError(
                    f"the file has {module.label} ahead of it, which a chain can't run there; "
                    f"to compress the layers without it, pick them with {layer_option('NAME')}"
                )
        if not any(map(self._has_matrix, modules)):
            _warn_left_out(modules, f"ahead of {shown(first.name)}")
        return []

    def behind(self, last: Pick, is_whole: bool) -> list[Step]:
        """A picked layer ends at its bias, or at the activation stated for it."""
        modules = self._beside(last)[1]
        stated = [last.activation] if last.activation else []
        if is_whole and not modules:
            _warn_left_out([m for m in self._working if m not in self._picked], "as well")
        elif is_whole:
            try:
                return self._in_turn(
                    modules, None, last.activation, not self._checkpoint.is_ordered
                )
            except FormatError as error:
                advice = f"To stop at this layer, pick it with {layer_option('NAME')}"
                raise FormatError(f"{error}. {advice}") from None
        steps: list[Step] = []
        if last.activation not in (None, NONE):
            while modules and is_batch_norm(modules[0]):
                steps.append(modules.pop(0))
            if modules and not links.is_foreign(modules[0]):
                del modules[0]
        if any(map(self._has_matrix, modules)):
            modules = [module for module in modules[:1] if is_batch_norm(module)]
        _warn_left_out(modules, f"after {shown(last.name)}")
        return [*steps, *stated]

    def _beside(self, pick: Pick) -> tuple[list[Module], list[Module]]:
        """The modules that its `Sequential` runs before it, and after it."""
        if not pick.module or pick.module.sequence is None:
            return [], []
        inside = f"{pick.module.sequence}." if pick.module.sequence else ""
        modules = [module for module in self._working if module.path.startswith(inside)]
        place = modules.index(pick.module)
        before, after = modules[:place], modules[place + 1 :]
        return [m for m in before if m not in self._picked], after

    def _in_turn(
        self, modules: Sequence[Module], following: str | None, stated: str | None, hidden: bool
    ) -> list[Step]:
        """`hidden` says that modules without weights may follow these, unlisted."""
        norms = [module for module in modules if is_batch_norm(module)]
        others = [module for module in modules if module not in norms]
        activation = links.activation_among(others, True, following, stated if others else None)
        if not others and stated not in (None, NONE):
            if not hidden:
                raise _misplaced(norms[0]) if norms else _absent(stated)
            return [*norms, stated or NONE]
        if activation in (None, NONE) or not norms:
            return [*norms, activation or NONE]
        places = {sum(map(is_batch_norm, modules[: modules.index(other)])) for other in others}
        if len(places) > 1 or (hidden and places != {len(norms)}):
            raise _misplaced(norms[0])
        (place,) = places
        return [*norms[:place], activation or NONE, *norms[place:]]

    def _refuse_suspects(self, first: Module, last: Module, following: str, width: int) -> None:
        """A `forward` may run any norm of the right width between the two."""
        start, end = self._working.index(first), self._working.index(last)
        for place, module in enumerate(self._working):
            if module in self._picked or _owner(module) not in (_owner(first), _owner(last)):
                continue
            sizes = {math.prod(shape) if len(shape) < 2 else 0 for shape in self._shapes(module)}
            if not sizes or not sizes <= {1, width}:
                continue
            is_placed = self._checkpoint.is_ordered or links.in_turn(first, module)
            neighbour = last if place > end else first
            fits_outside = all(size == width for size in next(iter(self._shapes(neighbour)), ()))
            if is_placed and fits_outside and not start < place < end:
                continue
            advice = "pick the layers one at a time"
            if is_batch_norm(module):
                advice = f"pick it too, in its turn, with {layer_option(module.path)}"
            raise FormatError(
                f"{module.label} may run between it and {shown(following)}. If it does, {advice}; "
                f"if not, give {option('ignore')} {module.path}"
            )

    def _shapes(self, module: Module) -> list[tuple[int, ...]]:
        tensors = self._checkpoint.tensors
        return [tensors[join(module.path, name)].shape for name in module.tensor_names]

    def _has_matrix(self, module: Module) -> bool:
        return any(len(shape) > 1 for shape in self._shapes(module))


def _parent(module: Module) -> str:
    return module.path.rpartition(".")[0]


def _owner(module: Module) -> str:
    """The module whose `forward` calls it, past any list that it lies in."""
    parts = module.path.split(".")
    while parts and parts[-1].isdigit():
        parts.pop()
    return ".".join(parts[:-1])


def _misplaced(norm: Module) -> FormatError:
    return FormatError(
        f"the file doesn't show on which side of the batch norm {shown(norm.path)} the activation "
        f"runs. Pick that too, with {layer_option(norm.path)}, and end each name in what follows "
        "it, such as :relu or :none"
    )


def _absent(stated: str | None) -> FormatError:
    return FormatError(f"the file's activation after it is {NONE}, not {stated}")


def _warn_left_out(modules: Sequence[Module], place: str) -> None:
    if modules:
        labels = ", ".join(module.label for module in modules[:5])
        warn(f"the file has {labels} {place}, which the chain won't run")
