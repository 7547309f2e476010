"""Answers a request whose body may still be on its way.

Most clients send the whole body before they look at the answer, so the server must read and
discard it, or they would see a broken connection. Under overload, reading those bodies at full
speed would take the time that admitted ones need. So the 503 is sent at once, but the body is left
unread for a while.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sparse8.errors import Sparse8Error
from sparse8_service.http.access import Headers
from sparse8_service.http.statuses import UnreadError

#: How long a body is discarded before a connection that is to close does so, as nginx lingers.
LINGER_SECONDS = 30
# Less than the 5 s for which httpx lets a write wait.
LONGEST_PAUSE_SECONDS = 4.5
# A body of this size adds half of what is left of that to the next one's pause.
BACKLOG_BYTES = 2**28


def closes_after_answer(scope: Scope, headers: Headers) -> bool:
    return scope["http_version"] == "1.0" or b"close" in headers.get(b"connection", b"").lower()


class TrackedReceive:
    """For a connection that closes after the answer. On any other, uvicorn discards the body."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._has_more = True

    async def __call__(self) -> Message:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message

    async def discard_rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while self._has_more:
                    await self()


class RefusedBodies:
    def __init__(self) -> None:
        self._free_at = 0.0

    def pause_for(self, unread: int) -> float:
        """Pauses grow toward the longest but never reach it, so that no two end together."""
        now = monotonic()
        pause = max(self._free_at - now, 0)
        share = unread / (unread + BACKLOG_BYTES)
        self._free_at = now + pause + share * (LONGEST_PAUSE_SECONDS - pause)
        return pause

    async def send(
        self, response: Response, error: Sparse8Error, receive: Receive, send: Send
    ) -> None:
        start = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        if isinstance(error, UnreadError):
            await asyncio.sleep(self.pause_for(error.unread))
        # An answer that closes the connection itself is for a client that has stalled.
        if isinstance(receive, TrackedReceive) and "connection" not in response.headers:
            await receive.discard_rest()
        await send({"type": "http.response.body"})
