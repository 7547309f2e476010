"""A store that hangs, which a directory will not do on request."""

import asyncio
import threading

import pytest

from sparse8_service.errors import StoreError
from sparse8_service.process.executors import Executors
from sparse8_service.process.settings import Settings
from sparse8_service.registry import leases
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.store.directory import Directory
from sparse8_service.registry.store.versions import Store
from tests.service.calls import file_of, marked


class Unreliable(Directory):
    def __init__(self, root):
        super().__init__(root)
        self.answering = threading.Event()
        self.answering.set()
        self.always_answered = ""
        self.failing = set()

    def keys(self, folder):
        if folder != self.always_answered:
            self.answering.wait(60)
        if "keys" in self.failing:
            raise StoreError("no listing")
        return super().keys(folder)

    def read(self, key):
        if "read" in self.failing:
            raise StoreError("no file")
        return super().read(key)


@pytest.fixture
def files(tmp_path):
    return Unreliable(tmp_path)


def after_a_swap(files, story, max_memory=2**20):
    """Run `story` on a replica that has loaded version 1, once version 2 is in the store."""

    async def run():
        executors = Executors(max_uploads=1)
        registry = Registry(Store(files), Settings(max_memory=max_memory), executors)
        await registry.publish("m", file_of(marked(1)))
        Store(files).publish("m", file_of(marked(2)))
        try:
            await story(registry)
        finally:
            files.answering.set()
            executors.close()

    asyncio.run(run())


def test_a_hung_store_leaves_the_loaded_version_serving(files, monkeypatch):
    async def story(registry):
        files.answering.clear()
        await registry.settle()
        with monkeypatch.context() as patch:
            patch.setattr(leases, "PATIENCE_SECONDS", 0.05)
            assert (await registry.get("m", None)).version == 1
        assert registry.leases.staleness() > leases.LEASE_SECONDS
        files.answering.set()
        await registry.leases.refresh("m")
        assert ((await registry.get("m", None)).version, registry.leases.staleness()) == (2, 0)

    after_a_swap(files, story)


def test_an_older_version_stands_in_only_while_the_store_is_lost(files):
    async def story(registry):
        await registry.leases.refresh("m")
        files.failing = {"read"}
        with pytest.raises(StoreError, match="no file"):
            await registry.get("m", None)
        files.failing = {"read", "keys"}
        assert (await registry.get("m", None)).version == 1
        with pytest.raises(StoreError):
            await registry.get("m", 2)

    after_a_swap(files, story)


def test_a_version_deleted_between_listing_and_loading_gives_way(files):
    async def story(registry):
        await registry.leases.refresh("m")
        Store(files).delete("m", 2)
        assert (await registry.get("m", None)).version == 1

    after_a_swap(files, story)


def test_an_outage_never_brings_a_replaced_version_back(files):
    async def story(registry):
        await registry.leases.refresh("m")
        assert [(await registry.get("m", wanted)).version for wanted in (None, 1)] == [2, 1]
        files.failing = {"read", "keys"}
        with pytest.raises(StoreError):
            await registry.get("m", None)

    after_a_swap(files, story, max_memory=1)


def test_slow_listings_and_misses_hold_up_no_renewal(files):
    async def story(registry):
        files.always_answered = "m"
        files.answering.clear()
        slow = [registry.entries() for _ in range(32)]
        slow += [registry.leases.live(f"unknown{index}") for index in range(32)]
        waiting = asyncio.gather(*slow)
        await registry.settle()
        assert (await registry.get("m", None)).version == 2
        files.answering.set()
        await waiting

    after_a_swap(files, story)
