"""What a checkpoint runs around the picked layers, as steps that a chain can take."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile

from sparse8.advice import option
from sparse8.errors import FormatError, shown
from sparse8.formats.checkpoints.batch_norm import is_batch_norm
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.picking import Pick, is_ignored
from sparse8.formats.pytorch import between_layers
from sparse8.formats.pytorch.module_tree import Module, join
from sparse8.spec.activations import NONE

_MOST_NAMED = 8

Step = Module | str
"""A batch norm, or an activation."""


class AdjacentModules:
    def __init__(self, checkpoint: Checkpoint, picks: Sequence[Pick], ignored: Collection[str]):
        self._checkpoint = checkpoint
        self._picked = {pick.module for pick in picks if pick.module}
        insides = tuple(f"{module.path}." if module.path else "" for module in self._picked)
        working = set(between_layers.working(checkpoint.modules))
        self._holders = {m.path for m in working if m.has_children and m.tensor_names}
        self._working = [
            module
            for module in checkpoint.modules
            if module in self._picked
            or (
                module in working
                and module.path
                and not module.path.startswith(insides)
                and not is_ignored(module.path, ignored)
            )
        ]

    def between(self, first: Pick, last: Pick, width: int) -> tuple[list[Step], bool]:
        """The steps, and whether the file leaves room for others."""
        stated = [first.activation] if first.activation else []
        if not first.module or not last.module:
            return [*stated], not stated
        start, end = self._working.index(first.module), self._working.index(last.module)
        modules = self._working[start + 1 : end]
        are_apart = _parent(first.module) != _parent(last.module)
        # With no module between, a state dict's numbers may be those of a ModuleList.
        is_shown = start < end and (modules or first.module.kind)
        if is_shown and between_layers.in_turn(first.module, last.module):
            hidden = are_apart and not first.module.kind
            steps = _in_turn(first.module, modules, last.name, first.activation, hidden)
            return steps, hidden or _hides_more(first.module, modules)
        if not any(map(self._has_matrix, modules)):
            self._check_declared(first, last, modules)
        self._check_norms(first.module, last.module, width)
        _refuse_left_out(self._gates(first.module), f"beside {shown(first.name)}, as a gate is")
        may_do_more = _owner(first.module) in self._holders
        return [*stated], not stated or are_apart or may_do_more

    def ahead(self, first: Pick, is_whole: bool) -> list[Step]:
        """Only the whole model starts before its first layer."""
        modules = self._beside(first)[0]
        if is_whole and all(_is_norm_beside(first.module, module) for module in modules):
            return [*modules]
        for module in modules if is_whole else ():
            if module.kind or module.tensor_names:
                raise FormatError(
                    f"the file has {module.label} ahead of it, which a chain can't run there; "
                    f"to compress the layers without it, give {option('ignore', module.path)}"
                )
        if not any(map(self._has_matrix, modules)):
            _refuse_left_out(modules, f"ahead of {shown(first.name)}")
        return []

    def behind(self, last: Pick, is_whole: bool, width: int) -> list[Step]:
        """A picked layer ends at its bias, or at the activation stated for it."""
        modules = self._beside(last)[1]
        stated = [last.activation] if last.activation else []
        if not last.module:
            return [*stated]
        if is_whole and not modules:
            apart = (m for m in self._working if not between_layers.in_turn(last.module, m))
            _refuse_left_out([m for m in apart if m not in self._picked], "as well")
        elif is_whole:
            try:
                hidden = not self._checkpoint.is_ordered
                steps = _in_turn(last.module, modules, None, last.activation, hidden)
            except FormatError as error:
                advice = f"To stop at this layer, give {_ignoring(modules)}"
                raise FormatError(f"{error.template}. {advice}") from None
            if _hides_more(last.module, modules):
                _refuse_left_out(modules, f"after {shown(last.name)}")
            return steps
        elif not modules:
            norms = (m for m in self._siblings(last.module) if self._fits(m, width))
            _refuse_left_out([*filter(is_batch_norm, norms)], f"beside {shown(last.name)}")
        return [*self._up_to_activation(last, modules), *stated]

    def _up_to_activation(self, last: Pick, modules: list[Module]) -> list[Module]:
        """The norms ahead of the activation stated for the last layer. Nothing else may follow."""
        tail = list(takewhile(lambda module: not self._has_matrix(module), modules))
        is_end = len(tail) == len(modules)
        norms: list[Module] = []
        if last.activation not in (None, NONE):
            norms = list(takewhile(partial(_is_norm_beside, last.module), tail))
            tail = tail[len(norms) :]
            if tail and not _may_be(tail[0], last.activation):
                is_end = True
            elif is_end and tail:
                del tail[0]
            elif not is_end and sum(not module.kind for module in tail) < 2:
                tail = []
        if not is_end:
            # Stopping inside a model is usual, but not short of a layer's own norm.
            tail = [module for module in tail if is_batch_norm(module)]
        _refuse_left_out(tail, f"after {shown(last.name)}")
        return norms

    def _beside(self, pick: Pick) -> tuple[list[Module], list[Module]]:
        """The modules that its `Sequential` runs before it, and after it."""
        if not pick.module or pick.module.sequence is None:
            return [], []
        inside = f"{pick.module.sequence}." if pick.module.sequence else ""
        modules = [module for module in self._working if module.path.startswith(inside)]
        place = modules.index(pick.module)
        before, after = modules[:place], modules[place + 1 :]
        return [m for m in before if m not in self._picked], after

    def _check_declared(self, first: Pick, last: Pick, modules: Sequence[Module]) -> None:
        """Hold the stated activation against modules without weights, which code may call."""
        assert first.module and last.module
        weightless = [module for module in modules if not module.tensor_names]
        certain = [
            module
            for module in weightless
            if module.kind
            and (
                between_layers.in_turn(first.module, module)
                or between_layers.in_turn(last.module, module)
            )
        ]
        if certain and (first.activation != NONE or between_layers.is_foreign(certain[0])):
            between_layers.activation_among(certain, True, last.name, first.activation)
        between_layers.activation_among(weightless, False, last.name, first.activation)
        nearby = [m for m in (*weightless, *self._siblings(first.module)) if not m.tensor_names]
        if first.activation and last.key and not any(_may_be(m, first.activation) for m in nearby):
            _refuse_left_out(list(dict.fromkeys(nearby)), f"beside {shown(first.name)}")
        else:
            _refuse_left_out(
                [*filter(between_layers.is_foreign, weightless)], f"after {shown(first.name)}"
            )

    def _check_norms(self, first: Module, last: Module, width: int) -> None:
        """A `forward` may run any norm of the right width between the two."""
        start, end = self._working.index(first), self._working.index(last)
        siblings = {*self._siblings(first), *self._siblings(last)}
        elsewhere = []
        for place, module in enumerate(self._working):
            is_placed = self._checkpoint.is_ordered or between_layers.in_turn(first, module)
            is_between = is_placed and start < place < end and module not in self._picked
            if not (is_between or module in siblings) or not self._fits(module, width):
                continue
            neighbour = last if place > end else first
            fits_outside = all(size == width for size in next(iter(self._shapes(neighbour)), ()))
            if is_placed and fits_outside and not is_between:
                elsewhere.append(module)
                continue
            advice = "pick the layers one at a time"
            if is_batch_norm(module):
                advice = f"pick it too, in its turn, with {option('layers', module.path)}"
            raise FormatError(
                f"{module.label} may run between it and {shown(last.path)}. If it does, {advice}; "
                f"if not, give {option('ignore', module.path)}"
            )
        _refuse_left_out(elsewhere, f"beside {shown(last.path)}")

    def _gates(self, layer: Module) -> list[Module]:
        """Its siblings of the same shape, as Llama's `gate_proj` is to `up_proj`."""
        oblong = {shape for shape in self._shapes(layer) if len(set(shape)) == 2}
        return [m for m in self._siblings(layer) if oblong.intersection(self._shapes(m))]

    def _siblings(self, module: Module) -> list[Module]:
        """The unpicked modules that the same `forward` calls."""
        owner = _owner(module)
        return [m for m in self._working if m not in self._picked and _owner(m) == owner]

    def _fits(self, module: Module, width: int) -> bool:
        """Whether its tensors are those of a step that takes each of `width` features apart."""
        sizes = {math.prod(shape) for shape in self._shapes(module)}
        return bool(sizes) and sizes <= {1, width} and not self._has_matrix(module)

    def _shapes(self, module: Module) -> list[tuple[int, ...]]:
        tensors = self._checkpoint.tensors
        return [tensors[join(module.path, name)].shape for name in module.tensor_names]

    def _has_matrix(self, module: Module) -> bool:
        return any(len(shape) > 1 for shape in self._shapes(module))


