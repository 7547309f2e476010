"""Slows the clients whose large requests are refused unread.

Most clients send the whole body before they look at the answer, and the server must read and
discard it, or they would see a broken connection. Read at full speed, those bodies would take the
time that the admitted ones need. So the 503 is sent at once, but the body is left unread a while.
"""

import asyncio
from time import monotonic

from starlette.responses import Response
from starlette.types import Send

# Less than the 5 s for which httpx lets a write wait.
LONGEST_PAUSE_SECONDS = 4.5
# A body of this size adds half of what is left of that to the next one's pause.
BACKLOG_BYTES = 2**28


class Refusals:
    def __init__(self) -> None:
        self._free_at = 0.0

    def pause_for(self, unread: int) -> float:
        """Pauses grow toward the longest but never reach it, so that no two end together."""
        now = monotonic()
        pause = max(self._free_at - now, 0)
        share = unread / (unread + BACKLOG_BYTES)
        self._free_at = now + pause + share * (LONGEST_PAUSE_SECONDS - pause)
        return pause

    async def send(self, response: Response, unread: int, send: Send) -> None:
        start = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        await asyncio.sleep(self.pause_for(unread))
        await send({"type": "http.response.body"})  # now uvicorn discards the rest
