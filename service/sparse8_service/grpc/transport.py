"""Starts and drains the gRPC server, with standard health checks and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from sparse8_service.core.service import Service
from sparse8_service.grpc.handlers import Handlers
from sparse8_service.grpc.messages import POOL, SERVICE
from sparse8_service.grpc.request_scope import Context
from sparse8_service.process import ports
from sparse8_service.process.file_limit import connection_limits
from sparse8_service.process.settings import SHUTDOWN_SECONDS, MiB, Settings

# gRPC itself refuses a message that is this far past the limit, in its own words and uncounted.
_EXCESS_BYTES = 64 * MiB
#: Reflection's two versions differ only in name.
_REFLECTION = "grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME


class Transport:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def start(self, service: Service) -> None:
        settings = self._settings
        options = {
            "grpc.so_reuseport": int(settings.workers > 1),
            "grpc.max_receive_message_length": min(
                settings.max_body_bytes + _EXCESS_BYTES, 2**31 - 1
            ),
            # By default a client that pings to keep its connection alive is thrown out.
            "grpc.http2.max_ping_strikes": 0,
            # By default a burst of over 1000 calls has some cancelled. The queue's limit decides.
            "grpc.server.max_pending_requests": 2**15,
            "grpc.server.max_pending_requests_hard_limit": 2**16,
            # Or the window would grow until unread messages arrive whole. See `read_slots`.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": MiB // 4,
            "grpc.http2.max_frame_size": MiB,
            # A connection that says nothing holds up a shutdown for this long.
            "grpc.server_handshake_timeout_ms": 3000,
            "grpc.max_allowed_incoming_connections": connection_limits(settings).grpc,
            # Clients connect again when they next call.
            "grpc.max_connection_idle_ms": 300_000,
        }
        self._server = grpc.aio.server(options=list(options.items()))
        self._draining = asyncio.get_running_loop().create_future()
        assert settings.grpc_port
        try:
            self._server.add_insecure_port(ports.address(settings.host, settings.grpc_port))
        except RuntimeError:
            where = settings.host, settings.grpc_port, "grpc_port"
            raise ports.cannot_listen(*where, "another program has taken it") from None
        handlers = Handlers(service, self._idle).handlers()
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, handlers), *self._reflection()]
        )
        await self._add_health()
        await self._server.start()

    async def drain(self) -> None:
        """Take no new call, finish those in flight, and end the streams that are only waiting."""
        await self._health.enter_graceful_shutdown()
        asyncio.get_running_loop().call_later(0.1, self._draining.set_result, None)
        await self._server.stop(SHUTDOWN_SECONDS)

    async def _idle(self, context: Context, waiting: Awaitable[Any]) -> Any:
        wait = asyncio.ensure_future(waiting)
        try:
            await asyncio.wait([wait, self._draining], return_when=asyncio.FIRST_COMPLETED)
            if self._draining.done():
                await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
            return wait.result()
        finally:
            wait.cancel()

    async def _add_health(self) -> None:
        self._health: Any = health.aio.HealthServicer()
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        watch = self._health.Watch

        async def watch_until_draining(request: Any, context: Context) -> None:
            await self._idle(context, watch(request, context))

        self._health.Watch = watch_until_draining
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    def _reflection(self) -> list[grpc.GenericRpcHandler]:
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        servicer: Any = reflection.aio.ReflectionServicer(names, POOL)

        async def requests(context: Context) -> AsyncIterator[Any]:
            while (request := await self._idle(context, context.read())) is not grpc.aio.EOF:
                yield request

        async def reflect(_: object, context: Context) -> None:
            async for response in servicer.ServerReflectionInfo(requests(context), context):
                await context.write(response)

        handler = grpc.stream_stream_rpc_method_handler(
            reflect,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        methods = {"ServerReflectionInfo": handler}
        return [grpc.method_handlers_generic_handler(name, methods) for name in _REFLECTION]
