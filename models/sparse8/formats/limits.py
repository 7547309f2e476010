"""How much a file may ask of us."""

import sys
from dataclasses import dataclass

from sparse8.errors import LimitError, option, shown
from sparse8.spec.state import LayerState


@dataclass(frozen=True)
class Limits:
    max_inflated_bytes: int = 16 * 2**30
    max_features: int = 2**24
    max_layers: int = 1024
    max_json_depth: int = 64
    max_nodes: int = 100_000
    untrusted: bool = False
    """Whether to refuse a network that may loop, or that has operators of unknown domains."""

    def check(self, limit: str, found: int, what: str) -> None:
        allowed = getattr(self, limit)
        if found > allowed:
            raise LimitError(f"{what} is {shown(found)}; {option(limit)} allows at most {allowed}")

    def check_layer(self, state: LayerState, weight_bytes: int) -> None:
        """`weight_bytes` counts this layer and those before it, which may share stored weights."""
        self.check("max_features", state.out_features, "out_features")
        self.check("max_features", state.in_features, "in_features")
        self.check("max_inflated_bytes", weight_bytes, "the size of the layers' weights")


DEFAULT_LIMITS = Limits()
NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize, max_nodes=sys.maxsize)
