"""What the client raises."""


class ClientError(Exception):
    """A request could not be made, or did not succeed."""


class TransportError(ClientError):
    """The server could not be reached, or the connection broke or timed out."""


class ServerError(ClientError):
    """The server refused the request. `str(error)` is its message, and `code` its stable code."""

    def __init__(self, message: str, status: int, code: str | None = None) -> None:
        super().__init__(message, status, code)
        self.message = message
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return self.message
