"""Which versions are live, as of at most one lease ago.

A listing may be trusted for one lease from the moment it was asked for, and a write waits out one
lease before it is answered. So by the time of that answer, no replica trusts a listing from before
the write. A miss is never remembered, which is why a name's first upload need not wait.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic

from sparse8_service.errors import StoreError
from sparse8_service.process.executors import Executors
from sparse8_service.process.logs import log
from sparse8_service.registry.store.versions import Store

# Not a setting: replicas of every release must agree on it.
LEASE_SECONDS = 1.0
# A lease is renewed ahead if it has had a request since its last renewal, or is among the names
# used last. Once it has had no request for this long, it is renewed only this often.
WARM_NAMES, IDLE_SECONDS = 16, 60.0
# The most idle leases that are renewed in one round.
IDLE_RENEWALS = 8
# How long a request waits for a renewal before the store counts as unreachable.
PATIENCE_SECONDS = 2.0


@dataclass(slots=True)
class _Lease:
    name: str
    live: list[int]
    listed_at: float
    #: Later than `listed_at` if the store has yet to answer, or failed to.
    asked_at: float
    used_at: float
    unreachable: bool = False


class Leases:
    def __init__(
        self,
        store: Store,
        executors: Executors,
        on_listing: Callable[[str, list[int], float], None],
    ) -> None:
        self._store = store
        self._executors = executors
        self._on_listing = on_listing
        self._leases: dict[str, _Lease] = {}
        self._asking: dict[str, tuple[float, asyncio.Task[list[int]]]] = {}
        self._store_answered = False

    async def live(self, name: str, wanted: int | None = None) -> list[int]:
        """The live versions of `name`, lowest first. The store is asked if `wanted` is unknown."""
        now = monotonic()
        lease = self._leases.get(name)
        if lease is None or not lease.live or (wanted is not None and wanted not in lease.live):
            return await self.refresh(name)
        lease.used_at = now
        if now - lease.listed_at >= LEASE_SECONDS and not lease.unreachable:
            renewal = self._ask(name, since=now - LEASE_SECONDS)
            await asyncio.wait([renewal], timeout=PATIENCE_SECONDS)
            if not renewal.done():
                self._lose(name, "it did not answer in time")
        return lease.live

    async def refresh(self, name: str) -> list[int]:
        return await asyncio.shield(self._ask(name, since=monotonic()))

    async def keep_fresh(self) -> None:
        """Renew leases before they run out, so that requests don't wait for the store."""
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            self.renew_due(monotonic())

    def renew_due(self, now: float) -> None:
        """The work follows the requests, not the number of names."""
        leases = sorted(self._leases.values(), key=attrgetter("used_at"), reverse=True)
        due, idle, lost = [], [], []
        for rank, lease in enumerate(leases):
            age = now - lease.listed_at
            if age <= LEASE_SECONDS / 3 or lease.name in self._asking:
                continue
            if not lease.live:
                if age > IDLE_SECONDS:
                    del self._leases[lease.name]
                    self._on_listing(lease.name, [], now)  # a load may have outlasted the delete
            elif lease.used_at > lease.asked_at or (
                rank < WARM_NAMES and now - lease.used_at < IDLE_SECONDS
            ):
                due.append(lease)
            elif lease.unreachable:
                lost.append(lease)
            elif age > IDLE_SECONDS:
                idle.append(lease)
        # A lost name serves without waiting for the store, so all are renewed once it answers.
        (due if self._store_answered else idle).extend(lost)
        self._store_answered = False
        idle.sort(key=attrgetter("asked_at"))
        for lease in due + idle[:IDLE_RENEWALS]:
            self._ask(lease.name, since=now)

    def known(self, name: str) -> list[int]:
        """The live versions at the last listing, however old. The store is not asked."""
        return self._leases[name].live if name in self._leases else []

    def is_lost(self, name: str) -> bool:
        return name in self._leases and self._leases[name].unreachable

    def staleness(self) -> float:
        """The age in seconds of the oldest listing that the store has failed to renew."""
        stale = [lease.listed_at for lease in self._leases.values() if lease.unreachable]
        return monotonic() - min(stale) if stale else 0.0

    def _ask(self, name: str, since: float) -> asyncio.Task[list[int]]:
        """A listing asked for no earlier than `since`, shared with whoever else needs one."""
        if name in self._asking and self._asking[name][0] >= since:
            return self._asking[name][1]

        def forget(task: asyncio.Task[list[int]]) -> None:
            if self._asking.get(name) == (now, task):
                del self._asking[name]
            with suppress(StoreError, asyncio.CancelledError):
                task.result()

        now = monotonic()
        if name in self._leases:
            self._leases[name].asked_at = now
        task = asyncio.create_task(self._list(name, now))
        task.add_done_callback(forget)
        self._asking[name] = now, task
        return task

    async def _list(self, name: str, asked_at: float) -> list[int]:
        executor = self._executors.renewals if name in self._leases else self._executors.misses
        try:
            live = (await executor.submit(self._store.listing, name)).live
        except StoreError as error:
            if name in self._leases and asked_at >= self._leases[name].listed_at:
                self._lose(name, str(error))
            raise
        self._store_answered = True
        if live:
            self._leases.setdefault(name, _Lease(name, live, asked_at, asked_at, asked_at))
        lease = self._leases.get(name)
        if lease is None:
            return live
        if asked_at >= lease.listed_at:  # answers can overtake each other
            if lease.unreachable:
                log(logging.INFO, "store reached again", model=name)
            lease.live, lease.listed_at, lease.unreachable = live, asked_at, False
            self._on_listing(name, live, asked_at)
        return lease.live

    def _lose(self, name: str, reason: str) -> None:
        lease = self._leases.get(name)
        if lease and lease.live and not lease.unreachable:
            lease.unreachable = True
            log(logging.WARNING, "store unreachable; serving from memory", model=name, error=reason)
