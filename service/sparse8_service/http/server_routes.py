"""The routes about the server as a whole."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from sparse8.formats import json
from sparse8_service.core.monitoring.prometheus import exposition
from sparse8_service.core.monitoring.statistics import Statistics
from sparse8_service.core.results import ServerMetadata
from sparse8_service.errors import RequestError, UnknownModelError
from sparse8_service.http import openapi, schemas
from sparse8_service.http.body import read_body
from sparse8_service.http.dependencies import Running
from sparse8_service.http.protocol.messages import explain
from sparse8_service.registry.summaries import ModelEntry

router = APIRouter(tags=["server"])
_NO_KEY: dict[str, Any] = {"security": [{}]}
_INDEX_REQUEST_BYTES = 4096


@router.head("/v2/health/live", include_in_schema=False)
@router.get("/v2/health/live", openapi_extra=_NO_KEY)
async def live() -> schemas.Live:
    return schemas.Live()


@router.head("/v2/health/ready", include_in_schema=False)
@router.get("/v2/health/ready", openapi_extra=_NO_KEY)
async def ready() -> schemas.Ready:
    """The server listens only once its kernels are compiled, and stays ready without its store."""
    return schemas.Ready()


@router.get("/v2", responses=openapi.errors(401, 403))
async def server_metadata(service: Running) -> ServerMetadata:
    return service.server_metadata()


@router.get("/v2/models", responses=openapi.errors(401, 403, 503))
async def list_models(service: Running) -> schemas.ModelList:
    """Every live version in the store."""
    return schemas.ModelList(models=await service.entries(await service.metrics.report()))


@router.get(
    "/v2/models/stats", response_model=Statistics, responses=openapi.errors(401, 403, 413, 500, 503)
)
async def all_statistics(service: Running) -> Response:
    """Triton's statistics of every live version. A model named `stats` adds its metadata."""
    fields = (await service.statistics(None, None)).model_dump()
    with suppress(UnknownModelError):
        fields |= (await service.metadata("stats", None)).model_dump(exclude_none=True)
    return JSONResponse(fields)


@router.post(
    "/v2/repository/index",
    responses=openapi.errors(400, 401, 403, 413, 503),
    openapi_extra=openapi.INDEX,
)
async def repository_index(service: Running, request: Request) -> list[ModelEntry]:
    """Every live version in the store, as Triton lists them."""
    headers = dict(request.scope["headers"])
    claim = request.scope["context"].claim
    body = await read_body(headers, request.receive, claim, service.settings, ["max_json_bytes"])
    if len(body) > _INDEX_REQUEST_BYTES:
        raise RequestError(f'the body has {len(body)} bytes; it may hold only {{"ready": true}}')
    try:
        document = json.parse(body or b"{}", service.settings.max_json_depth)
        wanted = schemas.IndexRequest.model_validate(document)
    except ValidationError as error:
        raise RequestError(explain(error.errors()[0])) from None
    return await service.index(wanted.ready)


@router.get("/metrics", response_class=PlainTextResponse, responses=openapi.errors(401, 403))
async def metrics(service: Running) -> Response:
    """Metrics for Prometheus."""
    return Response(exposition(await service.metrics.report()), media_type=CONTENT_TYPE_LATEST)
