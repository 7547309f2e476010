"""The inference route. It is the hot path, so it reads raw headers and writes raw bytes."""

import asyncio
import zlib

from starlette.responses import Response
from starlette.types import Receive

from sparse8.errors import shown
from sparse8_service.api.body import WINDOW_BITS, check_size, read_body
from sparse8_service.api.guard import Headers
from sparse8_service.budget import Claim
from sparse8_service.errors import RequestError
from sparse8_service.service import Service

JSON_LENGTH = b"inference-header-content-length"
_JSON = b"content-type", b"application/json"
_BINARY = b"content-type", b"application/octet-stream"


class _Answer(Response):
    def __init__(self, body: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        self.status_code = 200
        self.background = None
        self.body = body
        self.raw_headers = [*headers, (b"content-length", b"%d" % len(body))]


async def infer(
    service: Service, name: str, version: int | None, headers: Headers, receive: Receive
) -> Response:
    given = headers.get(JSON_LENGTH)
    with Claim(service.queue) as claim:
        body = await read_body(headers, receive, claim, service.settings, is_json=given is None)
        json_length = len(body) if given is None else _json_length(given, body)
        check_size(json_length, "max_json_bytes", service.settings, is_json=True)
        answer, length = await service.infer(name, version, body, json_length, claim)
        described = [_JSON] if length is None else [_BINARY, (JSON_LENGTH, b"%d" % length)]
        # Most clients offer a list of encodings unasked, and compressing costs more than the call.
        encoding = headers.get(b"accept-encoding", b"")
        if encoding in WINDOW_BITS:
            answer = await asyncio.to_thread(zlib.compress, answer, 1, WINDOW_BITS[encoding])
            described.append((b"content-encoding", encoding))
    return _Answer(answer, described)


def _json_length(given: bytes, body: bytes) -> int:
    if not (given.isdigit() and len(given) < 20 and 0 < int(given) <= len(body)):
        raise RequestError(
            f"Inference-Header-Content-Length is {shown(given.decode('latin-1'))}; it must be the "
            f"length of the JSON that starts the body, which has {len(body)} bytes in all"
        )
    return int(given)
