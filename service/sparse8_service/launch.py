"""Starts the transports, as one process. `ray_app` is the other way to start."""

import json
import logging
import signal
import socket
import sys

import uvicorn
from prometheus_client import disable_created_metrics

from sparse8.errors import Sparse8Error, shown
from sparse8_service import example
from sparse8_service.http.app import create_app
from sparse8_service.process.logs import log, log_to_stderr
from sparse8_service.process.settings import Settings

# Longer than clients and proxies keep theirs: tritonclient doesn't retry on a closed connection.
KEEP_ALIVE_SECONDS = 3600
SHUTDOWN_SECONDS = 120


class _Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(settings),
            lifespan="on",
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
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log(logging.INFO, "ready", url=url)
        if self._settings.example:
            print(_invitation(url, self._settings), flush=True)


def launch(settings: Settings) -> None:
    log_to_stderr(settings.log_level)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    # uvicorn finishes the work in flight, then raises the signal again.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))
    with _bind(settings.host, settings.port) as listener:
        _Server(settings).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Take the port now, to fail before the kernels compile; uvicorn listens after they have."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise Sparse8Error(
            f"cannot listen on --host {shown(host)} --port {port}: {error.strerror}"
        ) from None
    return listener


def _invitation(url: str, settings: Settings) -> str:
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key or settings.infer_key else ""
    return (
        f"\nsparse8 is ready, and its API is described at {url}/docs. Try:\n\n"
        f"curl {url}/v2/models/{example.NAME}/infer{key} -d '{json.dumps(example.REQUEST)}'\n"
    )
