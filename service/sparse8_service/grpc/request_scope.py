"""What every request passes through: its key, the error's status, metrics and the log."""

import asyncio
import logging
import re
import secrets
from time import monotonic
from types import TracebackType
from typing import Any, NoReturn, Self

import grpc

from sparse8.errors import Sparse8Error
from sparse8_service.core.keys import Keys
from sparse8_service.core.service import Service
from sparse8_service.errors import AbandonedError, InternalError, OverloadedError
from sparse8_service.grpc.statuses import message_of, status_of
from sparse8_service.process.logs import log, logger

Context = grpc.aio.ServicerContext[Any, Any]
_REQUEST_ID = re.compile(r"[ -~]{1,128}")
_FAULTS = grpc.StatusCode.INTERNAL, grpc.StatusCode.DATA_LOSS, grpc.StatusCode.UNAVAILABLE


def check_key(keys: Keys, context: Context) -> None:
    keys.check(_metadata(context, "authorization").encode())


class RequestScope:
    """Counts and logs the request that its `with` block answers, and keeps what refused it."""

    def __init__(self, service: Service, route: str, context: Context) -> None:
        self._service, self._route, self._context = service, route, context
        self.request = service.begin()
        #: From the message, once it is read.
        self.id = ""
        self.error: Sparse8Error | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: TracebackType | None) -> bool:
        if failure is None:
            self._service.end(self.request, self._route, "OK", None)
            if logger.isEnabledFor(logging.DEBUG):
                self._identify()
                self._log(logging.DEBUG, status="OK")
            return False
        self._identify()
        gone = isinstance(failure, asyncio.CancelledError | grpc.aio.InternalError)
        if isinstance(failure, Sparse8Error):
            error = failure.with_traceback(None)  # its frames hold the message
        elif gone:
            error = AbandonedError()
        else:
            log(logging.ERROR, "unexpected error", failure, request_id=self.request_id)
            error = InternalError(f"the server failed; see request {self.request_id} in its log")
        self.error, status = error, status_of(error)
        self._service.end(self.request, self._route, status.name, error)
        level = logging.WARNING if status in _FAULTS else logging.INFO
        self._log(level, status=status.name, code=error.code, error=str(error))
        return not gone

    async def refuse(self) -> NoReturn:
        """End the call with the error."""
        assert self.error
        metadata = [("x-error-code", self.error.code), ("x-request-id", self.request_id)]
        if self.error.field:
            metadata.append(("x-error-field", self.error.field.encode("ascii", "replace").decode()))
        if isinstance(self.error, OverloadedError):
            metadata.append(("retry-after", str(self.error.retry_after)))
        await self._context.abort(status_of(self.error), message_of(self.error), tuple(metadata))

    def _identify(self) -> None:
        given = _metadata(self._context, "x-request-id")
        self.request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)

    def _log(self, level: int, **outcome: str) -> None:
        log(
            level,
            "request",
            request_id=self.request_id,
            method="gRPC",
            route=self._route,
            model=self.request.model[:256],
            milliseconds=round((monotonic() - self.request.started) * 1000, 3),
            **outcome,
        )


def _metadata(context: Context, wanted: str) -> str:
    pairs: Any = context.invocation_metadata()
    return next((str(value) for name, value in pairs if name == wanted), "")
