"""Spreads batches over the cores. BLAS alone would leave all but the matrix products on one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Lock
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from sparse8.runtime import get_num_threads

T = TypeVar("T")
R = TypeVar("R")
_thread_pools = cache(ThreadpoolController)
#: BLAS has one limit for the process, so two callers would restore each other's.
_TURN = Lock()


def each(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    cores = get_num_threads()
    if (workers := min(cores, len(items))) < 2:
        return [function(item) for item in items]
    with _TURN, _thread_pools().limit(limits=cores // workers), ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))


def halves(count: int) -> list[range]:
    """For work that sums over batches: its order and its memory must not depend on the cores."""
    return [range(first, count, 2) for first in range(min(count, 2))]
