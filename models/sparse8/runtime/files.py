"""Models to and from files, in the format that the extension names."""

from collections.abc import Sequence
from os import PathLike

from sparse8 import forks, formats
from sparse8.errors import ParameterError, shown
from sparse8.runtime.layer import SparseLinear
from sparse8.runtime.malloc_trim import trim_heap
from sparse8.runtime.model import Model
from sparse8.runtime.network.engine import Network
from sparse8.runtime.text_model import TextModel
from sparse8.spec.model import ChainState, ModelState
from sparse8.spec.network import NetworkState


@forks.delayed()
def load(path: str | PathLike[str], layers: Sequence[str] | None = None) -> Model | Network:
    """Open a model's file: as a `Model` if it holds a chain, and otherwise as a `Network`.

    A network that carries a tokenizer is a `TextModel`.

    `layers` picks and orders the file's layers by name, as `sparse8 inspect` lists them.
    If the file can't show what runs around them, a `Sparse8Warning` gives the chain as it will run.
    """
    model = build(formats.read_file(path, layers))
    trim_heap()
    return model


def build(state: ModelState, max_call_bytes: int | None = None) -> Model | Network:
    """Pack a model's layers for this CPU."""
    if isinstance(state, ChainState):
        return Model.from_state(state)
    assert isinstance(state, NetworkState)
    return (TextModel if state.metadata.text else Network)(state, max_call_bytes)


@forks.delayed()
def save(model: Model | Network | SparseLinear, path: str | PathLike[str]) -> None:
    """Write a model, a network or a layer, in the format that the extension names."""
    formats.write_file(definition(model), path)


def definition(model: Model | Network | SparseLinear) -> ModelState:
    if not isinstance(model, Model | Network | SparseLinear):
        raise ParameterError(
            f"model is {shown(model)}; it must be a Model, a Network or a SparseLinear"
        )
    return (Model([model]) if isinstance(model, SparseLinear) else model).to_state()
