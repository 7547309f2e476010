"""The errors that bad input raises. Each `code` is stable; the messages may change."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

#: Spells a field, and the value that a message suggests for it, if any.
Spelling: TypeAlias = Callable[[str, Any], str]
#: Plain text, or `{"field": name}` with perhaps a `"value"`.
Part: TypeAlias = str | dict[str, Any]

# No user's value holds this control character, since `shown` escapes it.
_MARK = "\x02"


def option(name: str, value: str | bool | None = None) -> str:
    """A field's place in an error or a warning, which each caller spells in its own way.

    Python reads `max_error`, and the command line shows its flag. `value` suggests a value.
    """
    suggestion = "" if value is None else f"={json.dumps(value)}"
    return f"{_MARK}{name}{suggestion}{_MARK}"


def as_argument(field: str, value: Any) -> str:
    """The spelling for Python."""
    if value is None:
        return field
    return f'layers=["{value}", ...]' if field == "layers" else f"{field}={value!r}"


class Message(Exception):
    """An error or a warning whose text may mention fields, with `option`."""

    def __init__(self, template: str = "") -> None:
        #: The text with its fields marked, to build another message from.
        self.template = template
        super().__init__(self.spelled(as_argument))

    @property
    def parts(self) -> list[Part]:
        pieces = enumerate(self.template.split(_MARK))
        return [_mention(piece) if index % 2 else piece for index, piece in pieces if piece]

    @property
    def field(self) -> str | None:
        """The field that this is about: the first that it mentions."""
        return next((part["field"] for part in self.parts if isinstance(part, dict)), None)

    @property
    def details(self) -> dict[str, Any]:
        """What a server adds to its answer, so that a client can spell the fields itself."""
        return {"field": self.field, "parts": self.parts} if self.field else {}

    def spelled(self, spelling: Spelling) -> str:
        return spell(self.parts, spelling)


def _mention(piece: str) -> Part:
    field, _, value = piece.partition("=")
    # Another library's message, quoted in ours, may hold the mark by chance.
    with suppress(ValueError, RecursionError):
        if field.isidentifier():
            return {"field": field, "value": json.loads(value)} if value else {"field": field}
    return piece


def spell(parts: Iterable[Part], spelling: Spelling) -> str:
    return "".join(
        part if isinstance(part, str) else spelling(part["field"], part.get("value"))
        for part in parts
    )


class Sparse8Error(Message, ValueError):
    """Bad input. The message names the field, the value found and what is allowed."""

    code = "invalid_input"


class StateError(Sparse8Error):
    """A serialized layer, or a chain of them, is not valid."""

    code = "invalid_state"


class ParameterError(Sparse8Error):
    """A parameter is unknown, out of range or can have no effect."""

    code = "invalid_parameter"


class TensorError(Sparse8Error):
    """A tensor has the wrong shape, type or values."""

    code = "invalid_tensor"


class FormatError(Sparse8Error):
    """A file is damaged, or holds something that sparse8 cannot run."""

    code = "invalid_file"


class LaterFormatError(FormatError):
    """A file is from a later release of sparse8."""


class NotQuantizedError(FormatError):
    """A file holds float weights, which must be compressed before they can run."""


class LimitError(Sparse8Error):
    """Input is past a stated size limit."""

    code = "too_large"


class TimeLimitError(LimitError):
    """A call ran past its time limit."""

    code = "too_slow"


@contextmanager
def blaming(subject: str | None) -> Iterator[None]:
    """Put `subject` ahead of the message of any error about bad input."""
    try:
        yield
    except Sparse8Error as error:
        if subject is None:
            raise
        raise type(error)(f"{subject}: {error.template}") from None


_short = reprlib.Repr()
_short.maxstring = 140
_short.maxlevel = 2


def shown(value: object) -> str:
    """A user's value as it goes in a message: short, with control characters escaped."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return str(value)
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return _short.repr(value)
