"""The modules in a pickle, whether it holds objects, state dicts or bare tuples."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sparse8.errors import FormatError, shown
from sparse8.formats.lazy_tensor import LazyTensor
from sparse8.formats.pytorch.archive import PickledTensor
from sparse8.formats.pytorch.unpickle import LONGEST_NAME, Instance
from sparse8.spec.state import PYTORCH_FIELDS

PACKED = "_packed_params"
_SEQUENTIALS = "Sequential", "LinearReLU", "LinearBn1d"
# These hooks only compute a weight, from tensors that the file holds.
_WEIGHT_HOOKS = "torch.nn.utils."


@dataclass(eq=False)
class Module:
    path: str
    kind: str = ""
    """The class, with its package. A state dict doesn't record it."""
    attributes: dict[str, Any] = field(default_factory=dict)
    sequence: str | None = None
    """The path of the outermost `Sequential` that is known to run this module in its turn."""
    has_children: bool = False
    is_under_code: bool = False
    """Whether a hook, or a `forward` other than `Sequential`'s, runs around it."""

    @property
    def class_name(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def is_torchs(self) -> bool:
        """Whether its class is PyTorch's own, so that the name tells what it does."""
        return self.kind.removeprefix("__torch__.").startswith("torch.") and not self.has_hooks

    @property
    def is_sequential(self) -> bool:
        """Whether it is known to run its children in turn, and nothing else."""
        return self.is_torchs and self.class_name in _SEQUENTIALS

    @property
    def is_fused(self) -> bool:
        return ".intrinsic." in self.kind

    @property
    def has_hooks(self) -> bool:
        tables = (self.attributes.get(name) for name in ("_forward_pre_hooks", "_forward_hooks"))
        hooks = (hook for table in tables for hook in mapping_of(table).values())
        return "forward" in self.attributes or not all(
            isinstance(hook, Instance) and hook.kind.startswith(_WEIGHT_HOOKS) for hook in hooks
        )

    @property
    def is_numbered(self) -> bool:
        """As in a Sequential, which a state dict shows in no other way."""
        return self.path.rpartition(".")[2].isdigit()

    @property
    def label(self) -> str:
        return f"the module {shown(self.path)}" + (f" ({shown(self.class_name)})" * bool(self.kind))

    @property
    def tensors(self) -> dict[str, PickledTensor]:
        found = ((name, PickledTensor.of(value)) for name, value in self.attributes.items())
        return {name: tensor for name, tensor in found if tensor}

    @property
    def tensor_names(self) -> list[str]:
        """Those of its tensors of any sort, even one that can't be read."""
        return [name for name, value in self.attributes.items() if is_tensor(value)]

    @property
    def packed(self) -> tuple[Any, ...] | None:
        return packed_tuple(self.attributes.get(PACKED))


def is_tensor(value: Any) -> bool:
    if isinstance(value, Instance):
        return value.kind.startswith("torch.") and "._rebuild_" in value.kind
    return isinstance(value, LazyTensor)


def packed_tuple(value: Any) -> tuple[Any, ...] | None:
    """A linear layer's 12-tuple or `(weight, bias, ...)`, out of PyTorch's wrappers."""
    for _ in range(8):
        match value:
            case tuple((int(), *_)) if len(value) == len(PYTORCH_FIELDS):
                return value
            case tuple((inner, str())):  # __getstate__ adds the class name
                value = inner
            case tuple((first, _, *_)) if len(value) <= 6 and (weight := PickledTensor.of(first)):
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
    pending: list[tuple[str, Any, str | None, bool]] = [("", root, None, False)]
    seen: set[int] = set()
    while pending:
        path, value, sequence, is_under_code = pending.pop()
        if packed_tuple(value):
            yield Module(path, attributes={PACKED: value}, is_under_code=is_under_code)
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
            module.is_under_code = is_under_code or module.has_hooks
            yield module
            if not module.is_sequential:
                sequence, is_under_code = None, True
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
        for name in reversed(children):
            pending.append((join(path, name), children[name], sequence, is_under_code))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _is_nest(value: Any) -> bool:
    return isinstance(value, Instance | dict | list | tuple) and not is_tensor(value)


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
        name: Module(join(path, name), attributes={"version": mapping_of(entry).get("version")})
        for name, entry in versions.items()
        if PACKED not in name
    }
    for key, value in items.items():
        owner, _, name = key.rpartition(".")
        if name == PACKED:
            owner = owner.removesuffix(PACKED).removesuffix(".")
        elif not is_tensor(value):
            continue
        modules.setdefault(owner, Module(join(path, owner))).attributes[name] = value
    for name in filter(None, modules):
        if parent := modules.get(name.rpartition(".")[0]):
            parent.has_children = True
    return list(modules.values())
