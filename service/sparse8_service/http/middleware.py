"""What every request passes through: its id, access, the error body, metrics and the log."""

import asyncio
import itertools
import logging
import re
import secrets
from contextlib import suppress
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sparse8.errors import Sparse8Error
from sparse8_service.core.service import Service
from sparse8_service.errors import AbandonedError, InternalError
from sparse8_service.http.access import Access, Headers
from sparse8_service.http.exchange import Exchange
from sparse8_service.http.refusals import Refusals
from sparse8_service.http.statuses import UnreadError, error_response
from sparse8_service.process.logs import log, logger
from sparse8_service.process.settings import Settings

DOCS_ASSETS = "/docs/assets"
#: The page at / checks the key itself, since a browser sends it in another way.
OPEN_PATHS = frozenset(
    {"/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"}
    | {
        f"{DOCS_ASSETS}/{file}"
        for file in ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
    }
)
INFERENCE = re.compile(r"/v2/models/([^/]+)(?:/versions/([0-9]{1,18}))?/infer")
#: The key of the scope that holds an error which `shortcut` has met.
REFUSAL = "sparse8.refusal"
_WRITES = "upload", "promote", "delete"
_REQUEST_ID = re.compile(rb"[ -~]{1,128}")


class RequestIds:
    def __init__(self) -> None:
        self._template = secrets.token_hex(4).encode() + b"-%d"
        self._numbers = itertools.count(1)

    def of(self, headers: Headers) -> bytes:
        given = headers.get(b"x-request-id")
        if given is None or not _REQUEST_ID.fullmatch(given):
            return self._template % next(self._numbers)
        return given


class Middleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._access = Access(settings)
        self._refusals = Refusals()
        self._ids = RequestIds()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = perf_counter()
        service: Service = scope["app"].state.service
        headers = dict(scope["headers"])
        request_id = self._ids.of(headers)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        inference = INFERENCE.fullmatch(path) if scope["method"] == "POST" else None
        status = 0
        error: Sparse8Error | None = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            if REFUSAL in scope:
                raise scope.pop(REFUSAL)
            scope["may_manage"] = path not in OPEN_PATHS and self._access.check(headers)
            if inference:
                # The router would do the same, but it takes longer than a small call.
                version = int(inference[2]) if inference[2] else None
                response = Exchange(service, inference[1], version, headers)
                await response(scope, receive, send_with_id)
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
        if error is not None:
            model = inference[1] if inference else scope.get("path_params", {}).get("name", "")
            service.metrics.count_error(error.code, model)
            if isinstance(error, UnreadError):
                await self._refusals.send(error_response(error), error.unread, send_with_id)
            elif not status:
                await error_response(error)(scope, receive, send_with_id)

        route = "infer" if inference else getattr(scope.get("route"), "name", "other")
        service.metrics.count_request(route, status)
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
                milliseconds=round((perf_counter() - started) * 1000, 3),
                **({"code": error.code, "error": str(error)} if error else {}),
            )


async def _has_left(receive: Receive) -> bool:
    """uvloop fails a write to a reset connection a moment before it tells of the reset."""
    with suppress(TimeoutError):
        return bool((await asyncio.wait_for(receive(), 0.1))["type"] == "http.disconnect")
    return False
