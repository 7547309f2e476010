"""Answers that may be large."""

import asyncio
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sparse8 import formats
from sparse8_service.core.memory_budget import Claim, Transfer
from sparse8_service.core.service import Service
from sparse8_service.http.protocol.encode import Pieces
from sparse8_service.process.settings import MiB

JSON = b"content-type", b"application/json"
BINARY = b"content-type", b"application/octet-stream"


async def send_answer(
    headers: list[tuple[bytes, bytes]], pieces: Pieces, send: Send, claim: Claim
) -> None:
    """Keep pace with the client, or a slow one would leave its whole answer in a buffer.

    If the transfer is ended, the answer stays unfinished and the server closes the connection.
    """
    size = sum(map(len, pieces))
    headers.append((b"content-length", b"%d" % size))
    with Transfer(claim) as transfer:
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if size <= MiB:
            return await send({"type": "http.response.body", "body": b"".join(pieces)})
        parts = (piece[at : at + MiB] for piece in pieces for at in range(0, len(piece), MiB))
        for part in chain(parts, [b""]):
            await send({"type": "http.response.body", "body": bytes(part), "more_body": bool(part)})
            transfer.count(len(part))
            await asyncio.sleep(0)  # a fast client never makes `send` wait


class Download(Response):
    """Does its work when it is sent, so that its claim lasts until the client has the file."""

    background = None

    def __init__(self, service: Service, name: str, version: int | None, format: str) -> None:
        self._service = service
        self._model = name, version
        self._format = format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.download(*self._model, self._format) as (data, version, claim):
            # A model's name has no character that needs quoting.
            file = f"{self._model[0]}-{version}{formats.FORMATS[self._format].extensions[0]}"
            headers = [
                JSON if self._format == "json" else BINARY,
                (b"content-disposition", f'attachment; filename="{file}"'.encode()),
            ]
            await send_answer(headers, [data], send, claim)
