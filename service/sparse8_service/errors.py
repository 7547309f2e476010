"""The service's own errors, and the HTTP status of every error code."""

from sparse8.errors import LaterFormatError, Sparse8Error, shown


class RequestError(Sparse8Error):
    code = "invalid_request"


class UnauthorizedError(Sparse8Error):
    code = "unauthorized"


class ForbiddenError(Sparse8Error):
    code = "forbidden"


class UnknownModelError(Sparse8Error):
    code = "unknown_model"


class UnknownRouteError(Sparse8Error):
    code = "unknown_route"


class MethodError(Sparse8Error):
    code = "method_not_allowed"

    def __init__(self, method: str, allowed: list[str]) -> None:
        super().__init__(f"the method is {shown(method)}; this path takes {', '.join(allowed)}")
        self.headers = {"Allow": ", ".join(allowed)}


class DamagedModelError(Sparse8Error):
    code = "damaged_model"

    @classmethod
    def of(cls, name: str, version: int, cause: Exception) -> "DamagedModelError":
        file = f"the stored file of version {version} of {shown(name)}"
        if isinstance(cause, LaterFormatError):
            return cls(f"{file} is from a later release ({cause}); upgrade this server")
        return cls(f"{file} is damaged ({cause}); upload the model again, or delete this version")


class InternalError(Sparse8Error):
    code = "internal_error"


class OverloadedError(Sparse8Error):
    code = "overloaded"


class StoreError(Sparse8Error):
    code = "store_unavailable"


_STATUSES = {
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_model": 404,
    "unknown_route": 404,
    "method_not_allowed": 405,
    "too_large": 413,
    "damaged_model": 500,
    "internal_error": 500,
    "overloaded": 503,
    "store_unavailable": 503,
}


def status_of(error: Sparse8Error) -> int:
    return _STATUSES.get(error.code, 400)
