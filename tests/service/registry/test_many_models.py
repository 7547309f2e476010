"""What thousands of names cost, and what large models take on their way into memory."""

import asyncio
from time import monotonic
from types import SimpleNamespace

import pytest

from sparse8_service.errors import DamagedModelError, StoreError
from sparse8_service.process.executors import Executors
from sparse8_service.process.settings import Settings
from sparse8_service.registry import leases
from sparse8_service.registry.registry import Registry
from sparse8_service.registry.residency import Residency, Resident
from sparse8_service.registry.store.directory import Directory
from sparse8_service.registry.store.versions import Listing, Store
from tests.service.calls import file_of, marked

MiB = 2**20
NAMES = [f"m{index}" for index in range(500)]


class Counting:
    """Stands for the store and its threads, and for the clock."""

    def __init__(self):
        self.listed, self.reachable, self.now = [], True, 0.0
        self.renewals = self.misses = self
        self.leases = leases.Leases(self, self, lambda *_: None)

    async def submit(self, job, name):
        return job(name)

    def listing(self, name):
        self.listed.append(name)
        if not self.reachable:
            raise StoreError("no listing")
        return Listing(frozenset({1}), frozenset())

    async def listed_in(self, seconds):
        self.listed = []
        for _ in range(int(4 * seconds)):
            self.now += 0.25
            self.leases.renew_due(self.now)
            for _ in range(3):
                await asyncio.sleep(0)
        return self.listed


@pytest.fixture
def with_names(monkeypatch):
    async def tell(story):
        store = Counting()
        monkeypatch.setattr(leases, "monotonic", lambda: store.now)
        for name in NAMES:
            store.now += 0.001
            await store.leases.live(name)
        await story(store)

    return lambda story: asyncio.run(tell(story))


def test_only_names_in_use_are_renewed_ahead(with_names):
    async def story(store):
        await store.leases.live("m0")
        warm = {"m0", *NAMES[1 - leases.WARM_NAMES :]}
        assert set(await store.listed_in(30)) == warm
        await store.listed_in(30)
        assert len(await store.listed_in(1)) <= 4 * leases.IDLE_RENEWALS
        assert set(await store.listed_in(61)) == set(NAMES)

    with_names(story)


def test_a_lost_store_is_asked_little_and_every_name_recovers_with_it(with_names):
    async def story(store):
        store.reachable = False
        await store.listed_in(100)
        assert all(map(store.leases.is_lost, NAMES))
        assert len(await store.listed_in(1)) <= 4 * leases.IDLE_RENEWALS
        store.reachable = True
        await store.listed_in(0.5)
        assert store.leases.staleness() == 0

    with_names(story)


def test_deleted_models_leave_nothing_behind(tmp_path):
    async def story():
        executors, store = Executors(max_uploads=1), Store(Directory(tmp_path))
        registry = Registry(store, Settings(max_memory=MiB), executors)
        await registry.publish("served", file_of(marked(1)))
        await registry.get("served", None)
        store.publish("damaged", b"not a model")
        with pytest.raises(DamagedModelError):
            await registry.get("damaged", None)
        await registry.delete("served", None)
        store.delete("damaged", None)  # as another replica would
        await registry.leases.refresh("damaged")
        registry.leases.renew_due(monotonic() + 2 * leases.IDLE_SECONDS)
        executors.close()
        for part in registry, registry.leases, registry.residency:
            assert not any(held for held in vars(part).values() if isinstance(held, dict | set))

    asyncio.run(story())


def resident(name, nbytes):
    return Resident(name, 1, SimpleNamespace(nbytes=nbytes), file_bytes=0)


async def most_loads_at_once(residency, count, file_bytes):
    loading, most = 0, 0

    async def load(name):
        nonlocal loading, most
        async with residency.room_to_load(name, 1, file_bytes):
            loading += 1
            await asyncio.sleep(0)
            most = max(most, loading)
            residency.add(resident(name, file_bytes))
            loading -= 1

    await asyncio.gather(*map(load, NAMES[:count]))
    return most


@pytest.mark.parametrize(
    ("limit", "file_bytes", "most"), [(256, 50, 1), (1, 50, 1), (1024, 50, 3), (1, 1, 16)]
)
def test_large_models_load_together_only_if_they_fit(limit, file_bytes, most):
    residency = Residency(limit * MiB)
    assert asyncio.run(most_loads_at_once(residency, 16, file_bytes * MiB)) == most


def test_two_models_that_fit_together_stay_together():
    residency = Residency(256 * MiB)

    async def load_what_is_absent():
        for name in filter(lambda name: not residency.versions(name), "aba"):
            async with residency.room_to_load(name, 1, 120 * MiB):
                residency.add(resident(name, 120 * MiB))

    asyncio.run(load_what_is_absent())
    assert len(list(residency)) == 2


def test_room_is_made_before_a_load_and_not_after():
    async def story():
        residency = Residency(256 * MiB)
        for name in "ab":
            residency.add(resident(name, 120 * MiB))
        async with residency.room_to_load("c", 1, 54 * MiB):
            assert [each.name for each in residency] == ["b"]

    asyncio.run(story())


def test_a_load_waits_for_the_calls_on_the_model_that_it_pushes_out():
    async def story():
        residency, busy = Residency(256 * MiB), resident("busy", 250 * MiB)
        residency.add(busy)
        busy.calls += 1
        load = asyncio.create_task(most_loads_at_once(residency, 1, 100 * MiB))
        for _ in range(20):
            await asyncio.sleep(0)
        assert (load.done(), list(residency)) == (False, [])
        residency.end_call(busy)
        await load

    asyncio.run(story())
