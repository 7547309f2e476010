"""Threads whose results the event loop can wait for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Pool:
    def __init__(self, threads: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(threads, f"sparse8-{name}")

    def run(self, job: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._executor, job, *arguments)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
