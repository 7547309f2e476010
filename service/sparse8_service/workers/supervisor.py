"""Starts the workers, replaces any that dies or hangs, and passes their reports to each other.

It serves no request and loads no model. To it, a report is only bytes.
"""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sparse8.errors import Sparse8Error
from sparse8_service.process.logs import log
from sparse8_service.process.settings import SHUTDOWN_SECONDS, Settings
from sparse8_service.workers.channel import Channel

_WORKER = sys.executable, "-P", "-m", "sparse8_service.workers.worker"
#: Each worker reports this often, so one that is killed loses no more of its counts.
REPORT_SECONDS = 1.0
#: A worker that misses this many reports in a row has hung.
MISSED_REPORTS = 60
_RETRY_SECONDS = 1.0


class _Post:
    """One worker's place, which outlasts the processes that fill it."""

    def __init__(self) -> None:
        self.process: asyncio.subprocess.Process | None = None
        #: Set while the process serves.
        self.channel: Channel | None = None
        self.report: bytes | None = None
        self.filled_once = asyncio.Event()
        self.failure: str | None = None

    async def refresh(self) -> None:
        if self.channel:
            self.report = await self.channel.ask("report") or self.report

    def send_signal(self, number: int) -> None:
        if self.process:
            with suppress(ProcessLookupError):
                self.process.send_signal(number)


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings = settings
        self._listener = listener
        self._posts = [_Post() for _ in range(settings.workers)]
        self._stopping = asyncio.Event()
        self._failure: str | None = None

    async def run(self, on_ready: Callable[[], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop)
        keepers = [asyncio.create_task(self._keep_filled(post)) for post in self._posts]
        for post in self._posts:
            await self._unless_stopping(post.filled_once)
        if not self._stopping.is_set():
            await on_ready()
        await asyncio.gather(*keepers)
        if self._failure:
            raise Sparse8Error(self._failure)

    def _stop(self) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        self._listener.close()
        for post in self._posts:
            post.send_signal(signal.SIGTERM)
            late = SHUTDOWN_SECONDS + 5
            asyncio.get_running_loop().call_later(late, post.send_signal, signal.SIGKILL)

    async def _unless_stopping(self, event: asyncio.Event) -> None:
        waits = [asyncio.create_task(each.wait()) for each in (event, self._stopping)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    async def _keep_filled(self, post: _Post) -> None:
        first = self._posts[0]
        if post is not first:  # it compiles the kernels for all
            await self._unless_stopping(first.filled_once)
        while not self._stopping.is_set():
            try:
                served = await self._fill(post, example=not first.filled_once.is_set())
            except OSError as error:
                served, post.failure = False, f"a worker cannot be started: {error.strerror}"
            if served or self._stopping.is_set():
                continue
            if post.filled_once.is_set():
                log(logging.ERROR, "worker failed to start", error=post.failure)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._failure = post.failure
                self._stop()

    async def _fill(self, post: _Post, example: bool) -> bool:
        """Run one process to its end, and return whether it came to serve."""
        ours, theirs = socket.socketpair()
        with theirs:
            files = theirs.fileno(), self._listener.fileno()
            process = post.process = await asyncio.create_subprocess_exec(
                *_WORKER, *map(str, files), pass_fds=files, stdin=asyncio.subprocess.PIPE
            )
        assert process.stdin
        settings = self._settings.model_copy(update={"example": self._settings.example and example})
        process.stdin.write(pickle.dumps((settings, post.report)))  # keys stay out of `ps`
        process.stdin.close()
        post.failure = None

        async def ready() -> None:
            post.channel = channel
            post.filled_once.set()
            log(logging.INFO, "worker ready", pid=process.pid)

        async def failed(reason: str) -> None:
            post.failure = reason

        answerers = {"ready": ready, "failed": failed, "reports": self._reports}
        channel = await Channel.over(ours, answerers)  # type: ignore[arg-type]
        if self._stopping.is_set():
            post.send_signal(signal.SIGTERM)
        watch = asyncio.create_task(self._watch(post))
        status = await process.wait()
        await channel.listening
        watch.cancel()
        served, post.channel = post.channel is not None, None
        if served and not self._stopping.is_set():
            log(logging.WARNING, "worker ended; starting another", pid=process.pid, status=status)
        post.failure = post.failure or f"a worker ended with status {status} while starting"
        return served

    async def _watch(self, post: _Post) -> None:
        while True:
            refresh = asyncio.create_task(post.refresh())
            for _ in range(MISSED_REPORTS):
                await asyncio.sleep(REPORT_SECONDS)
                if refresh.done():
                    break
            else:
                log(logging.ERROR, "worker hangs; ending it")
                post.send_signal(signal.SIGKILL)

    async def _reports(self) -> list[tuple[bytes, bool]]:
        """Each post's report, and whether its worker lives. A slow one's last report will do."""
        refreshes = [asyncio.create_task(post.refresh()) for post in self._posts]
        await asyncio.wait(refreshes, timeout=2 * REPORT_SECONDS)
        for refresh in refreshes:
            refresh.cancel()
        return [(post.report, post.channel is not None) for post in self._posts if post.report]
