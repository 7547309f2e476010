"""Starts the transports, as one process. `ray_app` is the other way to start."""

import json
import logging
import signal
import socket
import sys
from typing import cast

import uvicorn
from prometheus_client import disable_created_metrics
from uvicorn.server import HANDLED_SIGNALS

from sparse8.errors import Sparse8Error, shown
from sparse8_service import example
from sparse8_service.http.app import create_app
from sparse8_service.process.logs import log, log_to_stderr
from sparse8_service.process.memory_limit import fit_to_memory, memory_limit
from sparse8_service.process.settings import SHUTDOWN_SECONDS, Settings

# Longer than clients and proxies keep theirs: tritonclient doesn't retry on a closed connection.
KEEP_ALIVE_SECONDS = 3600


class _Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(settings),
            lifespan="on",
            root_path=settings.root_path,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._settings = settings

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        try:
            # uvicorn takes the sockets one by one, once the app has started.
            await super().startup(cast("list[socket.socket]", map(_listen, sockets)))
        except Sparse8Error:
            await self.lifespan.shutdown()
            raise
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log(logging.INFO, "ready", url=url)
        if self._settings.example:
            print(_invitation(url, self._settings), flush=True)


def launch(settings: Settings) -> None:
    log_to_stderr(settings.log_level)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    # uvicorn finishes the work in flight, then raises the signal again.
    for stop in HANDLED_SIGNALS:
        signal.signal(stop, lambda *_: sys.exit(0))
    with _bind(settings.host, settings.port) as listener:
        _Server(fit_to_memory(settings, memory_limit())).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Take the port now, to fail before the kernels compile; uvicorn listens after they have."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio's own loop sets TCP_NODELAY only where the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # On Windows, SO_REUSEADDR would let a second server take a port that is in use.
    reuse = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
    listener.setsockopt(socket.SOL_SOCKET, reuse, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _listen(listener: socket.socket) -> socket.socket:
    """Two servers that start together can both bind a port. uvloop hides the loser's failure."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: OSError) -> Sparse8Error:
    return Sparse8Error(f"cannot listen on --host {shown(host)} --port {port}: {error.strerror}")


def _invitation(url: str, settings: Settings) -> str:
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key or settings.infer_key else ""
    return (
        f"\nsparse8 is ready, and its API is described at {url}/docs. Try:\n\n"
        f"curl {url}/v2/models/{example.NAME}/infer{key} -d '{json.dumps(example.REQUEST)}'\n"
    )
