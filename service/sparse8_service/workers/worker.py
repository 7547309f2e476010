"""One worker's process: a whole server, with its share of the budgets."""

import asyncio
import pickle
import signal
import socket
import sys

from sparse8.errors import Sparse8Error
from sparse8.runtime import usable_cores
from sparse8_service.core.monitoring.counters import Report
from sparse8_service.process.logs import log_to_stderr
from sparse8_service.process.settings import Settings
from sparse8_service.server import Server
from sparse8_service.workers.channel import Channel


def share_of(settings: Settings) -> Settings:
    totals = {
        "threads": settings.threads or usable_cores(),
        "max_memory": settings.max_memory,
        "max_queue_bytes": settings.max_queue_bytes,
        "max_uploads": settings.max_uploads,
    }
    shares = {name: max(1, total // settings.workers) for name, total in totals.items()}
    return settings.model_copy(update=shares)


class _Worker(Server):
    def __init__(self, settings: Settings, end: socket.socket, inherited: bytes | None) -> None:
        super().__init__(settings, self._join)
        self._end = end
        self._inherited = inherited

    async def _join(self) -> None:
        metrics = self.service.metrics

        async def report() -> bytes:
            return pickle.dumps(metrics.own_report())

        async def gather() -> list[Report]:
            reports = await channel.ask("reports")
            if reports is None:
                return [metrics.own_report()]
            loaded = ((pickle.loads(data), lives) for data, lives in reports)
            return [report if lives else Report(report.counts) for report, lives in loaded]

        channel = await Channel.over(self._end, {"report": report})
        # With no supervisor, nothing could stop this process or replace it.
        channel.listening.add_done_callback(lambda _: setattr(self, "should_exit", True))
        metrics.gather = gather
        if self._inherited:
            await metrics.inherit(pickle.loads(self._inherited).counts)
        await channel.ask("ready")


async def _tell_failure(end: socket.socket, error: Sparse8Error) -> None:
    await (await Channel.over(end, {})).ask("failed", error.template)


def _main() -> None:
    end, listener = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    for each in (end, listener):
        each.set_inheritable(False)
    settings, inherited = pickle.load(sys.stdin.buffer)
    log_to_stderr(settings.log_level)
    # Ctrl-C reaches every process. The supervisor answers it, with SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        _Worker(share_of(settings), end, inherited).run([listener])
    except Sparse8Error as error:
        asyncio.run(_tell_failure(end, error))
        sys.exit(1)


if __name__ == "__main__":
    _main()
