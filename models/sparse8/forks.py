"""Makes a fork wait for other threads' imports and compiling.

A child has only the thread that forked, so a lock that another thread held is never released.
"""

# These two take locks before a fork. Hooks run latest first, so ours must be registered after
# theirs, or it would wait for a thread that needs those locks.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_busy_threads: list[int] = []


@contextmanager
def delayed() -> Iterator[None]:
    """No other thread forks during this block. Blocks may nest, and run side by side."""
    with _changed:
        _busy_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(threading.get_ident())
            _changed.notify_all()


def _wait_for_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy_threads) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_others, after_in_parent=_changed.release, after_in_child=_changed.release
    )
