"""What the definitions of a chain and of a network have in common, and a chain's definition."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.state import LayerState, check_chain


class ModelState(ABC):
    """A validated model: a `ChainState` or a `NetworkState`."""

    kind: ClassVar[Literal["chain", "network"]]
    metadata: Metadata

    @property
    @abstractmethod
    def named_layers(self) -> Mapping[str, LayerState]: ...

    @abstractmethod
    def replace(self, **fields: Any) -> Self: ...

    @property
    def sparsity(self) -> float:
        """The share of weights removed: the one figure that every command and page gives."""
        if self.metadata.sparsity is not None:
            return self.metadata.sparsity
        layers = self.named_layers.values()
        sizes = [layer.out_features * layer.in_features for layer in layers]
        absent = sum(size * layer.sparsity for size, layer in zip(sizes, layers, strict=True))
        return absent / sum(sizes)


@dataclass(frozen=True, eq=False, repr=False)
class ChainState(ModelState):
    """One or more layers, each feeding the next."""

    kind = "chain"
    layers: Sequence[LayerState]
    metadata: Metadata = NO_METADATA

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        check_chain(self.layers)

    @property
    def named_layers(self) -> Mapping[str, LayerState]:
        return {str(index): layer for index, layer in enumerate(self.layers)}

    def replace(self, **fields: Any) -> Self:
        return replace(self, **fields)

    def __iter__(self) -> Iterator[LayerState]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int) -> LayerState:
        return self.layers[index]
