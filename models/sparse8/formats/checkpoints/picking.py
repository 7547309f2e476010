"""The modules that a user picks from a checkpoint, by name."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from sparse8.advice import option
from sparse8.errors import FormatError, ParameterError, shown
from sparse8.formats.checkpoints.batch_norm import is_batch_norm
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.checkpoints.effective_weights import layer_of, name_in_use
from sparse8.formats.contents import split_pick
from sparse8.formats.pytorch.module_tree import Module
from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS

_MOST_LISTED = 8
_EMBEDDINGS = "wte", "embed_tokens", "word_embeddings", "shared"


@dataclass(frozen=True)
class Pick:
    name: str
    key: str | None
    """That of the weight; None for a batch norm."""
    module: Module | None
    """None for a matrix that is no module's weight."""
    activation: str | None = None
    """What the user says follows it."""


def resolve(checkpoint: Checkpoint, names: Sequence[str], activations: Sequence[str]) -> list[Pick]:
    """With no names: the file's only matrix, or every layer of a saved `Sequential`."""
    modules = {module.path: module for module in checkpoint.modules}
    picks = [_named(checkpoint, modules, name) for name in names or _unnamed(checkpoint)]
    layers = sum(pick.key is not None for pick in picks)
    if not layers:
        raise ParameterError("only batch norms are picked; a chain needs a linear layer")
    if activations and layers < len(picks):
        raise ParameterError(
            f"{option('activation')} can't say on which side of a batch norm it runs; "
            f"end the name that it follows in it, as in {option('layers', 'NAME:relu')}"
        )
    stated = []
    for pick, activation in zip(picks, _one_each(activations, len(picks)), strict=True):
        if len(activations) == len(picks) and pick.activation not in (None, activation):
            raise ParameterError(
                f"{shown(pick.name)} is given both {pick.activation} and {activation}"
            )
        stated.append(replace(pick, activation=pick.activation or activation))
    return stated


def layers_named(checkpoint: Checkpoint, names: Sequence[str]) -> list[str]:
    """The full names of the linear layers among these."""
    return [pick.name for pick in resolve(checkpoint, names, ()) if pick.name in checkpoint.layers]


def resolve_ignored(
    checkpoint: Checkpoint, names: Iterable[str], picks: Sequence[Pick]
) -> list[str]:
    """The full paths of the modules and tensors that the user leaves out."""
    known = dict.fromkeys((*checkpoint.tensors, *(module.path for module in checkpoint.modules)))
    if checkpoint.is_lone_shard:  # this is how to say that a layer has no bias
        known |= dict.fromkeys(f"{pick.name}.bias" for pick in picks)
    paths = []
    for name in names:
        found = [name] if name in known else [path for path in known if path.endswith(f".{name}")]
        if len(found) != 1:
            problem = f"could be any of {listed(found)}" if found else "is not in the file"
            raise ParameterError(f"{option('ignore')} is {shown(name)}, which {problem}")
        if any(is_ignored(pick.key or pick.name, found) for pick in picks):
            raise ParameterError(f"{option('ignore')} is {shown(name)}, which holds a picked layer")
        paths += found
    return paths


def is_ignored(path: str, ignored: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{other}.") for other in ignored)


def _unnamed(checkpoint: Checkpoint) -> list[str]:
    names = list(checkpoint.layers)
    if not names:
        raise FormatError("the file holds no float matrix, so it has no linear layer to compress")
    in_turn = (module for module in checkpoint.modules if module.sequence == "" and module.kind)
    shown_whole = {module.path for module in in_turn if "Embedding" not in module.class_name}
    if len(names) > 1 and not shown_whole.issuperset(names):
        raise ParameterError(
            f"no layer is named; the file has {listed(names)}. Pick with {option('layers', 'NAME')}"
        )
    return names


def _named(checkpoint: Checkpoint, modules: dict[str, Module], pick: str) -> Pick:
    """A layer is named in full, or by the end of its dotted name where only one ends so."""
    tensors, layers = checkpoint.tensors, checkpoint.layers
    name, activation = (pick, None) if pick in layers else split_pick(pick)
    norms = [path for path, module in modules.items() if is_batch_norm(module)]
    spellings = {key: (layer_of(key, tensors) or [name_in_use(key, tensors)])[0] for key in tensors}
    spellings |= {known: known for known in (*layers, *norms)}
    # A weight that is no matrix is found too, so that the error can give its shape.
    spellings = {key.removesuffix(".weight"): to for key, to in spellings.items()} | spellings
    endings = (to for spelling, to in spellings.items() if spelling.endswith(f".{name}"))
    found = [spellings[name]] if name in spellings else list(dict.fromkeys(endings))
    if len(found) > 1:
        raise ParameterError(
            f"layer {shown(name)} could be any of {listed(found)}; give more of its name"
        )
    if not found:
        raise ParameterError(f"layer {shown(name)} is not in the file; {_hint(name, [*layers])}")
    (name,) = found
    if name in norms:
        return Pick(name, None, modules[name], activation)
    key = layers.get(name, name)
    owner, _, ending = key.rpartition(".")
    is_modules = name in layers and ending in ("weight", "kernel")
    return Pick(name, key, modules.get(owner) if is_modules else None, activation)


def _hint(name: str, known: Sequence[str]) -> str:
    if any(f".{name}.lora_" in f".{other}" for other in known):
        return "it has only an adapter for it. Merge that, as with merge_and_unload(), and save"
    embeddings = [other for other in known if other.endswith(_EMBEDDINGS)]
    if embeddings and name.endswith(("lm_head", "decoder", "vocab_projector")):
        return f"a tied head's weight, though not its bias, is saved as {listed(embeddings)}"
    near = _near_matches(name, known)
    return f"near matches are {listed(near)}" if near else f"it has {listed(known)}"


def _near_matches(name: str, known: Sequence[str]) -> list[str]:
    """Compare like with like: as many dotted parts of each known name as `name` has."""
    parts = name.count(".") + 1
    by_tail: dict[str, list[str]] = {}
    for full in known:
        by_tail.setdefault(".".join(full.split(".")[-parts:]).lower(), []).append(full)
    return [full for tail in get_close_matches(name.lower(), by_tail) for full in by_tail[tail]]


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return (", ".join(map(shown, names[:_MOST_LISTED])) or "no matrix") + more


def _one_each(activations: Sequence[str], layers: int) -> Sequence[str | None]:
    """A lone activation goes between the layers of a chain, or after a single layer."""
    for activation in activations:
        values.choice(activation, option("activation"), ACTIVATIONS, ParameterError)
    if len(activations) == layers:
        return activations
    if len(activations) <= 1:
        return [*[activations[0] if activations else None] * (layers - 1), None]
    raise ParameterError(
        f"{option('activation')} is given {len(activations)} times for {layers} layers; "
        "give it once, or once for each layer"
    )
