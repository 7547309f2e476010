"""Models by name and version: served from memory, kept in the store."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from sparse8.errors import Sparse8Error, shown
from sparse8.layer import SparseLinear
from sparse8.model import Model
from sparse8_service import conversion
from sparse8_service.catalog import LEASE_SECONDS, Catalog
from sparse8_service.errors import DamagedModelError, RequestError, StoreError, UnknownModelError
from sparse8_service.memory import Memory, Resident
from sparse8_service.schemas import LayerSummary, ModelEntry
from sparse8_service.store.versions import NAME_PATTERN, Published, Store

T = TypeVar("T")
_NAME = re.compile(NAME_PATTERN)


class Registry:
    def __init__(self, store: Store, max_memory: int) -> None:
        self._store = store
        # Apart, so that a slow transfer never holds up the renewal of a lease.
        self._listings = ThreadPoolExecutor(16, "sparse8-listing")
        self._transfers = ThreadPoolExecutor(4, "sparse8-transfer")
        self._loading: dict[tuple[str, int], asyncio.Task[Resident]] = {}
        self._damaged: set[tuple[str, int]] = set()
        self.memory = Memory(max_memory)
        self.catalog = Catalog(store, self._listings, self.memory.tidy)

    def close(self) -> None:
        self._listings.shutdown(wait=False, cancel_futures=True)
        self._transfers.shutdown(wait=False, cancel_futures=True)

    async def get(self, name: str, version: int | None) -> Resident:
        """The given version, or the highest live one, loaded if need be."""
        chosen = await self.resolve(name, version)
        resident = self.memory.versions(name).get(chosen)
        if resident is None:
            resident = await self._get_from_store(name, version, chosen)
        resident.used_at = monotonic()
        if version is not None:
            resident.pinned_at = resident.used_at
        return resident

    async def resolve(self, name: str, version: int | None) -> int:
        check_name(name)
        live = await self.catalog.live(name, version)
        if not live or (version is not None and version not in live):
            raise _unknown(name, version)
        return live[-1] if version is None else version

    async def entries(self) -> list[ModelEntry]:
        listings = await asyncio.wrap_future(self._listings.submit(self._store.listings))
        return [
            ModelEntry(
                name=name,
                version=str(version),
                state="UNAVAILABLE" if (name, version) in self._damaged else "READY",
            )
            for name, listing in listings.items()
            for version in listing.live
        ]

    async def stored(self, name: str, version: int) -> bytes:
        data = await self._transfer(self._store.read, name, version)
        if data is None:
            raise _unknown(name, version)
        return data

    async def publish(self, name: str, stored: bytes) -> tuple[Published, list[LayerSummary]]:
        """Pack a model and make it durable. Other replicas serve it after `settle`."""
        model, layers = await self._transfer(_pack, stored)
        published = await self._transfer(self._store.publish, name, stored)
        with suppress(StoreError):
            await self.catalog.refresh(name)
        self._keep(Resident(name, published.version, model, layers))
        return published, layers

    async def delete(self, name: str, version: int | None) -> None:
        check_name(name)
        if not await self._transfer(self._store.delete, name, version):
            raise _unknown(name, version)
        with suppress(StoreError):
            await self.catalog.refresh(name)

    @staticmethod
    async def settle() -> None:
        """Wait until no replica trusts a listing from before now."""
        await asyncio.sleep(LEASE_SECONDS * 1.01)  # clocks differ a little in rate

    async def _get_from_store(self, name: str, version: int | None, chosen: int) -> Resident:
        key = name, chosen
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(name, chosen))
        try:
            return await asyncio.shield(self._loading[key])
        except UnknownModelError:
            # It was deleted after we listed it, so an older version may be the highest now.
            if version is None and chosen not in await self.catalog.refresh(name):
                return await self.get(name, None)
            raise
        except StoreError:
            loaded = self.memory.versions(name)
            if version is None and loaded:
                return loaded[max(loaded)]
            raise

    async def _load(self, name: str, version: int) -> Resident:
        key = name, version
        try:
            stored = await self.stored(name, version)
            try:
                model, layers = await self._transfer(_pack, stored)
            except Sparse8Error as error:
                self._damaged.add(key)
                raise DamagedModelError.of(name, version, error) from None
        finally:
            del self._loading[key]
        resident = Resident(name, version, model, layers)
        self._keep(resident)
        return resident

    def _keep(self, resident: Resident) -> None:
        self._damaged.discard((resident.name, resident.version))
        self.memory.add(resident)

    async def _transfer(self, job: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._transfers.submit(job, *arguments))


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise RequestError(
            f"name is {shown(name)}; it must be 1 to 128 of A-Za-z0-9._- "
            "and start with a letter or digit"
        )


def _unknown(name: str, version: int | None) -> UnknownModelError:
    which = "no model" if version is None else f"no version {version} of a model"
    return UnknownModelError(f"there is {which} named {shown(name)}; GET /v2/models lists them")


def _pack(stored: bytes) -> tuple[Model, list[LayerSummary]]:
    states = conversion.read_stored(stored)
    layers = [SparseLinear.from_state(state) for state in states]
    summaries = [LayerSummary.of(s, layer.nbytes) for s, layer in zip(states, layers, strict=True)]
    return Model(layers), summaries
