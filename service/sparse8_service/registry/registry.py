"""Models by name and version: served from memory, kept in the store."""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

from sparse8 import formats
from sparse8.errors import LimitError, Sparse8Error, option, shown
from sparse8.runtime import trim_heap
from sparse8.spec import ModelState
from sparse8_service.errors import DamagedModelError, RequestError, StoreError, UnknownModelError
from sparse8_service.process.executors import Executors
from sparse8_service.process.settings import Settings
from sparse8_service.registry import conversion
from sparse8_service.registry.leases import LEASE_SECONDS, Leases
from sparse8_service.registry.models import pack
from sparse8_service.registry.residency import SMALL_FILE_BYTES, Residency, Resident
from sparse8_service.registry.store.versions import NAME_PATTERN, Published, Store
from sparse8_service.registry.summaries import StoredVersion

_NAME = re.compile(NAME_PATTERN)


class Registry:
    def __init__(self, store: Store, settings: Settings, executors: Executors) -> None:
        self._settings = settings
        self._store = store
        self._executors = executors
        self._loading: dict[tuple[str, int], asyncio.Task[Resident]] = {}
        self._damaged: dict[str, set[int]] = {}
        self._last_served: dict[str, int] = {}
        self.residency = Residency(settings.max_memory)
        self.leases = Leases(store, executors, self._tidy)

    async def get(self, name: str, version: int | None) -> Resident:
        """The given version, or the highest live one, loaded if need be."""
        chosen = await self.resolve(name, version)
        resident = self.residency.versions(name).get(chosen)
        if resident is None:
            resident = await self._get_from_store(name, version, chosen)
        self.residency.use(resident)
        if version is None:
            self._last_served[name] = resident.version
        else:
            resident.pinned_at = monotonic()
        return resident

    async def resolve(self, name: str, version: int | None) -> int:
        check_name(name)
        live = await self.leases.live(name, version)
        if not live or (version is not None and version not in live):
            raise _unknown(name, version)
        return live[-1] if version is None else version

    async def entries(self) -> list[StoredVersion]:
        catalog = await self._executors.listings.submit(self._store.catalog)
        return [
            StoredVersion(
                name=name,
                version=str(version),
                state="UNAVAILABLE" if version in self._damaged.get(name, ()) else "READY",
                bytes=details.size,
                created=datetime.fromtimestamp(int(details.written_at), UTC),
                default=version == next(reversed(versions)),
            )
            for name, versions in catalog.items()
            for version, details in versions.items()
        ]

    def read(self, name: str, version: int) -> bytes:
        """The stored file. This blocks."""
        data = self._store.read(name, version)
        if data is None:
            raise _unknown(name, version)
        return data

    def read_checked(self, name: str, version: int) -> tuple[bytes, ModelState]:
        """The stored file, and what it defines. This blocks."""
        stored = self.read(name, version)
        try:
            return stored, conversion.read_stored(stored)
        except Sparse8Error as error:
            raise DamagedModelError.of(name, version, error) from None

    async def publish(self, name: str, stored: bytes) -> tuple[Published, Resident]:
        """Pack a model and make it durable. Other replicas serve it after `settle`.

        `stored` must come straight from `conversion.to_stored` or `read_checked`, which check it.
        """
        model, published = await self._executors.writes.submit(
            lambda: (
                pack(formats.read_back(stored), self._settings),
                self._store.publish(name, stored),
            )
        )
        resident = Resident(name, published.version, model, len(stored))
        self._keep(resident)
        with suppress(StoreError):
            await self.leases.refresh(name)
        return published, resident

    async def delete(self, name: str, version: int | None) -> None:
        check_name(name)
        writes = self._executors.writes
        if not await writes.submit(self._store.delete, name, version):
            if (await writes.submit(self._store.listing, name)).deleted:
                await self.settle()  # this may be the retry of a delete that is still settling
            raise _unknown(name, version)
        with suppress(StoreError):
            await self.leases.refresh(name)

    @staticmethod
    async def settle() -> None:
        """Wait until no replica trusts a listing from before now."""
        await asyncio.sleep(LEASE_SECONDS * 1.01)  # clocks differ a little in rate

    async def _get_from_store(self, name: str, version: int | None, chosen: int) -> Resident:
        if self.leases.is_lost(name):
            # What is loaded keeps serving, but an outage never brings a replaced version back.
            loaded = self.residency.versions(name)
            if version is None and max(loaded, default=0) >= self._last_served.get(name, 1):
                return loaded[max(loaded)]
            await self.leases.refresh(name)  # this fails much sooner than a transfer
        key = name, chosen
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(name, chosen))
        try:
            return await asyncio.shield(self._loading[key])
        except (UnknownModelError, StoreError):
            # Since the listing, the version may have been deleted or the store lost.
            with suppress(StoreError):
                await self.leases.refresh(name)
            if self.leases.is_lost(name) or chosen != await self.resolve(name, version):
                return await self.get(name, version)
            raise

    async def _load(self, name: str, version: int) -> Resident:
        loads = self._executors.loads
        try:
            size = await loads.submit(self._store.size, name, version) or 0
            async with self.residency.room_to_load(name, version, size):
                if size > SMALL_FILE_BYTES:  # of the models that left to make room
                    await loads.submit(trim_heap)
                resident = await loads.submit(self._read_and_pack, name, version)
                self._keep(resident)
                if size > SMALL_FILE_BYTES:
                    await loads.submit(trim_heap)
        except DamagedModelError:
            self._damaged.setdefault(name, set()).add(version)
            raise
        finally:
            del self._loading[name, version]
        return resident

    def _read_and_pack(self, name: str, version: int) -> Resident:
        stored = self.read(name, version)
        try:
            definition = conversion.read_stored(stored)
            return Resident(name, version, pack(definition, self._settings), len(stored))
        except LimitError as error:  # the file is sound, and another replica may have room
            raise LimitError(
                f"loading failed: {error}, which {option('max_call_bytes')} sets"
            ) from None
        except Sparse8Error as error:
            raise DamagedModelError.of(name, version, error) from None

    def _keep(self, resident: Resident) -> None:
        self._damaged.get(resident.name, set()).discard(resident.version)
        self.residency.add(resident)

    def _tidy(self, name: str, live: list[int], listed_at: float) -> None:
        """Forget what a listing shows to be deleted."""
        self.residency.tidy(name, live, listed_at)
        if damaged := self._damaged.pop(name, set()).intersection(live):
            self._damaged[name] = damaged
        if not live:
            self._last_served.pop(name, None)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise RequestError(
            f"name is {shown(name)}; it must be 1 to 128 of A-Za-z0-9._- "
            "and start with a letter or digit"
        )


def parse_version(version: str | None) -> int | None:
    if version is not None and not (version.isascii() and version.isdigit() and len(version) <= 18):
        raise RequestError(f"version is {shown(version)}; it must be a number of 1 to 18 digits")
    return None if version is None else int(version)


def _unknown(name: str, version: int | None) -> UnknownModelError:
    which = "no model" if version is None else f"no version {version} of a model"
    return UnknownModelError(f"there is {which} named {shown(name)}; GET /v2/models lists them")
