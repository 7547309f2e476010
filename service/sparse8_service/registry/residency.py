"""The packed models that are in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

from sparse8.runtime import Model, Network
from sparse8_service.registry.summaries import LayerSummary

# A replaced version stays for this long after a request that named it.
PINNED_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class Resident:
    name: str
    version: int
    model: Model | Network
    layers: list[LayerSummary]
    loaded_at: float = field(default_factory=monotonic)
    used_at: float = field(default_factory=monotonic)
    pinned_at: float = -math.inf
    requests: int = 0
    calls: int = 0  # in flight
    hidden_features: int = field(init=False)  # the widest tensor between two layers

    def __post_init__(self) -> None:
        self.hidden_features = max((layer.out_features for layer in self.layers[:-1]), default=0)


class Residency:
    """A request holds its own reference, so a model can leave at any time."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._names: dict[str, dict[int, Resident]] = {}

    def __iter__(self) -> Iterator[Resident]:
        return (resident for versions in self._names.values() for resident in versions.values())

    def versions(self, name: str) -> dict[int, Resident]:
        return self._names.get(name) or {}

    def add(self, newcomer: Resident) -> None:
        """Keep `newcomer`, however large, and drop the least recently used to make room."""
        self._names.setdefault(newcomer.name, {})[newcomer.version] = newcomer
        excess = sum(resident.model.nbytes for resident in self) - self._max_bytes
        for resident in sorted(self, key=lambda resident: resident.used_at):
            if excess > 0 and resident is not newcomer:
                excess -= resident.model.nbytes
                self._drop(resident)

    def tidy(self, name: str, live: list[int], listed_at: float) -> None:
        """Drop versions that are deleted, or replaced by one in memory and no longer asked for."""
        versions = self.versions(name)
        for version, resident in list(versions.items()):
            unpinned = monotonic() - resident.pinned_at > PINNED_SECONDS
            replaced = version in live[:-1] and live[-1] in versions
            deleted = version not in live and resident.loaded_at < listed_at
            if deleted or (replaced and unpinned):
                self._drop(resident)

    def _drop(self, resident: Resident) -> None:
        del self._names[resident.name][resident.version]
        if not self._names[resident.name]:
            del self._names[resident.name]
