"""The inference route. It is the hot path, so it reads raw headers and writes raw bytes."""

import zlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sparse8.errors import shown
from sparse8_service.core.inference import Question
from sparse8_service.core.lanes import unless_abandoned
from sparse8_service.core.service import Service
from sparse8_service.core.signature import signature_of
from sparse8_service.errors import RequestError
from sparse8_service.http.access import Headers
from sparse8_service.http.body import WINDOW_BITS, check_size, read_body
from sparse8_service.http.dependencies import check_query
from sparse8_service.http.protocol.decode import decode, decode_raw
from sparse8_service.http.protocol.encode import Pieces, encode
from sparse8_service.http.sending import BINARY, JSON, send_answer
from sparse8_service.process.child import parses_quickly, run_in_child
from sparse8_service.process.settings import MiB

JSON_LENGTH = b"inference-header-content-length"
_LIMITS = "max_json_bytes", "max_infer_json_bytes"
# Bodies up to these sizes take a few milliseconds at most, and are handled on the event loop.
LOOP_BYTES = MiB
LOOP_JSON_BYTES = MiB // 4


class Exchange(Response):
    """Does its work when it is sent, so that one claim covers a request from first byte to last."""

    background = None

    def __init__(self, service: Service, name: str, version: int | None, headers: Headers) -> None:
        self._service = service
        self._model = name, version
        self._request_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, headers = self._service, self._request_headers
        given = headers.get(JSON_LENGTH)
        if scope["query_string"]:
            check_query(scope)
        with service.admit() as claim:
            body = await read_body(
                headers, receive, claim, service.settings, () if given else _LIMITS
            )
            json_length = len(body) if given is None else _json_length(given, body)
            check_size(json_length, service.settings, *_LIMITS)
            resident = await service.model_to_call(*self._model)

            async def departure() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass

            encoded = body, json_length, service.settings.max_json_depth
            if given and not json_length:
                envelope, inputs = decode_raw(body, signature_of(resident)[0])
            elif len(body) <= LOOP_BYTES and json_length <= LOOP_JSON_BYTES:
                envelope, inputs = decode(*encoded)
            else:
                if parses_quickly(body, json_length):
                    job = service.executors.codecs.submit(decode, *encoded)
                else:
                    job = service.executors.children.submit(run_in_child, decode, *encoded)
                envelope, inputs = await unless_abandoned(job, departure)
                del job
            del body, encoded

            growth = envelope.growth
            question = Question(inputs, envelope.parameters, envelope.outputs, growth, departure)
            answer = await service.infer(resident, question, claim)
            if growth == 1 or answer.nbytes * growth <= LOOP_BYTES:
                pieces, length = encode(answer, envelope)
            else:
                pieces, length = await service.executors.codecs.submit(encode, answer, envelope)
            del resident, inputs, question, answer  # a slow client must keep only the pieces

            described = [JSON] if length is None else [BINARY, (JSON_LENGTH, b"%d" % length)]
            # Most clients offer a list of encodings unasked, and compressing outlasts the call.
            encoding = headers.get(b"accept-encoding", b"")
            if encoding in WINDOW_BITS:
                pieces = await service.executors.codecs.submit(_compressed, pieces, encoding)
                described.append((b"content-encoding", encoding))
            await send_answer(described, pieces, send)


def _compressed(pieces: Pieces, encoding: bytes) -> Pieces:
    compressor = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])
    return [*map(compressor.compress, pieces), compressor.flush()]


def _json_length(given: bytes, body: bytes) -> int:
    if not (given.isdigit() and len(given) < 20 and int(given) <= len(body)):
        raise RequestError(
            f"Inference-Header-Content-Length is {shown(given.decode('latin-1'))}; it must be the "
            f"length of the JSON that starts the body, which has {len(body)} bytes in all"
        )
    return int(given)
