"""Every thread of the service. Work is kept apart only where sharing a queue would do harm."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sparse8.runtime import usable_cores

T = TypeVar("T")
#: How many long calls may run at once. As many threads again are kept for short ones.
LONG_CALLS = max(2, usable_cores())


class Executor:
    """Threads whose results the event loop can wait for. Each starts when it is first needed."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, f"sparse8-{name}")

    def submit(self, job: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, job, *arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Executors:
    def __init__(self, max_uploads: int) -> None:
        cores = max(2, usable_cores())
        #: Calls that are too long for the event loop, and nothing else.
        self.calls = Executor(2 * LONG_CALLS, "call")
        #: A transport's decoding and compressing of large tensors.
        self.codecs = Executor(cores + 2, "codec")
        #: Requests that a child process decodes. Each waits for seconds, and takes much memory.
        self.children = Executor(2, "child")
        #: Uploads and downloads on their way between formats. The size is the user's limit.
        self.conversions = Executor(max_uploads, "convert")
        #: Packing and storing uploads, and deletes. A write to S3 may take minutes.
        self.writes = Executor(4, "write")
        #: Reading and packing a model that a request is waiting for.
        self.loads = Executor(4, "load")
        #: Renewing leases. One that waits in a queue looks like a store that is lost.
        self.renewals = Executor(16, "renew")
        #: Listing a name that has no lease. Any client can ask for any number of those.
        self.misses = Executor(8, "miss")
        #: Listing the whole store, which is slow and must not hold up a model's first call.
        self.listings = Executor(4, "list")

    def close(self) -> None:
        for executor in vars(self).values():
            executor.close()
