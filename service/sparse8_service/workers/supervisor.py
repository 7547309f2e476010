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

from sparse8.advice import plain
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
#: After this many failed starts in a row with no worker serving, the supervisor gives up.
_MAX_FAILED_STARTS = 3


class _Slot:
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
        self._slots = [_Slot() for _ in range(settings.workers)]
        self._stopping = asyncio.Event()
        self._failure: str | None = None

    async def run(self, on_ready: Callable[[], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop)
        keepers = [asyncio.create_task(self._keep_filled(slot)) for slot in self._slots]
        for slot in self._slots:
            await self._unless_stopping(slot.filled_once)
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
        for slot in self._slots:
            slot.send_signal(signal.SIGTERM)
            late = SHUTDOWN_SECONDS + 5
            asyncio.get_running_loop().call_later(late, slot.send_signal, signal.SIGKILL)

    async def _unless_stopping(self, event: asyncio.Event) -> None:
        waits = [asyncio.create_task(each.wait()) for each in (event, self._stopping)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    async def _keep_filled(self, slot: _Slot) -> None:
        first = self._slots[0]
        if slot is not first:  # it compiles the kernels for all
            await self._unless_stopping(first.filled_once)
        failed_starts = 0
        while not self._stopping.is_set():
            try:
                served = await self._fill(slot, is_first=not first.filled_once.is_set())
            except OSError as error:
                served, slot.failure = False, f"a worker cannot be started: {error.strerror}"
            if served or self._stopping.is_set():
                failed_starts = 0
                continue
            failed_starts += 1
            # With no worker, the open port would only keep clients and probes waiting.
            is_serving = any(each.channel for each in self._slots)
            if slot.filled_once.is_set() and (is_serving or failed_starts < _MAX_FAILED_STARTS):
                log(logging.ERROR, "worker failed to start", error=plain(slot.failure or ""))
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._failure = slot.failure
                self._stop()

    async def _fill(self, slot: _Slot, is_first: bool) -> bool:
        """Run one process to its end, and return whether it came to serve."""
        ours, theirs = socket.socketpair()
        with theirs:
            files = theirs.fileno(), self._listener.fileno()
            process = slot.process = await asyncio.create_subprocess_exec(
                *_WORKER, *map(str, files), pass_fds=files, stdin=asyncio.subprocess.PIPE
            )
        assert process.stdin
        # A later worker must not undo what has been uploaded or deleted since the start.
        uploads = {} if is_first else {"example": False, "model": ()}
        settings = self._settings.model_copy(update=uploads)
        process.stdin.write(pickle.dumps((settings, slot.report)))  # keys stay out of `ps`
        process.stdin.close()
        slot.failure = None

        async def ready() -> None:
            slot.channel = channel
            slot.filled_once.set()
            log(logging.INFO, "worker ready", pid=process.pid)

        async def failed(reason: str) -> None:
            slot.failure = reason

        answerers = {"ready": ready, "failed": failed, "reports": self._reports}
        channel = await Channel.over(ours, answerers)  # type: ignore[arg-type]
        if self._stopping.is_set():
            slot.send_signal(signal.SIGTERM)
        watch = asyncio.create_task(self._watch(slot))
        status = await process.wait()
        await channel.listening
        watch.cancel()
        served, slot.channel = slot.channel is not None, None
        if served and not self._stopping.is_set():
            log(logging.WARNING, "worker ended; starting another", pid=process.pid, status=status)
        slot.failure = slot.failure or f"a worker ended with status {status} while starting"
        return served

    async def _watch(self, slot: _Slot) -> None:
        while True:
            refresh = asyncio.create_task(slot.refresh())
            for _ in range(MISSED_REPORTS):
                await asyncio.sleep(REPORT_SECONDS)
                if refresh.done():
                    break
            else:
                log(logging.ERROR, "worker hangs; ending it")
                slot.send_signal(signal.SIGKILL)

    async def _reports(self) -> list[tuple[bytes, bool]]:
        """Each slot's report, and whether its worker lives. A slow one's last report will do."""
        refreshes = [asyncio.create_task(slot.refresh()) for slot in self._slots]
        await asyncio.wait(refreshes, timeout=2 * REPORT_SECONDS)
        for refresh in refreshes:
            refresh.cancel()
        return [(slot.report, slot.channel is not None) for slot in self._slots if slot.report]
