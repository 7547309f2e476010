"""The handlers of `inference.GRPCInferenceService`.

Each reads its message itself, as if it were a stream's. So, as over HTTP, a wrong key is
refused before the message is taken in.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any

import grpc

from sparse8.errors import LimitError
from sparse8_service.core.inference.classification import CLASS_GROWTH
from sparse8_service.core.inference.runner import Question
from sparse8_service.core.keys import Keys
from sparse8_service.core.memory_budget import STALL_SECONDS
from sparse8_service.core.service import Service
from sparse8_service.errors import RequestError
from sparse8_service.grpc.decode import decode, outline
from sparse8_service.grpc.encode import encode, encode_refusal
from sparse8_service.grpc.metadata_calls import QUERIES, Query
from sparse8_service.grpc.read_slots import ReadSlots
from sparse8_service.grpc.request_scope import Context, RequestScope, check_key
from sparse8_service.grpc.statuses import message_of
from sparse8_service.http.body import check_size
from sparse8_service.process.settings import MiB
from sparse8_service.registry.registry import parse_version

# Up to these sizes, a message takes a few milliseconds at most and is handled on the event loop.
_LOOP_BYTES = MiB
_LOOP_HEADER_BYTES = MiB // 8
# A slow client is given STALL_SECONDS, and a second more for each of these.
_SLOWEST_BYTES_A_SECOND = MiB // 4
_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_QUERY_BYTES = 4096


class Handlers:
    def __init__(self, service: Service, idle: Callable[[Context, Any], Awaitable[Any]]) -> None:
        """`idle` waits for a stream's next message, or ends the stream once the server drains."""
        self._service = service
        self._settings = settings = service.settings
        self._keys = Keys(settings) if settings.api_key or settings.infer_key else None
        self._idle = idle
        self._slots = ReadSlots()

    def handlers(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        unary: Any = grpc.stream_unary_rpc_method_handler
        return {
            "ModelInfer": unary(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._infer_stream),
            **{query.method: unary(partial(self._query, query)) for query in QUERIES},
        }

    async def _query(self, query: Query, _: object, context: Context) -> bytes:
        with RequestScope(self._service, query.route, context) as scope:
            if self._keys and query.needs_key:
                check_key(self._keys, context)
            message = _present(await context.read())
            if len(message) > _MAX_QUERY_BYTES:
                raise RequestError(
                    f"the message has {len(message)} bytes; "
                    f"{query.method} takes at most {_MAX_QUERY_BYTES}"
                )
            request = query.parse(message)
            scope.request.model = getattr(request, "name", "")
            return query.encode(await query.answer(self._service, request))
        return await scope.refuse()

    async def _infer(self, _: object, context: Context) -> bytes:
        with RequestScope(self._service, "infer", context) as scope:
            if self._keys:
                check_key(self._keys, context)
            if (seconds := context.time_remaining()) is not None:
                scope.request.deadline = monotonic() + seconds
            response = await self._answer(_present(await self._slots.read(context)), scope, False)
            scope.request.claim.release()
            if len(response) > _LOOP_BYTES:
                self._hold_until_sent(len(response), context)
            return response
        return await scope.refuse()

    async def _infer_stream(self, _: object, context: Context) -> None:
        if self._keys:
            with RequestScope(self._service, "stream", context) as scope:
                check_key(self._keys, context)
            if scope.error:
                await scope.refuse()
        while isinstance(message := await self._idle(context, context.read()), bytes):
            with RequestScope(self._service, "infer", context) as scope:
                response = await self._answer(message, scope, True)
                del message
                deadline = _cancel_if_stalled(len(response))
                await context.write(response)
                deadline.cancel()
                del response
            if scope.error:
                await context.write(encode_refusal(message_of(scope.error), scope.id))

    async def _answer(self, message: bytes, scope: RequestScope, in_stream: bool) -> bytes:
        service, codecs = self._service, self._service.executors.codecs
        request, claim = scope.request, scope.request.claim
        parts = outline(message, self._settings.max_infer_json_bytes)
        scope.id, request.model = parts.id, parts.model
        request.aim_at(parts.model, parse_version(parts.version or None))
        check_size(len(message), self._settings, "max_body_bytes")
        claim.take(len(message))
        resident = await service.model_to_call(request.model, request.version, request)
        if len(message) <= _LOOP_BYTES and len(parts.header) <= _LOOP_HEADER_BYTES:
            envelope, inputs = decode(message, parts)
        else:
            claim.take(8 * len(parts.header))  # a typed value may be one byte, and become eight
            envelope, inputs = await codecs.submit(decode, message, parts)

        question = Question(inputs, envelope.parameters, envelope.outputs)
        answer = await service.infer(resident, question, request)
        if envelope.classes:
            await service.classify(answer, envelope.classes, claim)
        size = answer.nbytes * (CLASS_GROWTH if envelope.classes else 1)
        if size <= _LOOP_BYTES:
            return encode(answer, parts.id, in_stream)
        if size > _MAX_MESSAGE_BYTES - MiB:
            raise LimitError(f"the outputs take {size} bytes; a gRPC message holds under 2 GiB")
        return await codecs.submit(encode, answer, parts.id, in_stream)

    def _hold_until_sent(self, size: int, context: Context) -> None:
        """gRPC keeps a response until the client has read it, which is after the handler ends."""
        held = ExitStack()
        held.enter_context(self._service.begin().claim).take(size)
        held.callback(_cancel_if_stalled(size).cancel)
        context.add_done_callback(lambda _: held.close())  # type: ignore[arg-type]


def _present(message: object) -> bytes:
    if not isinstance(message, bytes):
        raise RequestError("the call ended before its whole message came")
    return message


def _cancel_if_stalled(size: int) -> asyncio.TimerHandle:
    task = asyncio.current_task()
    assert task
    return task.get_loop().call_later(STALL_SECONDS + size / _SLOWEST_BYTES_A_SECOND, task.cancel)
