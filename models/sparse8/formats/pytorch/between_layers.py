"""What a file runs between two layers. `load` and `compress` both ask here."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from sparse8.errors import FormatError, shown
from sparse8.formats.contents import cannot_chain
from sparse8.formats.pytorch.module_tree import Module, join
from sparse8.spec.activations import ACTIVATIONS, GELU, NONE

_IDLE = {
    *("Identity", "Flatten", "Sequential", "DeQuantize", "QuantStub", "DeQuantStub"),
    *("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"),
}
_BY_CLASS = {activation.module: name for name, activation in ACTIVATIONS.items()}


def working(modules: Sequence[Module]) -> list[Module]:
    """Those that may change a value at inference, other than through their children.

    A block with code of its own and no weights counts as one: it may add its input to a ReLU's.
    """
    weighted = {path for m in modules if m.packed or m.tensor_names for path in _ancestors(m)}
    found: list[Module] = []
    block = None
    for module in modules:
        if block and module.path.startswith(block):
            continue
        is_coded = module.kind and module.has_children and not module.is_sequential
        if is_coded and module.sequence is not None and module.path not in weighted:
            block = f"{module.path}."
        elif not _works(module):
            continue
        found.append(module)
    return found


def _ancestors(module: Module) -> Iterator[str]:
    return accumulate(module.path.split("."), join)


def _works(module: Module) -> bool:
    if module.packed:
        return True
    if module.has_children:
        return not all("_input_" in name for name in module.tensor_names)
    return module.class_name not in _IDLE or module.has_hooks


def in_turn(first: Module, last: Module) -> bool:
    """Whether one `Sequential` runs both, so that what is declared between them runs there."""
    return first.sequence is not None and first.sequence == last.sequence


def activation_of(module: Module) -> str | None:
    """The activation that the module is known to be."""
    activation = _BY_CLASS.get(module.class_name) if module.is_torchs else None
    if activation == GELU and module.attributes.get("approximate") != "none":
        return None
    return activation


def is_foreign(module: Module) -> bool:
    """Whether the file shows that it is no activation of ours, whatever the user may state."""
    return bool(module.tensor_names) or (module.is_torchs and module.class_name not in _BY_CLASS)


def activation_among(
    modules: Sequence[Module], are_in_turn: bool, following: str | None, stated: str | None
) -> str | None:
    """The one activation that working modules come to, ahead of the layer `following`.

    The user's word settles what the file leaves open, but not what it shows.
    """
    found, is_open = None, not are_in_turn
    for module in modules:
        activation = activation_of(module) if are_in_turn else None
        is_second = activation and found and not _repeats_harmlessly(found, activation)
        if is_second or (are_in_turn and is_foreign(module)):
            raise cannot_run(module, following)
        if not activation and not stated:
            raise cannot_chain(following or "the output", module.label)
        found, is_open = activation or found, is_open or not activation
    if stated and stated != (found or NONE) and (found or not is_open):
        raise FormatError(f"the file's activation after it is {found or NONE}, not {stated}")
    return stated or found


def _repeats_harmlessly(first: str, second: str) -> bool:
    return first == second and ACTIVATIONS[first].only_clips


def cannot_run(module: Module, following: str | None) -> FormatError:
    place = f"between it and {shown(following)}" if following else "after it"
    return FormatError(
        f"the file has {module.label} {place}, which a chain can't run there; "
        "pick the layers one at a time"
    )
