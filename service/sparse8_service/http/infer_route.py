"""The inference route. It is the hot path, so it reads raw headers and writes raw bytes."""

import asyncio
import zlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sparse8.errors import shown
from sparse8.spec import Array
from sparse8_service.core.inference.runner import Question
from sparse8_service.core.memory_budget import SMALL_BYTES
from sparse8_service.core.request_context import RequestContext
from sparse8_service.core.service import Service
from sparse8_service.errors import RequestError
from sparse8_service.http.access import Headers
from sparse8_service.http.body import WINDOW_BITS, check_size, read_aligned, read_body
from sparse8_service.http.dependencies import check_query
from sparse8_service.http.protocol.decode import Body, Envelope, decode, decode_raw
from sparse8_service.http.protocol.encode import Pieces, encode
from sparse8_service.http.sending import BINARY, JSON, send_answer
from sparse8_service.process.child import CHILD_BYTES, parses_quickly, run_in_child
from sparse8_service.process.settings import MiB

JSON_LENGTH = b"inference-header-content-length"
_LIMITS = "max_json_bytes", "max_infer_json_bytes"
# Decoding or encoding up to these sizes takes well under a millisecond, and is done at once.
QUICK_BYTES, QUICK_JSON_BYTES = MiB, 2**14
# Up to this, JSON is decoded on the event loop when its turn comes, at about this cost.
LOOP_JSON_BYTES, _SECONDS_A_JSON_BYTE = MiB, 1e-8
Decoded = tuple[Envelope, dict[str, Array]]


class InferResponse(Response):
    """Does its work when it is sent, so that it can be called with no router."""

    background = None

    def __init__(self, service: Service, name: str, version: int | None, headers: Headers) -> None:
        self._service = service
        self._model = name, version
        self._request_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, headers = self._service, self._request_headers
        settings, given = service.settings, headers.get(JSON_LENGTH)
        context: RequestContext = scope["context"]
        context.aim_at(*self._model)
        claim = context.claim
        if scope["query_string"]:
            check_query(scope)

        declared = int(headers.get(b"content-length", 0))
        room = service.room_to_answer(self._model[0], declared) if declared > SMALL_BYTES else 0
        body: Body
        if declared > QUICK_BYTES and given and b"content-encoding" not in headers:
            tensors_at = _json_length(given, declared)
            body = await read_aligned(headers, receive, claim, settings, room, tensors_at)
        else:
            limits = () if given else _LIMITS
            body = await read_body(headers, receive, claim, settings, limits, room)
        json_length = len(body) if given is None else _json_length(given, len(body))
        check_size(json_length, settings, *_LIMITS)
        resident = await service.model_to_call(*self._model, context)

        if given and not json_length:
            envelope, inputs = decode_raw(body, resident.model.signature.inputs)
        elif len(body) <= QUICK_BYTES and json_length <= QUICK_JSON_BYTES:
            envelope, inputs = decode(body, json_length, settings.max_json_depth)
        else:
            envelope, inputs = await context.unless_abandoned(self._decode_large(body, json_length))
        del body

        question = Question(inputs, envelope.parameters, envelope.outputs, envelope.growth)
        answer = await service.infer(resident, question, context)
        del resident, inputs, question
        if envelope.classes:
            await service.classify(answer, envelope.classes, claim)
        text, tail = encode(answer, envelope)
        if envelope.growth == 1 or answer.nbytes <= QUICK_JSON_BYTES:
            pieces = list(text)
        else:
            pieces = await service.gil_queue.collect(text)
        truncated = answer.truncated_texts
        del answer, text  # a slow client must keep only the pieces

        described = [BINARY, (JSON_LENGTH, b"%d" % sum(map(len, pieces)))] if tail else [JSON]
        if truncated is not None:
            described.append((b"x-truncated-texts", b"%d" % truncated))
        pieces += tail
        # Most clients offer a list of encodings unasked, and compressing outlasts the call.
        encoding = headers.get(b"accept-encoding", b"")
        if encoding in WINDOW_BITS:
            pieces = await service.executors.codecs.submit(_compressed, pieces, encoding)
            described.append((b"content-encoding", encoding))
        await send_answer(described, pieces, send, claim)

    def _decode_large(self, body: Body, json_length: int) -> asyncio.Future[Decoded]:
        executors, gil_queue = self._service.executors, self._service.gil_queue
        encoded = body, json_length, self._service.settings.max_json_depth

        async def decode_in_turn() -> Decoded:
            async with gil_queue.turn(json_length * _SECONDS_A_JSON_BYTE):
                if len(body) <= LOOP_JSON_BYTES:
                    return decode(*encoded)
                return await executors.codecs.submit(decode, *encoded)

        job: asyncio.Future[Decoded]
        if json_length <= QUICK_JSON_BYTES:  # at most a copy, which needs no interpreter
            job = executors.codecs.submit(decode, *encoded)
        elif json_length > CHILD_BYTES or (
            json_length > LOOP_JSON_BYTES // 4
            and not parses_quickly(bytes(body[:json_length]), json_length)
        ):
            job = executors.children.submit(_decode_in_child, *encoded)
        else:
            job = asyncio.ensure_future(decode_in_turn())
        return job


def _decode_in_child(body: Body, json_length: int, max_json_depth: int) -> Decoded:
    return run_in_child(decode, bytes(body), json_length, max_json_depth)


def _compressed(pieces: Pieces, encoding: bytes) -> Pieces:
    compressor = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])
    return [*map(compressor.compress, pieces), compressor.flush()]


def _json_length(given: bytes, size: int) -> int:
    if not (given.isdigit() and len(given) < 20 and int(given) <= size):
        raise RequestError(
            f"Inference-Header-Content-Length is {shown(given.decode('latin-1'))}; it must be the "
            f"length of the JSON that starts the body, which has {size} bytes in all"
        )
    return int(given)
