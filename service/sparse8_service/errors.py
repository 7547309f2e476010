"""The service's own errors. Each transport has a table from their codes to its statuses."""

from sparse8.errors import LaterFormatError, Sparse8Error, shown


class RequestError(Sparse8Error):
    code = "invalid_request"


class AbandonedError(Sparse8Error):
    """Only the log and the metrics ever see it."""

    code = "abandoned"

    def __init__(self) -> None:
        super().__init__("the client left before it had its answer, so the work was dropped")


class UnauthorizedError(Sparse8Error):
    code = "unauthorized"


class ForbiddenError(Sparse8Error):
    code = "forbidden"


class UnknownModelError(Sparse8Error):
    code = "unknown_model"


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


class StalledError(RequestError):
    def __init__(self, moved: int, seconds: float) -> None:
        super().__init__(f"the transfer all but stopped for {seconds:g} s, after {moved} bytes")


class DisplacedError(OverloadedError):
    def __init__(self, moved: int, pace: int) -> None:
        super().__init__(
            f"the server is busy, and this transfer fell behind {pace} bytes a second after "
            f"{moved} bytes, so its room went to another request; try again shortly"
        )


class StoreError(Sparse8Error):
    code = "store_unavailable"
