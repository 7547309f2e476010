"""The packed models that are in memory, and room for those on their way in."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from sparse8_service.registry.models.interface import PackedModel

# A replaced version stays for this long after a request that named it.
PINNED_SECONDS = 60.0
#: A file up to this size loads at once, whatever else is loading.
SMALL_FILE_BYTES = 2**22
# Over a file's size: the most that loading takes, and what a new model takes once packed.
_LOAD_PEAK, _LIKELY_PACKED = 6.5, 2.25
_POLL_SECONDS = 0.005


@dataclass(slots=True, eq=False)
class Resident:
    name: str
    version: int
    model: PackedModel
    #: The size of its stored file.
    file_bytes: int
    loaded_at: float = field(default_factory=monotonic)
    pinned_at: float = -math.inf
    calls: int = 0  # in flight
    #: The room that the last large request needed for its call, over its own size.
    room_per_request_byte: float = 1.0

    @property
    def nbytes(self) -> int:
        return self.model.nbytes


class Residency:
    """A request holds its own reference, so a model can leave at any time."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._names: dict[str, dict[int, Resident]] = {}
        self._oldest_first: OrderedDict[Resident, None] = OrderedDict()
        self._kept_bytes = self._loading_bytes = 0
        #: Large models that were dropped, but that calls in flight still keep in memory.
        self._lingering: set[Resident] = set()
        #: By name and version, the size of each model that has been in memory.
        self._known_bytes: dict[str, dict[int, int]] = {}
        self._large_loads = asyncio.Lock()

    def __iter__(self) -> Iterator[Resident]:
        return iter(self._oldest_first)

    def versions(self, name: str) -> dict[int, Resident]:
        return self._names.get(name) or {}

    def use(self, resident: Resident) -> None:
        if resident in self._oldest_first:
            self._oldest_first.move_to_end(resident)

    def add(self, newcomer: Resident) -> None:
        """Keep `newcomer`, however large, and drop the least recently used to make room."""
        if twin := self.versions(newcomer.name).get(newcomer.version):
            self._drop(twin)
        self._shrink_to(self._max_bytes - newcomer.nbytes)
        self._names.setdefault(newcomer.name, {})[newcomer.version] = newcomer
        self._oldest_first[newcomer] = None
        self._kept_bytes += newcomer.nbytes
        self._known_bytes.setdefault(newcomer.name, {})[newcomer.version] = newcomer.nbytes

    @asynccontextmanager
    async def room_to_load(self, name: str, version: int, file_bytes: int) -> AsyncIterator[None]:
        """Loads share what the limit leaves free. Past that they go one at a time.

        Only the model's lasting size pushes others out. If its peak did, two models that fit
        together would push each other out for ever.
        """
        peak = int(_LOAD_PEAK * file_bytes)
        lasting = self._known_bytes.get(name, {}).get(version, int(_LIKELY_PACKED * file_bytes))
        if file_bytes > SMALL_FILE_BYTES:
            async with self._large_loads:
                while self._loading_bytes and self._bytes() + peak > self._max_bytes:
                    await asyncio.sleep(_POLL_SECONDS)
                self._shrink_to(self._max_bytes - lasting)
                while self._lingering and self._bytes() + peak > self._max_bytes:
                    await asyncio.sleep(_POLL_SECONDS)
        else:
            peak = 0
        self._loading_bytes += peak
        try:
            yield
        finally:
            self._loading_bytes -= peak

    def tidy(self, name: str, live: list[int], listed_at: float) -> None:
        """Drop versions that are deleted, or replaced by one in memory and no longer asked for."""
        known = self._known_bytes.pop(name, {})
        if known := {version: size for version, size in known.items() if version in live}:
            self._known_bytes[name] = known
        versions = self.versions(name)
        for version, resident in list(versions.items()):
            unpinned = monotonic() - resident.pinned_at > PINNED_SECONDS
            replaced = version in live[:-1] and live[-1] in versions
            deleted = version not in live and resident.loaded_at < listed_at
            if deleted or (replaced and unpinned):
                self._drop(resident)

    def end_call(self, resident: Resident) -> None:
        resident.calls -= 1
        if self._lingering and not resident.calls:
            self._lingering.discard(resident)

    def _bytes(self) -> int:
        lingering = sum(resident.nbytes for resident in self._lingering)
        return self._kept_bytes + lingering + self._loading_bytes

    def _shrink_to(self, size: int) -> None:
        while self._oldest_first and self._kept_bytes > size:
            self._drop(next(iter(self._oldest_first)))

    def _drop(self, resident: Resident) -> None:
        del self._oldest_first[resident], self._names[resident.name][resident.version]
        self._kept_bytes -= resident.nbytes
        if resident.calls and resident.nbytes > SMALL_FILE_BYTES:
            self._lingering.add(resident)
        if not self._names[resident.name]:
            del self._names[resident.name]
