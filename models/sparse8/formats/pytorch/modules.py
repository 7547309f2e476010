"""The modules in a pickle, whether it holds objects, state dicts or bare tuples."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sparse8.errors import FormatError, shown
from sparse8.formats.pytorch.archive import Tensor
from sparse8.formats.pytorch.unpickle import LONGEST_NAME, Instance
from sparse8.spec.state import PYTORCH_FIELDS

PACKED = "_packed_params"


@dataclass(eq=False)
class Module:
    path: str
    kind: str = ""
    """The class, with its package. A state dict doesn't record it."""
    attributes: dict[str, Any] = field(default_factory=dict)
    sequence: str | None = None
    """The path of the outermost `Sequential` that is known to run this module in its turn."""
    has_children: bool = False

    @property
    def class_name(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def is_numbered(self) -> bool:
        """As in a Sequential, which a state dict shows in no other way."""
        return self.path.rpartition(".")[2].isdigit()

    @property
    def label(self) -> str:
        return f"the module {shown(self.path)}" + (f" ({shown(self.class_name)})" * bool(self.kind))

    @property
    def tensors(self) -> dict[str, Tensor]:
        found = ((name, Tensor.of(value)) for name, value in self.attributes.items())
        return {name: tensor for name, tensor in found if tensor}

    @property
    def packed(self) -> tuple[Any, ...] | None:
        return packed_tuple(self.attributes.get(PACKED))


def packed_tuple(value: Any) -> tuple[Any, ...] | None:
    """A linear layer's 12-tuple or `(weight, bias, ...)`, out of PyTorch's wrappers."""
    for _ in range(8):
        match value:
            case tuple((int(), *_)) if len(value) == len(PYTORCH_FIELDS):
                return value
            case tuple((inner, str())):  # __getstate__ adds the class name
                value = inner
            case tuple((first, _, *_)) if len(value) <= 6 and (weight := Tensor.of(first)):
                return value if len(weight.shape) == 2 else None
            case tuple((Instance() as inner, bool(), _)):  # with `training` and `dtype`
                value = inner
            case Instance(state=dict(state)):
                value = state.get(PACKED) if "PackedParams" in value.kind else None
            case Instance(state=state):
                value = state
            case _:
                break
    return None


def walk(root: Any, most_steps: int) -> Iterator[Module]:
    """Every module, in the order of its declaration."""
    pending: list[tuple[str, Any, str | None]] = [("", root, None)]
    seen: set[int] = set()
    while pending:
        path, value, sequence = pending.pop()
        if packed_tuple(value):
            yield Module(path, attributes={PACKED: value})
            continue
        if id(value) in seen and _attributes(value) is None:
            continue
        seen.add(id(value))

        children: dict[str, Any] = {}
        if (parts := _attributes(value)) is not None:
            attributes = {name: item for part in parts for name, item in part.items()}
            module = Module(path, value.kind, attributes, sequence)
            if PACKED not in attributes:
                children = {name: item for name, item in attributes.items() if _is_module(item)}
            module.has_children = bool(children)
            yield module
            if module.class_name != "Sequential":
                sequence = None
            elif sequence is None:
                sequence = path
            most_steps -= sum(map(len, parts))
        elif isinstance(value, list | tuple):
            children = {str(index): item for index, item in enumerate(value) if _is_nest(item)}
        elif items := mapping_of(value):
            yield from _state_dict_modules(path, items, _versions(value))
            children = {k: v for k, v in items.items() if _is_nest(v) and PACKED not in k}
            most_steps -= len(items) + len(_versions(value))

        if most_steps < 0 or len(path) > LONGEST_NAME:
            raise FormatError(f"the pickle is nested too deep, or in a circle, at {shown(path)}")
        pending += [(_join(path, name), children[name], sequence) for name in reversed(children)]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _is_nest(value: Any) -> bool:
    return isinstance(value, Instance | dict | list | tuple) and not Tensor.of(value)


def mapping_of(value: Any) -> dict[str, Any]:
    """The items of a dict or of its subclass; none for anything else."""
    if isinstance(value, Instance):
        return value.items
    return value if isinstance(value, dict) else {}


def _attributes(value: Any) -> list[dict[str, Any]] | None:
    """The mappings that hold a module's attributes; None if `value` is no module."""
    match value:
        case Instance("torch.fx.graph_module.reduce_graph_module", (dict(state), *_)):
            pass
        case Instance(state=dict(state)) if "_modules" in state or "training" in state:
            pass
        case Instance(kind) if kind.startswith("__torch__.") or ".quantized.modules." in kind:
            return []  # it has a __getstate__ of its own, as a convolution does
        case _:
            return None
    return [state, *(mapping_of(state.get(key)) for key in ("_parameters", "_buffers", "_modules"))]


def _is_module(value: Any) -> bool:
    return _attributes(value) is not None or packed_tuple(value) is not None


def _versions(state_dict: Any) -> dict[str, Any]:
    """PyTorch lists every module here, those without weights too."""
    state = state_dict.state if isinstance(state_dict, Instance) else None
    return mapping_of(mapping_of(state).get("_metadata"))


def _state_dict_modules(path: str, items: dict[str, Any], versions: dict[str, Any]) -> list[Module]:
    modules = {
        name: Module(_join(path, name), attributes={"version": mapping_of(entry).get("version")})
        for name, entry in versions.items()
        if PACKED not in name
    }
    for key, value in items.items():
        owner, _, name = key.rpartition(".")
        if name == PACKED:
            owner = owner.removesuffix(PACKED).removesuffix(".")
        elif not Tensor.of(value):
            continue
        modules.setdefault(owner, Module(_join(path, owner))).attributes[name] = value
    for name in filter(None, modules):
        if parent := modules.get(name.rpartition(".")[0]):
            parent.has_children = True
    return list(modules.values())
