"""Splits one large call over a pool of threads."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock

from sparse8.errors import ParameterError
from sparse8.spec import values

MAX_THREADS = 1024
#: Waking a thread takes tens of microseconds, so each must get at least this much work.
SECONDS_PER_THREAD = 150e-6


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


class Team:
    """The threads that share large calls."""

    def __init__(self, count: int) -> None:
        self.resize(count)

    def resize(self, count: int) -> None:
        # Calls in flight keep the old executor, whose threads end once it is collected.
        self._executor = ThreadPoolExecutor(max(1, count - 1), thread_name_prefix="sparse8")
        self.count = count

    def worth(self, seconds: float) -> int:
        """How many threads a job of this length should use."""
        return max(1, min(self.count, int(seconds / SECONDS_PER_THREAD)))

    def share(self, work: Callable[[], int], threads: int) -> list[int]:
        """Call `work` here and on other threads. Each call works until nothing is left."""
        results, turns = [], [Lock() for _ in range(threads - 1)]

        def help_out(turn: Lock) -> None:
            if turn.acquire(blocking=False):
                try:
                    results.append(work())
                finally:
                    turn.release()

        with suppress(RuntimeError):  # the interpreter is exiting, or may start no more threads
            for turn in turns:
                self._executor.submit(help_out, turn)
        results.append(work())
        # This waits for each helper at work, and shuts out those that have not begun.
        for turn in turns:
            turn.acquire()
        return results


TEAM = Team(usable_cores())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: TEAM.resize(TEAM.count))


def set_num_threads(n: int) -> None:
    """Set how many threads one large call may use."""
    TEAM.resize(values.integer(n, "the thread count", 1, MAX_THREADS, ParameterError))
