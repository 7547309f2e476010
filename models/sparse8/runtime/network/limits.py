"""Holds one call to its time and its memory."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any

from sparse8.errors import LimitError, TimeLimitError
from sparse8.onnx_runtime import MemoryLimitError

#: A kernel can't be stopped, so it doesn't start if it would be late even this much quicker than
#: its estimate.
OPTIMISM = 3


class CallBudget:
    """What a call may still use."""

    def __init__(
        self,
        max_bytes: float,
        seconds: float | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        self.max_bytes, self._seconds, self._cancelled = max_bytes, seconds, cancelled
        self.may_stop = seconds is not None or cancelled is not None
        self.is_limited = max_bytes < math.inf or self.may_stop
        self._deadline = math.inf if seconds is None else monotonic() + seconds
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

    def reserve(self, nbytes: int, seconds: float) -> None:
        """`require`, for memory that the call keeps until its end."""
        self.require(nbytes, seconds)
        self._held_bytes += nbytes

    def require(self, nbytes: int, seconds: float = 0) -> None:
        """Refuse a step that takes this much more memory, and at least this long."""
        if self._held_bytes + nbytes > self.max_bytes:
            raise MemoryLimitError.of(self.max_bytes)
        if self._is_cancelled():
            raise LimitError("the call was cancelled")
        if monotonic() + seconds > self._deadline:
            raise TimeLimitError(f"the call needs more than its limit of {self._seconds:g} seconds")

    def must_stop(self) -> bool:
        return self._is_cancelled() or monotonic() > self._deadline

    def _is_cancelled(self) -> bool:
        return self._cancelled is not None and self._cancelled.is_set()


class SharedLock:
    """A readers-writer lock: calls run together, or one runs alone."""

    def __init__(self) -> None:
        self._door, self._emptied = threading.Lock(), threading.Condition()
        self._inside = 0
        #: Grows whenever a call starts while another runs.
        self.overlaps = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._emptied:
            self.overlaps += self._inside
            self._inside += 1
        try:
            yield
        finally:
            with self._emptied:
                self._inside -= 1
                self._emptied.notify()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._door:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._inside)
            yield
