"""Runs one job in a process of its own.

Parsers hold the interpreter lock for seconds on a large body, so a thread would stall the event
loop. A process for each job also gives all its memory back, and ends by itself if the server dies.
"""

import errno
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar, cast

from sparse8.errors import Sparse8Error, option
from sparse8_service.errors import RequestError

T = TypeVar("T")

# What `start_new_session` and `os.nice` do elsewhere.
_WINDOWS_FLAGS = sum(
    getattr(subprocess, name, 0)
    for name in ("CREATE_NEW_PROCESS_GROUP", "BELOW_NORMAL_PRIORITY_CLASS")
)
# Windows has no signals: a crash gives an exit status from here up.
_WINDOWS_CRASH = 0xC0000000

# Parsing holds the interpreter, so JSON past either of these goes to a child process.
CHILD_BYTES = 4 * 2**20
CHILD_CONTAINERS = 50_000


def parses_quickly(text: bytes, length: int) -> bool:
    """A list, object or key takes far longer to build than a number."""
    marks = (text.count(mark, 0, length) for mark in b"[{:")
    return length <= CHILD_BYTES and sum(marks) <= CHILD_CONTAINERS


def run_in_child(job: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
    """Block until `job(*arguments)`, a module-level function, is done or `seconds` have passed."""
    started = monotonic()
    with subprocess.Popen(
        [sys.executable, "-P", "-Wignore", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C lets the work in flight finish
        creationflags=_WINDOWS_FLAGS,
    ) as child:
        assert child.stdin and child.stdout
        timer = threading.Timer(seconds, child.kill) if seconds else None
        if timer:
            timer.daemon = True
            timer.start()
        with _until_the_reader_ends(), child.stdin:
            pickle.dump((job, arguments), child.stdin, protocol=5)
        with suppress(EOFError, pickle.UnpicklingError):
            outcome = pickle.load(child.stdout)
    if timer:
        timer.cancel()
    if child.returncode and seconds and monotonic() - started >= seconds:
        raise RequestError(
            f"loading this body took more than the {seconds:g} s "
            f"that {option('max_load_seconds')} allows"
        )
    if not 0 <= child.returncode < _WINDOWS_CRASH:
        cause = f"signal {-child.returncode}" if child.returncode < 0 else hex(child.returncode)
        raise RequestError(
            f"the process that read this body was ended by {cause}; "
            "the body is damaged, or too large for the server's memory"
        )
    if child.returncode:
        raise ChildProcessError(f"{job.__name__} failed with exit status {child.returncode}")
    if isinstance(outcome, Exception):
        raise outcome
    return cast(T, outcome)


@contextmanager
def _until_the_reader_ends() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second
            raise


def _main() -> None:
    if hasattr(os, "nice"):
        os.nice(5)  # inference comes first
    job, arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = job(*arguments)
    except Sparse8Error as error:
        outcome = error
    except MemoryError:
        outcome = RequestError("loading this body takes more memory than the server allows")
    except Exception:
        outcome = ChildProcessError(traceback.format_exc())
    del arguments
    pickle.dump(outcome, sys.stdout.buffer, protocol=5)


if __name__ == "__main__":
    with (
        suppress(EOFError, pickle.UnpicklingError),
        _until_the_reader_ends(),
    ):  # the server has gone
        _main()
