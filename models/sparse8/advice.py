"""Warnings, and the way that messages mention the caller's options."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sparse8.errors import Message
from sparse8.errors import option as option

# A context manager that decorates one of our functions puts a frame of `contextlib` among ours.
_OURS = "sparse8", "contextlib"


class Sparse8Warning(Message, UserWarning):
    """Something to know about a result that is right all the same."""


def _raise_python_warning(warning: Sparse8Warning) -> None:
    warnings.warn(warning, stacklevel=_depth_in_package())


# Unlike `warnings.catch_warnings`, this is safe with threads.
_handler: ContextVar[Callable[[Sparse8Warning], None]] = ContextVar(
    "handler", default=_raise_python_warning
)


def warn(template: str) -> None:
    _handler.get()(Sparse8Warning(template))


def plain(template: str) -> str:
    """Text made with `option`, as Python's callers read it."""
    return str(Message(template))


@contextmanager
def handling_warnings(handler: Callable[[Sparse8Warning], None]) -> Iterator[None]:
    """Within this, each warning goes to `handler` as it arises."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@contextmanager
def recorded_warnings(quiet: bool = False) -> Iterator[list[str]]:
    """The text of each distinct warning. Unless `quiet`, it is also raised as usual."""
    texts: list[str] = []
    outer = _handler.get()

    def record(warning: Sparse8Warning) -> None:
        if str(warning) not in texts:
            texts.append(str(warning))
            if not quiet:
                outer(warning)

    with handling_warnings(record):
        yield texts


def _depth_in_package() -> int:
    """The stack level of the user's own line, as `warn` counts it."""
    depth, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        depth, frame = depth + 1, frame.f_back
    return depth
