"""The service's own errors. Each transport has a table from their codes to its statuses."""

import math

from sparse8.errors import LaterFormatError, Sparse8Error, shown


def as_query(field: str, value: object) -> str:
    """How a message spells a field for a caller over the network."""
    name = "layer" if field == "layers" else field
    if value is None:
        return name
    return f"{name}={str(value).lower() if isinstance(value, bool) else value}"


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


class WouldBreakCallersError(Sparse8Error):
    code = "would_break_callers"


class InternalError(Sparse8Error):
    code = "internal_error"


class OverloadedError(Sparse8Error):
    code = "overloaded"

    def __init__(self, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        #: In whole seconds.
        self.retry_after = max(1, math.ceil(retry_after))


class NotAdmittedError(OverloadedError):
    """The request would wait for `wait` seconds, and end after `needed`."""

    def __init__(self, message: str, wait: float, needed: float) -> None:
        super().__init__(f"the server is busy: {message}", retry_after=wait)
        self.wait = wait
        self.needed = needed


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
