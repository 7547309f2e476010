"""What the client raises."""

from typing import Any


class ClientError(Exception):
    """A request could not be made, or did not succeed."""

    #: The message as text and `{"field": name}` items, for a program with names of its own.
    parts: list[Any] | None = None
    #: The argument, parameter or setting that the error is about, if it is about one.
    field: str | None = None

    @classmethod
    def about(cls, field: str, problem: str) -> "ClientError":
        error = cls(f"{field} {problem}")
        error.field = field
        error.parts = [{"field": field}, f" {problem}"]
        return error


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


class ServerWarning(UserWarning):
    """The server stored a model, and has a warning about it."""
