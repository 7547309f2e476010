"""What every request passes through: its id, access, the error body, metrics and the log."""

import asyncio
import itertools
import logging
import re
import secrets
from contextlib import suppress
from functools import partial
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sparse8.errors import Sparse8Error
from sparse8_service.core.service import Service
from sparse8_service.errors import AbandonedError, InternalError
from sparse8_service.http.access import Access, Headers
from sparse8_service.http.infer_route import InferResponse
from sparse8_service.http.openapi import DOCS_ASSETS
from sparse8_service.http.refused_bodies import RefusedBodies, TrackedReceive, closes_after_answer
from sparse8_service.http.statuses import error_response
from sparse8_service.http.text.routes import text_response
from sparse8_service.process.logs import log, logger
from sparse8_service.process.settings import Settings

#: The page at / checks the key itself, since a browser sends it in another way.
OPEN_PATHS = frozenset(
    {"/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready", "/health"}
    | {
        f"{DOCS_ASSETS}/{file}"
        for file in ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
    }
)
_INFERENCE = re.compile(r"/v2/models/([^/]+)(?:/versions/([0-9]{1,18}))?/infer")
_WRITES = "upload", "promote", "delete"
_REQUEST_ID = re.compile(rb"[ -~]{1,128}")


class Middleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._access = Access(settings)
        self._refused_bodies = RefusedBodies()
        self._id_template = secrets.token_hex(4).encode() + b"-%d"
        self._id_numbers = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        service: Service = scope["app"].state.service
        context = scope["context"] = service.begin()
        context.departure = partial(_departure, receive)
        headers = dict(scope["headers"])
        request_id = self._request_id(headers)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_post = scope["method"] == "POST"
        inference = _INFERENCE.fullmatch(path) if is_post else None
        text = text_response(path, headers) if is_post and not inference else None
        if closes_after_answer(scope, headers):
            receive = TrackedReceive(receive)
        status = 0
        error: Sparse8Error | None = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            is_open = path in OPEN_PATHS and not text
            scope["may_manage"] = not is_open and self._access.check(headers)
            if inference:
                # The router would do the same, but it takes longer than a small call.
                version = int(inference[2]) if inference[2] else None
                response = InferResponse(service, inference[1], version, headers)
                await response(scope, receive, send_with_id)
            elif text:
                scope["route"] = text.route
                await text(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except Sparse8Error as refusal:
            error = refusal.with_traceback(None)  # its frames hold the body
        except Exception as fault:
            if status and await _has_left(receive):
                error = AbandonedError()
            else:
                log(logging.ERROR, "unexpected error", fault, request_id=request_id.decode())
                error = InternalError(
                    f"the server failed; see request {request_id.decode()} in its log"
                )
        finally:
            context.claim.release()

        refusal_response = error_response(error, path, bool(text)) if error and not status else None
        status = refusal_response.status_code if refusal_response else status
        route = "infer" if inference else getattr(scope.get("route"), "name", "other")
        if error and not context.model:
            context.model = (
                inference[1] if inference else scope.get("path_params", {}).get("name", "")
            )
        service.end(context, route, status, error)
        level = logging.INFO if error or route in _WRITES else logging.DEBUG
        if status >= 500:
            level = logging.WARNING
        if logger.isEnabledFor(level):
            log(
                level,
                "request",
                request_id=request_id.decode(),
                method=scope["method"],
                path=path[:256],
                status=status,
                milliseconds=round((monotonic() - context.started) * 1000, 3),
                **({"code": error.code, "error": str(error)} if error else {}),
            )
        if error and refusal_response:
            await self._refused_bodies.send(refusal_response, error, receive, send_with_id)

    def _request_id(self, headers: Headers) -> bytes:
        given = headers.get(b"x-request-id")
        if given is None or not _REQUEST_ID.fullmatch(given):
            return self._id_template % next(self._id_numbers)
        return given


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _has_left(receive: Receive) -> bool:
    """uvloop fails a write to a reset connection a moment before it tells of the reset."""
    with suppress(TimeoutError):
        await asyncio.wait_for(_departure(receive), 0.1)
        return True
    return False
