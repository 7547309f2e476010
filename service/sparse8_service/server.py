"""One serving process: the core and its transports, on one event loop."""

import asyncio
import gc
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, cast

import uvicorn

from sparse8_service.core.service import Service
from sparse8_service.http.app import create_app
from sparse8_service.http.connections import Connections
from sparse8_service.process import ports
from sparse8_service.process.file_limit import connection_limits
from sparse8_service.process.settings import SHUTDOWN_SECONDS, Settings

if TYPE_CHECKING:
    from sparse8_service.grpc.transport import Transport

# Longer than clients and proxies keep theirs: tritonclient doesn't retry on a closed connection.
KEEP_ALIVE_SECONDS = 3600


class Server(uvicorn.Server):
    def __init__(self, settings: Settings, on_ready: Callable[[], Awaitable[None]]) -> None:
        self._app = create_app(settings)
        self._connections = Connections(connection_limits(settings).http)
        config = uvicorn.Config(
            self._app,
            http=self._connections.protocol,
            lifespan="off",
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
        self._on_ready = on_ready
        self._grpc: Transport | None = None
        if settings.grpc_port:
            from sparse8_service.grpc import transport  # it takes time and memory

            self._grpc = transport.Transport(settings)

    @property
    def service(self) -> Service:
        return cast(Service, self._app.state.service)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own lifespan would turn an error at start into a traceback in the log.
        async with self._app.router.lifespan_context(self._app):
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup([ports.listen(each) for each in sockets])
        if self._grpc:
            await self._grpc.start(self.service)
        self._chore = asyncio.create_task(self._connections.keep_closing_late())
        gc.freeze()  # or each full collection would stall requests to walk the libraries
        await self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc:
            # uvicorn waits for these tasks before it stops the core.
            drain = asyncio.create_task(self._grpc.drain())
            self.server_state.tasks.add(drain)
            drain.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)
        self._chore.cancel()
