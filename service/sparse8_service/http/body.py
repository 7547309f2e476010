"""Reads a request's body, within the limits, and inflates it as it arrives."""

import asyncio
import io
import zlib
from collections.abc import AsyncIterator, Sequence

import numpy as np
from starlette.types import Message, Receive

from sparse8.errors import LimitError, option, shown
from sparse8_service.core.memory_budget import SMALL_BYTES, Claim, Transfer
from sparse8_service.errors import OverloadedError, RequestError
from sparse8_service.http.access import Headers
from sparse8_service.http.statuses import UnreadError
from sparse8_service.process.settings import Settings

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_INFLATE_STEP = 2**18
# A member costs as much time as this many bytes, even if it is empty.
_MEMBER_BYTES = 2**10
_ALIGNMENT = 16
_GZIP_START = b"\x1f"


async def read_body(
    headers: Headers,
    receive: Receive,
    claim: Claim,
    settings: Settings,
    limits: Sequence[str],
    room_to_answer: int = 0,
) -> bytes:
    """`limits` names the settings that bound this kind of body, besides those that bound any."""
    declared = int(headers.get(b"content-length", 0))
    check_size(declared, settings, "max_body_bytes", *limits)
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding != b"identity" and encoding not in WINDOW_BITS:
        raise RequestError(
            f"Content-Encoding is {shown(encoding.decode('latin-1'))}; it must be gzip or deflate"
        )
    if declared > SMALL_BYTES:
        _expect(headers, claim, declared, room_to_answer)

    with Transfer(claim) as transfer:
        first = await receive()
        if encoding == b"identity" and declared and len(first.get("body", b"")) == declared:
            claim.take(declared)
            return bytes(first["body"])

        chunks = _received(first, receive, transfer, settings, limits)
        if encoding != b"identity":
            chunks = _inflated(chunks, encoding, settings, limits)
        body = io.BytesIO()  # unlike a join, it needs no second copy at the end
        async for chunk in chunks:
            claim.take(len(chunk))
            body.write(chunk)
        return body.getvalue()


async def read_aligned(
    headers: Headers,
    receive: Receive,
    claim: Claim,
    settings: Settings,
    room_to_answer: int,
    tensors_at: int,
) -> memoryview:
    """A plain body of a declared size, placed so that its first tensor needs no copy."""
    declared = int(headers[b"content-length"])
    check_size(declared, settings, "max_body_bytes")
    _expect(headers, claim, declared, room_to_answer)
    lead = -tensors_at % _ALIGNMENT
    body = np.empty(lead + declared, np.uint8).data[lead:]  # takes memory only as it is filled
    with Transfer(claim) as transfer:
        async for chunk in _received(await receive(), receive, transfer, settings, ()):
            claim.take(len(chunk))
            body[transfer.moved - len(chunk) : transfer.moved] = chunk
    return body[: transfer.moved]


def _expect(headers: Headers, claim: Claim, declared: int, room_to_answer: int) -> None:
    try:
        claim.expect(declared + room_to_answer)
    except OverloadedError as error:
        raise UnreadError(error.template, 0 if b"expect" in headers else declared) from None


def check_size(size: int, settings: Settings, *limits: str) -> None:
    for limit in limits:
        if size > getattr(settings, limit):
            least = min(limits, key=lambda name: getattr(settings, name))
            raise LimitError(
                f"the body has {size} bytes or more; "
                f"{option(least)} allows at most {getattr(settings, least):d}"
            )


async def _received(
    message: Message,
    receive: Receive,
    transfer: Transfer,
    settings: Settings,
    limits: Sequence[str],
) -> AsyncIterator[bytes]:
    while message["type"] == "http.request":
        chunk = message.get("body", b"")
        transfer.count(len(chunk))
        check_size(transfer.moved, settings, "max_body_bytes", *limits)
        yield chunk
        if not message.get("more_body"):
            return
        message = await receive()
    raise RequestError(f"the body stopped after {transfer.moved} bytes, before its end")


async def _inflated(
    chunks: AsyncIterator[bytes], encoding: bytes, settings: Settings, limits: Sequence[str]
) -> AsyncIterator[bytes]:
    """A gzip body may be several members, one after another."""
    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
    invalid = f"Content-Encoding is {encoding.decode()}, but the body is not valid"
    size = work = 0
    async for chunk in chunks:
        piece = b""
        while chunk or (len(piece) == _INFLATE_STEP and not inflater.eof):
            if inflater.eof:
                if encoding != b"gzip" or not chunk.startswith(_GZIP_START):
                    raise RequestError(f"{invalid}: bytes follow the end of the stream")
                inflater = zlib.decompressobj(WINDOW_BITS[encoding])
            try:
                piece = inflater.decompress(chunk, _INFLATE_STEP)
            except zlib.error as error:
                raise RequestError(f"{invalid}: {error}") from None
            size += len(piece)
            check_size(size, settings, "max_inflated_bytes", *limits)
            yield piece
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            work += len(piece) + _MEMBER_BYTES
            if work >= _INFLATE_STEP:
                work = 0
                await asyncio.sleep(0)
    if not inflater.eof:
        raise RequestError(f"{invalid}: it is truncated")
