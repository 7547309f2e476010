"""Builds the FastAPI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from starlette.routing import Match

from sparse8 import __version__
from sparse8.errors import shown
from sparse8_service.core.service import Service
from sparse8_service.http import model_routes, openapi, server_routes
from sparse8_service.http.middleware import Middleware
from sparse8_service.http.page import routes as page_routes
from sparse8_service.http.statuses import MethodError, UnknownRouteError
from sparse8_service.http.text import routes as text_routes
from sparse8_service.process.settings import Settings
from sparse8_service.registry.store import open_store


def create_app(settings: Settings) -> FastAPI:
    """The app must be run with its lifespan, which compiles the kernels and starts the threads."""
    store = open_store(settings.store)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.service = service = Service(settings, store)
        async with service.running():
            yield

    app = FastAPIOffline(
        title="sparse8",
        version=__version__,
        summary="Exact, fast inference for sparse int8 linear layers",
        description="The Open Inference Protocol (KServe V2, Triton), plus upload.",
        lifespan=lifespan,
        # The middleware counts and logs; FastAPI's own telemetry costs time even when unused.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        redirect_slashes=False,
        docs_url=None,
        redoc_url=None,
        static_url=openapi.DOCS_ASSETS,
        exception_handlers={404: _no_route, 405: _no_route},
    )
    app.include_router(openapi.router)
    app.include_router(server_routes.router)
    app.include_router(model_routes.router)
    app.include_router(text_routes.router)
    app.include_router(page_routes.router)
    app.add_middleware(Middleware, settings)
    openapi.complete(app, settings.root_path)
    text_routes.add_schemas(app)
    return app


async def _no_route(request: Request, _: Exception) -> NoReturn:
    allowed = [
        method
        for method in ("GET", "HEAD", "PUT", "POST", "DELETE")
        for route in request.app.routes
        if route.matches({**request.scope, "method": method})[0] is Match.FULL
    ]
    if allowed and request.method not in allowed:
        raise MethodError(request.method, allowed)
    raise UnknownRouteError(f"there is no route {shown(request.scope['path'])}; /docs lists them")
