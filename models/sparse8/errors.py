"""The errors that bad input raises. Each `code` is stable; the messages may change."""

import reprlib

import numpy as np


class Sparse8Error(ValueError):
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


class LimitError(Sparse8Error):
    """Input is past a stated size limit."""

    code = "too_large"


class TimeLimitError(LimitError):
    """A call ran past its time limit."""

    code = "too_slow"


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
