"""How an error is answered over HTTP."""

import json

from starlette.responses import Response

from sparse8.errors import Sparse8Error, shown
from sparse8_service.errors import DisplacedError, OverloadedError, StalledError, as_query
from sparse8_service.http.text.errors import in_dialect

#: By error code. Any other is bad input, 400.
_STATUSES = {
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_model": 404,
    "unknown_route": 404,
    "method_not_allowed": 405,
    "would_break_callers": 409,
    "too_large": 413,
    "too_slow": 413,
    "abandoned": 499,  # as nginx logs it
    "damaged_model": 500,
    "internal_error": 500,
    "overloaded": 503,
    "store_unavailable": 503,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class UnknownRouteError(Sparse8Error):
    code = "unknown_route"


class MethodError(Sparse8Error):
    code = "method_not_allowed"

    def __init__(self, method: str, allowed: list[str]) -> None:
        super().__init__(f"the method is {shown(method)}; this path takes {', '.join(allowed)}")
        self.headers = {"Allow": ", ".join(allowed)}


class UnreadError(OverloadedError):
    """A refusal from the headers alone. The client will still send `unread` bytes."""

    def __init__(self, message: str, unread: int) -> None:
        super().__init__(message)
        self.unread = unread


def status_of(error: Sparse8Error) -> int:
    return _STATUSES.get(error.code, 400)


def error_response(error: Sparse8Error, path: str = "", is_text_route: bool = False) -> Response:
    status = status_of(error)
    fields = {"error": error.spelled(as_query), "code": error.code, **error.details}
    body = json.dumps(in_dialect(fields, status, path, is_text_route), separators=(",", ":"))
    headers = getattr(error, "headers", _ERROR_HEADERS.get(status, {}))
    if isinstance(error, OverloadedError):
        headers = {"Retry-After": str(error.retry_after)}
    if isinstance(error, StalledError | DisplacedError):
        headers = {**headers, "Connection": "close"}
    return Response(body, status, headers, "application/json")