def _in_turn(
    first: Module,
    modules: Sequence[Module],
    following: str | None,
    stated: str | None,
    hidden: bool,
) -> list[Step]:
    """What a `Sequential` runs after `first`. `hidden`: unlisted modules may follow these."""
    norms = [module for module in modules if _is_norm_beside(first, module)]
    others = [module for module in modules if module not in norms]
    activation = between_layers.activation_among(
        others, True, following, stated if others else None
    )
    if not others and stated not in (None, NONE):
        if not hidden:
            raise FormatError(f"the file's activation after it is {NONE}, not {stated}")
        return [*norms, stated or NONE]
    if activation in (None, NONE) or not norms:
        return [*norms, activation or NONE]
    places = {sum(map(is_batch_norm, modules[: modules.index(other)])) for other in others}
    if len(places) > 1 and all(map(between_layers.activation_of, others)):
        raise between_layers.cannot_run(others[-1], following)
    if len(places) > 1 or (hidden and places != {len(norms)}):
        raise _misplaced(norms[0])
    (place,) = places
    return [*norms[:place], activation or NONE, *norms[place:]]


def _is_norm_beside(layer: Module | None, module: Module) -> bool:
    """One inside a block with code of its own may be bypassed, so it can't be folded."""
    return bool(layer and between_layers.in_turn(layer, module)) and is_batch_norm(module)


def _hides_more(first: Module, modules: Sequence[Module]) -> bool:
    """Whether one stated activation can't account for the modules of unknown effect."""
    others = [module for module in modules if not module.tensor_names]
    is_nested = any(m.has_children or not between_layers.in_turn(first, m) for m in others)
    return is_nested or (len(others) > 1 and not all(map(between_layers.activation_of, others)))


def _may_be(module: Module, activation: str | None) -> bool:
    return not between_layers.is_foreign(module) and between_layers.activation_of(module) in (
        None,
        activation,
    )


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
        f"runs. Pick that too, with {option('layers', norm.path)}, and end each name in what "
        "follows it, such as :relu or :none"
    )


def _ignoring(modules: Sequence[Module]) -> str:
    return " ".join(option("ignore", module.path) for module in modules[:_MOST_NAMED])


def _refuse_left_out(modules: Sequence[Module], place: str) -> None:
    if modules:
        labels = ", ".join(module.label for module in modules[:_MOST_NAMED])
        raise FormatError(
            f"the file has {labels} {place}, which the result would not run; "
            f"to go on all the same, give {_ignoring(modules)}"
        )
