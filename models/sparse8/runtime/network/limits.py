"""Holds one call to its time and its memory."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any

from sparse8.errors import LimitError, TimeLimitError

#: A kernel can't be stopped, so it doesn't start if it would be late even this much quicker than
#: its estimate.
OPTIMISM = 3
_WATCH_SECONDS = 0.02


class MemoryLimitError(LimitError):
    def __init__(self, max_bytes: float) -> None:
        limit = "there is" if math.isinf(max_bytes) else f"its limit of {max_bytes:,} bytes"
        super().__init__(f"the network needs more memory for one call than {limit}")


class Allowance:
    """What a call may still use."""

    def __init__(self, max_bytes: float, seconds: float | None = None) -> None:
        self.max_bytes, self._seconds = max_bytes, seconds
        self.is_limited = max_bytes < math.inf or seconds is not None
        self.deadline = math.inf if seconds is None else monotonic() + seconds
        self.start()

    def start(self) -> None:
        self._held: dict[str, int] = {}
        self._held_bytes = 0

    def account(self, written: Mapping[str, Any], finished: Iterable[str]) -> None:
        """Count the tensors that a step has made, and discount those that it was last to read."""
        for name, value in written.items():
            # A sequence of tensors is a list.
            size = sum(x.nbytes for x in value) if isinstance(value, list) else value.nbytes
            self._held[name] = size
            self._held_bytes += size
        for name in finished:
            self._held_bytes -= self._held.pop(name, 0)
        self.require(0)

    def require(self, nbytes: int, seconds: float = 0) -> None:
        """Refuse a step that takes this much more memory, and at least this long."""
        if self._held_bytes + nbytes > self.max_bytes:
            raise MemoryLimitError(self.max_bytes)
        if monotonic() + seconds > self.deadline:
            raise TimeLimitError(f"the call needs more than its limit of {self._seconds:g} seconds")


class Watchdog:
    """Tells ONNX Runtime to stop the runs that are past their deadlines."""

    def __init__(self) -> None:
        self._deadlines: dict[Any, float] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, run_options: Any, deadline: float) -> Iterator[None]:
        with self._lock:
            self._deadlines[run_options] = deadline
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._watch, name="sparse8", daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[run_options]

    def _watch(self) -> None:
        while True:
            sleep(_WATCH_SECONDS)
            with self._lock:
                if not self._deadlines:
                    self._thread = None
                    return
                for run_options, deadline in self._deadlines.items():
                    run_options.terminate = monotonic() > deadline


class Turns:
    """Lets calls run together, or one alone."""

    def __init__(self) -> None:
        self._door, self._emptied = threading.Lock(), threading.Condition()
        self._inside = 0
        #: Grows whenever a call starts while another runs.
        self.meetings = 0

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._door, self._emptied:
            self.meetings += self._inside
            self._inside += 1
        try:
            yield
        finally:
            with self._emptied:
                self._inside -= 1
                self._emptied.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._inside)
            yield
