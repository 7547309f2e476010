"""The routes under /v2/models/{name}."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response

from sparse8 import formats
from sparse8.errors import option
from sparse8.spec import values
from sparse8_service.core import results
from sparse8_service.core.memory_budget import Claim
from sparse8_service.core.monitoring.statistics import Statistics
from sparse8_service.errors import RequestError
from sparse8_service.http import openapi, schemas
from sparse8_service.http.body import read_body
from sparse8_service.http.dependencies import (
    MANAGER,
    MODEL,
    VERSION,
    VERSION_PARAMETER,
    Running,
    Target,
    only_query,
)
from sparse8_service.http.infer_route import InferResponse
from sparse8_service.http.sending import Download

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
router = APIRouter(tags=["models"], responses=openapi.errors(400, 401, 403, 404, 413, 500, 503))
_PUBLISHED: dict[int | str, dict[str, Any]] = {
    200: {"model": results.Uploaded, "description": "Equal to the latest version"},
    **openapi.errors(409),
}
Force = Annotated[
    str,
    Query(
        description="Replace the live version even if that would break its callers.",
        json_schema_extra={"enum": ["true", "false"]},
    ),
]


def _route(
    method: str,
    suffix: str = "",
    document: dict[str, Any] | None = None,
    is_probe: bool = False,
    **options: Any,
) -> Callable[[Endpoint], Endpoint]:
    """Serve a route both for a model's highest version and for a given one."""

    def register(endpoint: Endpoint) -> Endpoint:
        versioned = dict(document or {})
        versioned["parameters"] = [VERSION_PARAMETER, *versioned.get("parameters", ())]
        for path, extra in ((MODEL, document), (VERSION, versioned)):
            router.add_api_route(
                path + suffix,
                endpoint,
                methods=[method],
                openapi_extra=extra,
                response_model_exclude_none=True,
                **options,
            )
            if is_probe:
                router.head(path + suffix, include_in_schema=False)(endpoint)
        return endpoint

    return register


def _format(allowed: tuple[str, ...]) -> Any:
    return Query(json_schema_extra={"enum": list(allowed)})


def _is_forced(force: str) -> bool:
    return values.choice(force.lower(), option("force"), ("true", "false"), RequestError) == "true"


@router.put(
    MODEL,
    status_code=201,
    responses=_PUBLISHED,
    response_model_exclude_none=True,
    dependencies=[MANAGER, only_query("format", "layer", "force")],
    openapi_extra=openapi.UPLOAD,
)
async def upload(
    service: Running,
    target: Target,
    request: Request,
    response: Response,
    format: Annotated[str, _format(formats.READABLE)] = "json",
    layer: Annotated[list[str], Query(description="In order: NAME, or NAME:relu.")] = [],  # noqa: B006
    force: Force = "false",
) -> results.Uploaded:
    """Store a new version. Once this is answered, it is durable and every replica serves it."""
    headers = dict(request.scope["headers"])
    limits = ["max_json_bytes"] if format == "json" else []

    async def receive(claim: Claim) -> bytes:
        return await read_body(headers, request.receive, claim, service.settings, limits)

    uploaded, created = await service.upload(
        target.name, format, layer or None, receive, _is_forced(force)
    )
    response.status_code = 201 if created else 200
    return uploaded


@_route(
    "POST",
    "/promote",
    openapi.PROMOTION,
    status_code=201,
    responses=_PUBLISHED,
    dependencies=[MANAGER, only_query("to", "force")],
)
async def promote(
    service: Running, target: Target, request: Request, response: Response, force: Force = "false"
) -> results.Uploaded:
    """Copy this version to be the newest of the model `to`, which may be this one."""
    name = request.query_params.get("to")
    if name is None:
        raise RequestError("the query parameter 'to' is required: the name that gets the copy")
    uploaded, created = await service.promote(target.name, target.version, name, _is_forced(force))
    response.status_code = 201 if created else 200
    return uploaded


@_route("POST", "/infer", openapi.INFERENCE, response_class=Response)
async def infer(service: Running, target: Target, request: Request) -> Response:
    """Run the model on its input tensors, in JSON or with Triton's binary tensor extension."""
    return InferResponse(service, target.name, target.version, dict(request.scope["headers"]))


@_route("GET")
async def metadata(service: Running, target: Target) -> results.ModelMetadata:
    """A chain's datatypes are those that need no parameters; a request may use others."""
    return await service.metadata(target.name, target.version)


@_route("GET", "/ready", is_probe=True)
async def model_ready(service: Running, target: Target) -> schemas.ModelReady:
    """Loads the model if it is not in memory."""
    await service.load(target.name, target.version)
    return schemas.ModelReady(name=target.name)


@_route("GET", "/config")
async def config(service: Running, target: Target) -> results.ModelConfig:
    return await service.config(target.name, target.version)


@_route("GET", "/stats")
async def statistics(service: Running, target: Target) -> Statistics:
    """Triton's statistics, of every live version unless one is given."""
    return await service.statistics(target.name, target.version)


@_route(
    "GET",
    "/weights",
    openapi.WEIGHTS,
    response_class=Response,
    dependencies=[MANAGER, only_query("format")],
)
async def weights(
    service: Running, target: Target, format: Annotated[str, _format(formats.WRITABLE)] = "json"
) -> Response:
    """Download a file that can be uploaded again. A network needs `safetensors` or `onnx`."""
    return Download(service, target.name, target.version, format)


@_route("DELETE", status_code=204, dependencies=[MANAGER, only_query()])
async def delete(service: Running, target: Target) -> None:
    """Delete one version, or all. Once this is answered, no replica serves it."""
    await service.delete(target.name, target.version)
