"""Answers a small call on a chain straight from uvicorn's connection, in one write.

For such a call, the layers of ASGI and a second write take longer than everything else together.
Any other request, and the wording of any error, is left to the app. So is everything under Ray.
"""

import asyncio
import logging
from functools import partial
from typing import Any

from starlette.datastructures import State
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from sparse8.runtime import Model
from sparse8_service.core.inference import Question
from sparse8_service.core.service import Service
from sparse8_service.http.access import Access
from sparse8_service.http.body import WINDOW_BITS
from sparse8_service.http.exchange import JSON_LENGTH, QUICK_JSON_BYTES
from sparse8_service.http.middleware import INFERENCE, REFUSAL, RequestIds
from sparse8_service.http.protocol.decode import decode
from sparse8_service.http.protocol.encode import encode
from sparse8_service.process.logs import logger
from sparse8_service.process.settings import Settings

_BODY_BYTES = 2**16
#: The most values in an answer, as binary and as JSON. Larger ones are written at a client's pace.
_BINARY_VALUES, _JSON_VALUES = 2**18, 2**12
_JSON = b"content-type: application/json\r\n"
_BINARY = b"content-type: application/octet-stream\r\n" + JSON_LENGTH + b": %d\r\n"
_HEAD = b"HTTP/1.1 200 OK\r\n%b%bcontent-length: %d\r\nx-request-id: %b\r\n\r\n"


class Shortcut:
    def __init__(self, settings: Settings, app_state: State) -> None:
        self._settings = settings
        self._app_state = app_state
        self._service: Service | None = None
        self._access = Access(settings)
        self._ids = RequestIds()
        limits = settings.max_body_bytes, settings.max_json_bytes, settings.max_infer_json_bytes
        self._most_bytes = min(_BODY_BYTES, *limits)
        #: For uvicorn's `http` option.
        self.protocol: Any = partial(_Protocol, self)

    async def serve(self, cycle: RequestResponseCycle, app: Any) -> None:
        try:
            if await self._answer(cycle):
                return
        except Exception as error:
            cycle.scope[REFUSAL] = error  # type: ignore[literal-required]
        await cycle.run_asgi(app)

    async def _answer(self, cycle: RequestResponseCycle) -> bool:
        """Return whether the request is one for the shortcut, and so has its answer."""
        scope = cycle.scope
        target = INFERENCE.fullmatch(scope["path"], len(scope["root_path"]))
        if not target or cycle.more_body or len(cycle.body) > self._most_bytes:
            return False
        headers, body = dict(scope["headers"]), bytes(cycle.body)
        given = headers.get(JSON_LENGTH)
        json_length = len(body) if given is None else int(given[:9]) if given.isdigit() else 0
        if (
            not 0 < json_length <= min(len(body), QUICK_JSON_BYTES)
            or (given and len(given) > 9)
            or scope["query_string"]
            or b"content-encoding" in headers
            or headers.get(b"accept-encoding") in WINDOW_BITS
            or cycle.waiting_for_100_continue
            or cycle.flow.write_paused
            or logger.isEnabledFor(logging.DEBUG)
        ):
            return False

        self._access.check(headers)
        service = self._service = self._service or self._app_state.service
        with service.admit() as claim:
            claim.take(len(body))
            version = int(target[2]) if target[2] else None
            resident = await service.model_to_call(target[1], version, claim)
            model = resident.model
            if not isinstance(model, Model):
                claim.tally = None
                return False
            envelope, inputs = decode(body, json_length, self._settings.max_json_depth)
            values = (
                sum([x.size for x in inputs.values()]) // model.in_features * model.out_features
            )
            growth = envelope.growth
            if envelope.classes or values > (_BINARY_VALUES if growth == 1 else _JSON_VALUES):
                claim.tally = None
                return False
            departure = partial(_departure, cycle)
            question = Question(inputs, envelope.parameters, envelope.outputs, growth, departure)
            text, tail = encode(await service.infer(resident, question, claim), envelope)
            _write(cycle, b"".join(text), tail, self._ids.of(headers))
        service.metrics.count_request("infer", 200)
        return True


class _Protocol(HttpToolsProtocol):
    def __init__(self, shortcut: Shortcut, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._serve = shortcut.serve

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if cycle.scope["method"] != "POST":
            return super()._start_asgi_task(cycle, app)
        task: asyncio.Task[None] = self.loop.create_task(self._serve(cycle, app))
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)


async def _departure(cycle: RequestResponseCycle) -> None:
    while (await cycle.receive())["type"] != "http.disconnect":
        pass


def _write(cycle: RequestResponseCycle, text: bytes, tail: list[Any], request_id: bytes) -> None:
    """What `cycle.send` would do with the same answer."""
    if cycle.disconnected or cycle.transport.is_closing():
        return
    common = b"".join([b"%b: %b\r\n" % header for header in cycle.default_headers])
    if not cycle.keep_alive:
        common += b"connection: close\r\n"
    described = _BINARY % len(text) if tail else _JSON
    head = _HEAD % (common, described, len(text) + sum(map(len, tail)), request_id)
    cycle.transport.write(b"".join([head, text, *tail]))
    cycle.response_started = cycle.response_complete = True
    if not cycle.keep_alive:
        cycle.transport.close()
    cycle.on_response()
