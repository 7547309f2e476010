"""Models to and from files, in the format that the extension names."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from sparse8 import forks, formats
from sparse8.errors import ParameterError, shown
from sparse8.runtime.heap import trim_heap
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.spec.state import LayerState


@forks.delayed()
def load(path: str | PathLike[str], layers: Sequence[str] | None = None) -> Model | Network:
    """Open a model's file: as a `Model` if it holds a chain, and otherwise as a `Network`.

    `layers` picks and orders the file's layers by name, as `sparse8 inspect` lists them.
    If the file can't show what runs around them, a `Sparse8Warning` gives the chain as it will run.
    """
    found = formats.read_file(path, layers)
    if not isinstance(found, list):
        network = Network(found)
        del found
        trim_heap()
        return network
    return Model([SparseLinear.from_state(state) for state in found])


@forks.delayed()
def save(model: Model | Network | SparseLinear, path: str | PathLike[str]) -> None:
    """Write a model, a network or a layer, in the format that the extension names."""
    formats.write_file(definition(model), path)


def definition(model: Model | Network | SparseLinear) -> Any:
    if isinstance(model, Network):
        return model.to_state()
    if not isinstance(model, Model | SparseLinear):
        raise ParameterError(
            f"model is {shown(model)}; it must be a Model, a Network or a SparseLinear"
        )
    layers = model.layers if isinstance(model, Model) else [model]
    return [LayerState.parse(layer.to_state()) for layer in layers]
