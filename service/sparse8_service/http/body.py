"""Reads a request's body, within the limits, and inflates it as it arrives."""

import asyncio
import io
import zlib
from collections.abc import AsyncIterator, Sequence

from starlette.types import Message, Receive

from sparse8.errors import LimitError, shown
from sparse8_service.core.budget import Claim
from sparse8_service.errors import RequestError
from sparse8_service.http.access import Headers
from sparse8_service.process.settings import Settings

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
# A client that stops halfway must not hold its claim for ever.
STALL_SECONDS = 60
_INFLATE_STEP = 2**18


async def read_body(
    headers: Headers, receive: Receive, claim: Claim, settings: Settings, limits: Sequence[str]
) -> bytes:
    """`limits` names the settings that bound this kind of body, besides those that bound any."""
    declared = int(headers.get(b"content-length", 0))
    check_size(declared, settings, "max_body_bytes", *limits)
    claim.check(declared)
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding != b"identity" and encoding not in WINDOW_BITS:
        raise RequestError(
            f"Content-Encoding is {shown(encoding.decode('latin-1'))}; it must be gzip or deflate"
        )

    first = await receive()
    if encoding == b"identity" and declared and len(first.get("body", b"")) == declared:
        claim.take(declared)
        return bytes(first["body"])

    chunks = _received(first, receive, settings, limits)
    if encoding != b"identity":
        chunks = _inflated(chunks, encoding, settings, limits)
    body = io.BytesIO()  # unlike a join, it needs no second copy at the end
    async for chunk in chunks:
        claim.take(len(chunk))
        body.write(chunk)
    return body.getvalue()


def check_size(size: int, settings: Settings, *limits: str) -> None:
    for limit in limits:
        if size > getattr(settings, limit):
            least = min(limits, key=lambda name: getattr(settings, name))
            raise LimitError(
                f"the body has {size} bytes or more; "
                f"{least} allows at most {getattr(settings, least):d}"
            )


async def _received(
    message: Message, receive: Receive, settings: Settings, limits: Sequence[str]
) -> AsyncIterator[bytes]:
    size = 0
    while message["type"] == "http.request":
        chunk = message.get("body", b"")
        size += len(chunk)
        check_size(size, settings, "max_body_bytes", *limits)
        yield chunk
        if not message.get("more_body"):
            return
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            break
    raise RequestError(f"the body stopped after {size} bytes, before its end")


async def _inflated(
    chunks: AsyncIterator[bytes], encoding: bytes, settings: Settings, limits: Sequence[str]
) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
    invalid = f"Content-Encoding is {encoding.decode()}, but the body is not valid"
    size = 0
    async for chunk in chunks:
        while True:
            try:
                piece = inflater.decompress(chunk, _INFLATE_STEP)
            except zlib.error as error:
                raise RequestError(f"{invalid}: {error}") from None
            if inflater.unused_data:
                raise RequestError(f"{invalid}: bytes follow the end of the stream")
            size += len(piece)
            check_size(size, settings, "max_inflated_bytes", *limits)
            yield piece
            if len(piece) < _INFLATE_STEP:
                break
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
    if not inflater.eof:
        raise RequestError(f"{invalid}: it is truncated")
