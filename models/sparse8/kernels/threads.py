"""The thread pool that shares large calls, and the number of cores that it may use."""

import ctypes
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from sparse8.errors import ParameterError
from sparse8.kernels import fork_join
from sparse8.kernels.compiler.jit import Stage
from sparse8.kernels.compiler.pointers import aligned_zeros
from sparse8.kernels.fork_join import AWAKE, GENERATION, MAILBOX_WORDS, YIELD
from sparse8.spec import values
from sparse8.spec.values import Array

MAX_THREADS = 1024
#: The least work for each thread. Waking one takes tens of microseconds.
SECONDS_WHEN_ASLEEP, SECONDS_WHEN_AWAKE = 100e-6, 5e-6


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU limit on this process's cgroup and its parents, in cores."""
    quota = math.inf
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(name), *Path(name).parents):
            directory = root / controllers / group.relative_to("/")
            try:
                limit, period = " ".join((directory / file).read_text() for file in files).split()
            except OSError:
                continue
            if limit.isdigit():
                quota = min(quota, int(limit) / int(period))
    return quota


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, cpu_quota())))


def _yield_address() -> int:
    """The system's function that gives this core to another thread, if one waits for it."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: None


def _leave_core(core: int | None) -> None:
    """In a virtual machine, Linux may wake a thread on its waker's core and leave it there."""
    if core is not None and _current_core() == core:
        with suppress(OSError):  # it has no other core
            allowed = os.sched_getaffinity(0)
            os.sched_setaffinity(0, allowed - {core})
            os.sched_setaffinity(0, allowed)


class ThreadPool:
    """The threads that share large calls. Between calls they stay awake for a moment."""

    def __init__(self, count: int) -> None:
        self._yield = _yield_address()
        self.resize(count)

    def resize(self, count: int) -> None:
        # Calls in flight keep the old mailbox and executor, whose threads end once it is collected.
        self._executor = ThreadPoolExecutor(max(1, count - 1), thread_name_prefix="sparse8")
        self._waking: list[None] = []
        mailbox = aligned_zeros((MAILBOX_WORDS,), np.int64)
        mailbox[YIELD] = self._yield
        self.mailbox, self._words, self.count = mailbox, mailbox.data, count

    def threads_for(self, seconds: float, pieces: int = MAX_THREADS) -> int:
        """How many threads should share a job of this length. It wakes those that are worth it."""
        if self.count == 1 or seconds < 2 * SECONDS_WHEN_AWAKE:
            return 1
        self._words[GENERATION] += 1
        ready, most = 1 + self._words[AWAKE] + len(self._waking), min(self.count, pieces)
        wanted = min(most, int(seconds / SECONDS_WHEN_ASLEEP))
        for _ in range(wanted - ready):
            self._wake_one()
        return max(1, wanted, min(most, ready, int(seconds / SECONDS_WHEN_AWAKE)))

    def _wake_one(self) -> None:
        mailbox, waking, worker_loop = self.mailbox, self._waking, fork_join.worker_loop.call
        callers_core = _current_core()

        def wake() -> None:
            _leave_core(callers_core)
            waking.pop()
            worker_loop(mailbox)

        waking.append(None)
        with suppress(RuntimeError):  # the interpreter is exiting, or may start no more threads
            self._executor.submit(wake)

    def stop_spinning(self) -> None:
        """Let the workers sleep at once, because other threads need their cores."""
        self._words[GENERATION] = 0

    def run_parallel(self, stage: Stage, record: Array, threads: int) -> int:
        """Call the stage here and on other threads. Each works until nothing is left to claim."""
        return int(fork_join.parallel_kernel.call(self.mailbox, stage.address, record, threads))


THREAD_POOL = ThreadPool(usable_cores())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: THREAD_POOL.resize(THREAD_POOL.count))


def set_num_threads(n: int) -> None:
    """Set how many threads one large call may use."""
    THREAD_POOL.resize(values.integer(n, "the thread count", 1, MAX_THREADS, ParameterError))
