"""Advice in the caller's own terms: how it spells an option, and how it hears a warning."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Caller = Literal["python", "http", "command"]

# A context manager that decorates one of our functions puts a frame of `contextlib` among ours.
_OURS = "sparse8", "contextlib"
_caller: ContextVar[Caller] = ContextVar("caller", default="python")
_heard: ContextVar[list[str] | None] = ContextVar("heard", default=None)


class Sparse8Warning(UserWarning):
    """The result may not be what was meant, and the input can't settle it."""


@contextmanager
def advising(caller: Caller) -> Iterator[list[str]]:
    """Within this, messages spell options as `caller` does, and warnings go to the list."""
    heard: list[str] = []
    caller_token, heard_token = _caller.set(caller), _heard.set(heard)
    try:
        yield heard
    finally:
        _caller.reset(caller_token)
        _heard.reset(heard_token)


def option(name: str) -> str:
    """`max_error`, or `--max-error` on the command line."""
    return f"--{name.replace('_', '-')}" if _caller.get() == "command" else name


def layer_option(pick: str) -> str:
    """How the caller picks a layer."""
    spellings = {
        "python": f'layers=["{pick}", ...]',
        "http": f"layer={pick}",
        "command": f"--layer {pick}",
    }
    return spellings[_caller.get()]


def warn(message: str) -> None:
    heard = _heard.get()
    if heard is None:
        warnings.warn(message, Sparse8Warning, stacklevel=_depth_in_package())
    elif message not in heard:
        heard.append(message)


def _depth_in_package() -> int:
    """The stack level of the user's own line, as `warn` counts it."""
    depth, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        depth, frame = depth + 1, frame.f_back
    return depth
