"""Which models take text, for requests that name none."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from sparse8.errors import shown
from sparse8_service.errors import DamagedModelError, RequestError, StoreError, UnknownModelError
from sparse8_service.registry.leases import LEASE_SECONDS
from sparse8_service.registry.signature import Signature
from sparse8_service.registry.summaries import StoredVersion

_NAMES_SHOWN = 8


class TextDirectory:
    """A listing of the store is trusted for one lease, as each model's own is."""

    def __init__(
        self,
        entries: Callable[[], Awaitable[list[StoredVersion]]],
        signature: Callable[[str, int], Awaitable[Signature]],
    ) -> None:
        self._entries, self._signature = entries, signature
        #: By the name and number of each highest version, which never changes, its task.
        self._tasks: dict[tuple[str, str], str | None] = {}
        self._models: list[tuple[StoredVersion, str]] = []
        self._listed_at = self._changed_at = -math.inf
        self._listing = asyncio.Lock()

    def note_change(self) -> None:
        """A name's first upload waits for no lease, so this process at least must list again."""
        self._changed_at = monotonic()

    async def models(self) -> list[tuple[StoredVersion, str]]:
        """The highest version of each text model, and its task."""
        await self._list(since=monotonic())
        return self._models

    async def only(self, task: str | None) -> str:
        """The name of the only model of this task, or of any task."""
        now = monotonic()
        fresh = max(now - LEASE_SECONDS, self._changed_at)
        if self._listed_at < fresh:
            try:
                await self._list(since=fresh)
            except StoreError:  # as models that are named go on serving without their store
                self._listed_at = now
        if len(self._names(task)) != 1:
            await self._list(since=now)  # a refusal never rests on an old listing
        names = self._names(task)
        kind = "for text" if task is None else f"for the task {task}"
        if not names:
            others = ", ".join(
                f"{shown(entry.name)} ({its})" for entry, its in self._models[:_NAMES_SHOWN]
            )
            if others:
                raise RequestError(f"this server has no model {kind}; its text models are {others}")
            raise UnknownModelError(f"this server has no model {kind}; upload one")
        if len(names) > 1:
            raise RequestError(
                f"this server has {len(names)} models {kind} "
                f'({", ".join(map(shown, names[:_NAMES_SHOWN]))}); name one as "model", '
                "or put /v2/models/NAME before the route"
            )
        return names[0]

    def _names(self, task: str | None) -> list[str]:
        return [entry.name for entry, its in self._models if task in (None, its)]

    async def _list(self, since: float) -> None:
        async with self._listing:
            if self._listed_at >= since:
                return
            asked_at = monotonic()
            highest = {(it.name, it.version): it for it in await self._entries() if it.default}
            for name, version in highest.keys() - self._tasks.keys():
                self._tasks[name, version] = await self._task(name, int(version))
            self._tasks = {key: self._tasks[key] for key in highest}
            self._models = [(highest[key], task) for key, task in self._tasks.items() if task]
            self._listed_at = asked_at

    async def _task(self, name: str, version: int) -> str | None:
        with suppress(DamagedModelError, UnknownModelError):
            return (await self._signature(name, version)).task
        return None
