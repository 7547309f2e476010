"""A module's arguments and results, as flat lists of named tensors."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from sparse8.errors import TensorError, shown


class ForwardCall:
    """One sample: a tensor, a tuple of arguments, or a dict of keyword arguments."""

    def __init__(self, module: nn.Module, sample: Any) -> None:
        if not isinstance(sample, Tensor | tuple | list | Mapping):
            raise TensorError(
                f"a sample is {shown(sample)}; it must be a tensor, a tuple of arguments or a "
                "dict of keyword arguments"
            )
        if isinstance(sample, Mapping):
            arguments: tuple[Any, ...] = (), dict(sorted(sample.items()))
        else:
            arguments = (sample,) if isinstance(sample, Tensor) else tuple(sample), {}
        signature = inspect.signature(module.forward)
        try:
            signature.bind(*arguments[0], **arguments[1])
        except TypeError as error:
            raise TensorError(f"a sample does not fit the module's forward: {error}") from None
        leaves, self._structure = tree_flatten_with_path(arguments)
        self._leaves = {_name(path, list(signature.parameters)): leaf for path, leaf in leaves}
        if isinstance(sample, Mapping):
            order = sorted(self._leaves, key=lambda name: [*sample, name].index(name))
        else:
            order = list(self._leaves)
        self.tensors: dict[str, Tensor] = {
            name: self._leaves[name].detach()
            for name in order
            if isinstance(self._leaves[name], Tensor)
        }
        if not self.tensors:
            raise TensorError(f"a sample is {shown(sample)}; it must hold a PyTorch tensor")

    @property
    def form(self) -> dict[str, str]:
        """What all samples must share: each tensor's type and rank, and every other value."""
        return {
            name: f"{leaf.ndim}-D {leaf.dtype}" if isinstance(leaf, Tensor) else repr(leaf)
            for name, leaf in self._leaves.items()
        }

    def run(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The module's results, with other tensors in place of this sample's."""
        leaves = (self._leaves | dict(tensors)).values()
        positional, keywords = tree_unflatten(leaves, self._structure)
        results = dict(_named(module(*positional, **keywords), ""))
        return {f"{name}_output" if name in tensors else name: y for name, y in results.items()}


def _name(path: tuple[Any, ...], parameters: list[str]) -> str:
    first, *rest = (str(getattr(step, "key", getattr(step, "idx", step))) for step in path[1:])
    if path[0].idx == 0:
        first = parameters[int(first)] if int(first) < len(parameters) else f"input_{first}"
    return "_".join([first, *rest])


def _named(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, value in result.items():
            yield from _named(value, f"{name}_{key}" if name else str(key))
    elif isinstance(result, tuple | list):
        for at, value in enumerate(result):
            yield from _named(value, f"{name or 'output'}_{at}")


class Positional(nn.Module):
    """The module as the exporter wants it: tensors in, and tensors out."""

    def __init__(self, module: nn.Module, call: ForwardCall) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self._call.tensors, tensors, strict=True))
        return tuple(self._call.run(self.module, named).values())
