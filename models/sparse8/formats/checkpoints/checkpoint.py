"""What a checkpoint holds, whichever files it came from."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from sparse8.errors import FormatError, shown
from sparse8.formats.checkpoints.effective_weights import EffectiveWeights, layer_of, name_in_use
from sparse8.formats.lazy_tensor import LazyTensor
from sparse8.formats.pytorch.module_tree import Module, join
from sparse8.formats.pytorch.unpickle import LONGEST_NAME

_NUMBER = re.compile(r"[0-9]{1,9}")
# An optimizer's state, and what Lightning keeps beside the model.
_TRAINING = re.compile(r"\.state\.\d+\.\w*$|^(?:callbacks|hyper_parameters|optimizer_states)\.")


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, LazyTensor]
    modules: Sequence[Module]
    is_ordered: bool
    """Whether named modules come in the order of their declaration. Numbered ones always do."""
    is_lone_shard: bool = False
    """Whether it is one of several files, without the others."""
    is_bare_matrix: bool = False
    """Whether its one tensor is named only after the file, so that the name says nothing."""

    @classmethod
    def of(
        cls, tensors: Mapping[str, LazyTensor], modules: Sequence[Module] | None = None
    ) -> "Checkpoint":
        """Where the file has no classes, the modules are inferred from the names."""
        if modules and any(module.kind and module.tensor_names for module in modules):
            return cls(tensors, modules, True)
        tensors = {key: tensor for key, tensor in tensors.items() if not _TRAINING.search(key)}
        listed = [m.path for m in modules or () if not _TRAINING.search(f"{m.path}.")]
        return cls(tensors, _inferred_modules(tensors, listed), modules is not None)

    @cached_property
    def layers(self) -> dict[str, str]:
        """For each matrix, its layer's name and the key that the weight has in use."""
        found = dict(filter(None, (layer_of(key, self.tensors) for key in self.tensors)))
        owners = {key.rpartition(".")[0] for key in found.values()}
        for key, tensor in self.tensors.items():
            parts = key.split(".")
            is_owned = any(".".join(parts[:depth]) in owners for depth in range(1, len(parts)))
            is_owned |= "" in owners and parts[0].startswith(("weight", "parametrizations"))
            is_aside = key.endswith("mask") or bool(_TRAINING.search(key))
            is_aside |= key.endswith("_g") and f"{key[:-1]}v" in self.tensors
            if len(tensor.shape) == 2 and tensor.is_float and not is_owned and not is_aside:
                name = name_in_use(key, self.tensors)
                found.setdefault(name, name)
        return found

    def matrix(self, layer: str) -> LazyTensor:
        """The layer's weight as the model uses it, in its stored layout."""
        parameters, key = EffectiveWeights(self.tensors), self.layers[layer]
        return LazyTensor(*parameters.describe(key), partial(parameters.read, key))


def _inferred_modules(tensors: Mapping[str, LazyTensor], listed: Sequence[str]) -> list[Module]:
    modules: dict[str, Module] = {"": Module("")}
    children: dict[str, list[str]] = defaultdict(list)

    def declare(path: str) -> Module:
        if len(path) > LONGEST_NAME:
            raise FormatError(f"the name {shown(path)} is over {LONGEST_NAME} characters")
        if path not in modules:
            parent, _, name = path.rpartition(".")
            declare(parent).has_children = True
            children[parent].append(name)
            modules[path] = Module(path)
        return modules[path]

    owners = {key.rpartition(".")[0] for key in tensors}
    # Keys that were renamed in place leave the list of modules stale.
    for path in listed if owners <= set(listed) else ():
        declare(path)
    for key, tensor in tensors.items():
        owner, _, name = key.rpartition(".")
        declare(owner).attributes[name] = tensor

    ordered, pending = [], [modules[""]]
    while pending:
        module = pending.pop()
        ordered.append(module)
        names, sequence = children[module.path], None
        if all(map(_NUMBER.fullmatch, names)):
            names = _with_gaps(names)
            sequence = module.path if module.sequence is None else module.sequence
        for name in filter(None, reversed(names)):
            path = join(module.path, name)
            pending.append(modules.get(path) or Module(path))
            pending[-1].sequence = sequence
    return ordered


def _with_gaps(names: Sequence[str]) -> list[str]:
    """In order, and with the ends of each gap: a missing number is a module without weights."""
    filled: list[str] = []
    for name in sorted(names, key=int):
        missing = range(int(filled[-1]) + 1 if filled else 0, int(name))
        filled += map(str, sorted({*missing[:1], *missing[-1:]}))
        filled.append(name)
    return filled
