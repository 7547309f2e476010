"""Shares the interpreter between decoding, encoding and everything else.

Work on text holds the interpreter lock, so threads don't hide it: each one only slows every step
of the event loop. Such work takes turns instead, and the loop goes round between two turns.
"""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from time import monotonic, perf_counter
from typing import TypeVar

T = TypeVar("T")
TURN_SECONDS = 0.002
# Work lets shorter work pass for this many times its own length, and no longer.
_COURTESY = 100


class GilQueue:
    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._taken = False

    @asynccontextmanager
    async def turn(self, seconds: float) -> AsyncIterator[None]:
        """For work that takes about `seconds`."""
        loop = asyncio.get_running_loop()
        if self._taken:
            called = loop.create_future()
            due = monotonic() + _COURTESY * seconds
            heapq.heappush(self._waiting, (due, next(self._order), called))
            try:
                await called
            except asyncio.CancelledError:
                if not called.cancelled():
                    self._call_next()
                raise
        self._taken = True
        try:
            yield
        finally:
            loop.call_soon(self._call_next)

    async def collect(self, lazy: Iterable[T]) -> list[T]:
        """`list(lazy)`, in as many turns as it takes."""
        items: list[T] = []
        remaining = iter(lazy)
        while True:
            async with self.turn(TURN_SECONDS):
                end = perf_counter() + TURN_SECONDS
                for item in remaining:
                    items.append(item)
                    if perf_counter() > end:
                        break
                else:
                    return items

    def _call_next(self) -> None:
        while self._waiting:
            *_, called = heapq.heappop(self._waiting)
            if not called.cancelled():
                return called.set_result(None)
        self._taken = False
