"""Bounds how many messages are being received at once.

gRPC tells a message's size only once all of it is in memory, so the memory budget cannot refuse it
in time. Flow control keeps an unread message at its client.
"""

import asyncio
from typing import Any

from sparse8_service.grpc.request_scope import Context
from sparse8_service.process.settings import MiB

_LARGE_SLOTS, _SMALL_SLOTS = 2, 8
#: A slow client keeps its slot no longer than this, and then goes on without one.
_LEASE_SECONDS = 1.0
_REMEMBERED_PEERS = 4096


class ReadSlots:
    """A connection whose last message was small has other slots, and waits for no large one."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(_LARGE_SLOTS)
        self._small = asyncio.Semaphore(_SMALL_SLOTS)
        self._small_senders: dict[str, None] = {}

    async def read(self, context: Context) -> Any:
        peer = context.peer()
        slots = await self._acquire(peer)
        is_held = True

        def release() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                slots.release()

        lease = asyncio.get_running_loop().call_later(_LEASE_SECONDS, release)
        try:
            message = await context.read()
        finally:
            lease.cancel()
            release()
        self._small_senders.pop(peer, None)
        if isinstance(message, bytes) and len(message) <= MiB:
            self._small_senders[peer] = None
            if len(self._small_senders) > _REMEMBERED_PEERS:
                del self._small_senders[next(iter(self._small_senders))]
        return message

    async def _acquire(self, peer: str) -> asyncio.Semaphore:
        if peer in self._small_senders:
            await self._small.acquire()
            if peer in self._small_senders:
                return self._small
            self._small.release()  # it has sent a large one meanwhile
        await self._large.acquire()
        return self._large
