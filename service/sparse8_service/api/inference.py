"""The inference route. It is the hot path, so it reads raw headers and writes raw bytes."""

import asyncio
import zlib
from contextlib import suppress
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sparse8.errors import shown
from sparse8_service.api.body import STALL_SECONDS, WINDOW_BITS, check_size, read_body
from sparse8_service.api.guard import Headers
from sparse8_service.budget import Claim
from sparse8_service.errors import RequestError
from sparse8_service.protocol.encode import Pieces
from sparse8_service.service import Service
from sparse8_service.settings import MiB

JSON_LENGTH = b"inference-header-content-length"
_JSON = b"content-type", b"application/json"
_BINARY = b"content-type", b"application/octet-stream"


class Inference(Response):
    """Does its work when it is sent, so that one claim covers a request from first byte to last."""

    background = None

    def __init__(self, service: Service, name: str, version: int | None, headers: Headers) -> None:
        self._service = service
        self._model = name, version
        self._request_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, headers = self._service, self._request_headers
        given = headers.get(JSON_LENGTH)
        with Claim(service.queue) as claim:
            body = await read_body(headers, receive, claim, service.settings, is_json=given is None)
            json_length = len(body) if given is None else _json_length(given, body)
            check_size(json_length, "max_json_bytes", service.settings, is_json=True)
            pieces, length = await service.infer(*self._model, body, json_length, claim)

            described = [_JSON] if length is None else [_BINARY, (JSON_LENGTH, b"%d" % length)]
            # Most clients offer a list of encodings unasked, and compressing outlasts the call.
            encoding = headers.get(b"accept-encoding", b"")
            if encoding in WINDOW_BITS:
                pieces = await asyncio.to_thread(_compressed, pieces, encoding)
                described.append((b"content-encoding", encoding))
            size = sum(map(len, pieces))
            described.append((b"content-length", b"%d" % size))
            await send({"type": "http.response.start", "status": 200, "headers": described})
            if size <= MiB:
                await send({"type": "http.response.body", "body": b"".join(pieces)})
            else:
                await _stream(pieces, send)


def _compressed(pieces: Pieces, encoding: bytes) -> Pieces:
    compressor = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])
    return [*map(compressor.compress, pieces), compressor.flush()]


async def _stream(pieces: Pieces, send: Send) -> None:
    """Keep pace with the client, or a slow one would leave its whole output in a buffer."""
    parts = (piece[at : at + MiB] for piece in pieces for at in range(0, len(piece), MiB))
    with suppress(TimeoutError):  # the server closes a connection whose answer is unfinished
        for part in chain(parts, [b""]):
            async with asyncio.timeout(STALL_SECONDS):
                await send(
                    {"type": "http.response.body", "body": bytes(part), "more_body": bool(part)}
                )
            await asyncio.sleep(0)  # a fast client never makes `send` wait


def _json_length(given: bytes, body: bytes) -> int:
    if not (given.isdigit() and len(given) < 20 and 0 < int(given) <= len(body)):
        raise RequestError(
            f"Inference-Header-Content-Length is {shown(given.decode('latin-1'))}; it must be the "
            f"length of the JSON that starts the body, which has {len(body)} bytes in all"
        )
    return int(given)
